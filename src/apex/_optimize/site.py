"""What `optimize` keeps on a module: which kinds it may fuse there, and how each of its functions runs."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor, nn

from apex._optimize.overlay import with_helpers
from apex._optimize.patterns.graph import Finding
from apex._optimize.route import Route
from apex._optimize.tracing.reach import Reach
from apex._optimize.tracing.refusal import Refusal
from apex._optimize.tracing.trace import tracers
from apex._runtime.backward_thread import keep_backward_here
from apex._runtime.torch_private import is_plain_eager

ATTRIBUTE = "_apex_site"


class Site:
    """Only its arguments are copied and pickled. The rest is found again at the next call."""

    def __init__(
        self, kinds: frozenset[str], is_traced: bool, casts_inputs: bool, autocasts: bool, is_mlp: bool = False
    ) -> None:
        self.is_mlp = is_mlp
        self.kinds, self.is_traced, self.casts_inputs, self.autocasts = kinds, is_traced, casts_inputs, autocasts
        self.methods: dict[str, Route] = {}
        self.helpers: dict[str, _Helper] = {}
        self.head = _HeadReport()
        self._with_helpers: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.kinds, self.is_traced, self.casts_inputs, self.autocasts, self.is_mlp)

    def call(self, module: nn.Module, name: str, method: Any, args: Any, kwargs: Any) -> Any:
        """As a whole if that can be shown to be the same, and else with the functions that it calls fused."""
        # A replica of DataParallel shares this object, has other weights, and lives for one call.
        if (tracers and threading.get_ident() in tracers) or not is_plain_eager() or "_is_replica" in vars(module):
            return method(module, *args, **kwargs)
        if (route := self.methods.get(name)) is None:
            route = self.methods[name] = self._route(is_method=True)
        if chosen := route.choose(module, method, args, kwargs):
            keep_backward_here(result := chosen[0](chosen[1], chosen[2], self.head))
            return result
        if route.latest.refusal:
            if method not in self._with_helpers:
                self._with_helpers[method] = with_helpers(method, self._helper)
            method = self._with_helpers[method]
        return method(module, *args, **kwargs)

    def would_find(self, module: nn.Module, example: Tensor) -> tuple[Finding, ...]:
        """What a forward pass on this input would have found, but for fp8. Nothing is run or kept."""
        route = Route(self.kinds - {"fp8"}, functools.partial(_admit, self.kinds), True)
        route.choose(module, type(module).forward, (example,), {})
        return route.latest.findings

    def _route(self, is_method: bool) -> Route:
        kinds = self.kinds if is_method else self.kinds - {"head"}
        return Route(kinds, functools.partial(_admit, self.kinds), is_method)

    def _helper(self, scope: dict[str, Any], name: str) -> "_Helper":
        return self.helpers.setdefault(f"{scope.get('__name__')}.{name}", _Helper(scope, name, self._route(False)))


def site_of(module: nn.Module) -> Site | None:
    return module.__dict__.get(ATTRIBUTE)


def _admit(kinds: frozenset[str], child: nn.Module, reach: Reach) -> None:
    if site := site_of(child):
        reach.read(vars(child), ATTRIBUTE, is_library=True)
        if "head" in site.kinds:
            raise Refusal("is the head")
        if not site.kinds >= kinds - {"head"}:
            raise Refusal("is skipped")


class _Helper:
    """Stands for a global function in the methods of one module. It follows the global if that is set anew."""

    _NO_MODULE = nn.Module()

    def __init__(self, scope: dict[str, Any], name: str, route: Route) -> None:
        self._scope, self._name, self.route = scope, name, route

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._scope[self._name]
        if is_plain_eager() and (chosen := self.route.choose(self._NO_MODULE, function, args, kwargs)):
            return chosen[0](chosen[1], chosen[2], None)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scope[self._name], name)

    def __eq__(self, other: object) -> bool:
        return self._scope[self._name] == other

    def __hash__(self) -> int:
        return hash(self._scope[self._name])


class _HeadReport:
    """Lazy logits tell it what became of them. Evaluating does not hide what training did."""

    def __init__(self) -> None:
        self.was_fused, self.why_whole = False, ""

    def __call__(self, fused: bool, why: str) -> None:
        self.was_fused = fused or (self.was_fused and not torch.is_grad_enabled())
        self.why_whole = why
