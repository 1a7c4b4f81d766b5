"""The wiring of an operation: its checks, choice of path, autograd node and registered operators."""

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version

from apex._runtime import gate
from apex._runtime.autograd import all_materialised, fresh, use_backward_kernel
from apex._runtime.gate import PLAIN_TYPES, backend
from apex._runtime.registration import Registered, Results
from apex._runtime.replay import Script, replayed
from apex._runtime.signatures import remembered
from apex._runtime.torch_private import bare_apply, holds_its_values, is_lazy_zero, is_plain_eager, is_plainly_compiled
from apex._runtime.torch_private.shortcuts import is_last_use_of_saved

# Elements. An estimate of where an operator begins to repay the host time of calling it.
LEAST_COMPILED = 2**22


class Path(enum.Enum):
    TWIN = enum.auto()
    LEAN = enum.auto()  # `forward_twin` and `backward_twin`
    KERNEL = enum.auto()
    OPERATOR = enum.auto()  # the kernel, as torch.compile sees it


_TWIN, _LEAN, _KERNEL, _OPERATOR = Path  # a global is read in a tenth of the time


class Route(NamedTuple):
    """All that follows from the signature of a call."""

    path: Path
    options: tuple[Any, ...]
    exposes_last: bool = False
    has_lazy_zeros: bool = False  # which some of PyTorch's operators misread, so no twin is given any
    forward: Any = None  # on the kernels, for tensors of this signature


class Operation:
    """A subclass declares an operation, and its one instance is called with tensors and then options.

    Tensors after the first may be None. The options that `check` returns take the place of those given. `forward` and
    `backward` must be annotated, since their operators' schemas come from that.
    """

    name: ClassVar[str]
    tensors: int
    # How many of them get gradients. If several, `backward` is also told which are wanted, after the options.
    differentiable: int = 1
    # How many of the results the caller gets. If several, `twin` returns them as a tuple.
    shown: ClassVar[int] = 1
    # How many of those are differentiable. If several, each `backward` starts with a gradient, or None, for each.
    flowing: ClassVar[int] = 1
    # Whether torch.compile gets an operator on every device, because it would unroll a loop of the twin.
    # The operator chooses between the kernels and the lean twins, so `backward_twin` is told which are wanted too.
    is_opaque: ClassVar[bool] = False
    # Whether it is told that in any case.
    is_twin_told_wanted: ClassVar[bool] = False
    # Whether `forward` draws from PyTorch's generator, so that a compiled checkpoint must restore that to repeat it.
    is_random: ClassVar[bool] = False
    # Without operators it needs no annotations and no shapes, and torch.compile gets its twin.
    has_operators: ClassVar[bool] = True
    # Whether its passes on the kernels are fit to be a `Script`. Its `route` then serves only the tensors it is for.
    is_replayed: ClassVar[bool] = False
    # How far the doctor lets float32 results lie from the twin's in float64, of the norm. They err by about 1e-6.
    tolerance: ClassVar[float] = 1e-4

    # Arguments made of `x`, which is (rows, width) with at least 4 rows and a width that is a multiple of 8.
    example: Callable[[Tensor], tuple[Any, ...]]
    check: Callable[..., tuple[Any, ...]]  # raises, or returns the options as plain values
    twin: Callable[..., Any]  # differentiable to any order, and traceable
    forward: Callable[..., Results]  # on the kernels: the outputs, then what else backward needs
    forward_shapes: Callable[..., Results]  # the same, empty
    backward: Callable[..., Results]  # on the kernels: the gradients, from (gradient, *kept, *options)
    backward_shapes: Callable[..., Results]
    backward_twin: Callable[..., Results]  # differentiable, if gradients are enabled
    # In the place of `backward`, when nothing else can see the results that were not shown. It may overwrite them.
    # `kept` must then start with as many tensors as the operation takes.
    backward_once: Callable[..., Results] | None = None

    def forward_twin(self, *arguments: Any) -> Results:
        """`forward` without kernels."""
        return self._twin_outputs(*arguments)

    def kept(self, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Results:
        """What backward is given."""
        return (*tensors, *results[self.flowing :])

    def suits_kernels(self, *arguments: Any) -> bool:
        return arguments[0].numel() > 0

    def is_small(self, *arguments: Any) -> bool:
        """Whether the twin has finished before Python could have launched a kernel."""
        return False

    def gains_when_compiled(self, *arguments: Any) -> bool:
        """Whether the kernel beats what the compiler makes of the twin, which it can fuse with its neighbours."""
        return True

    def is_lean(self, *arguments: Any) -> bool:
        """Whether eager code without kernels takes `forward_twin` and `backward_twin`, to keep less than `twin`."""
        return self.is_opaque

    def exposes_last(self, *options: Any) -> bool:
        """Whether the last result is an output too. `backward_twin` gets its gradient, if any, as `of_last`."""
        return False

    def __init__(self) -> None:
        self._route_for = remembered(self._lasting_route)
        self._apply = bare_apply(self._autograd_function())
        if self.is_replayed:
            self.forward, self.backward = replayed(self.forward), replayed(self.backward)
        self._all_wanted = ((True,) * self.differentiable,) if self.differentiable > 1 else ()
        if self.has_operators:
            self._register_operators()

    def __call__(self, *arguments: Any) -> Tensor:
        """The differentiable output."""
        return self.outputs(arguments)[0]

    def route(self, arguments: tuple[Any, ...]) -> Route:
        """Checks the arguments. For a caller with work to do between that and `outputs`."""
        return (is_plain_eager() and self._route_for.of((backend(), *arguments))) or self._route(arguments)

    def outputs(self, arguments: tuple[Any, ...], route: Route | None = None) -> Any:
        """A sequence that starts with the outputs. On the kernels, it ends with the last result if that is exposed.

        Given their `route`, only the tensors among the arguments are read.
        """
        tensors = arguments[: self.tensors]
        route = route or (is_plain_eager() and self._route_for.of((backend(), *arguments))) or self._route(arguments)
        if (path := route.path) is _KERNEL:
            return self._apply(*tensors, route) if is_grad_enabled() else route.forward(*tensors, *route.options)
        if route.has_lazy_zeros:
            tensors = all_materialised(tensors)
        if path is _OPERATOR:
            return self.forward_operator(*tensors, *route.options)
        if path is _LEAN and is_grad_enabled():
            return self._apply(*tensors, route)
        return (self.forward_twin if path is _LEAN and self.is_opaque else self._twin_outputs)(*tensors, *route.options)

    def forward_into(self, ctx: Any, *arguments: Any) -> Tensor:
        """The body of the `forward` of a public Function."""
        return fresh(self._forward_into(ctx, arguments[: self.tensors], self._route(arguments))[0])

    def backward_from(self, ctx: Any, grad: Tensor, wanted: tuple[Any, ...] | None = None) -> Results:
        """The body of its `backward`: the gradients of the differentiable tensors."""
        wanted = wanted or self._all_wanted
        if ctx.route.path is _KERNEL and use_backward_kernel(grad):
            return self.backward(grad, *ctx.saved_tensors, *ctx.route.options, *wanted)
        return self._indirect_backward(ctx.route, (grad,), ctx.saved_tensors, wanted)

    def _indirect_backward(self, route: Route, grads: Sequence[Any], kept: Results, wanted: tuple[Any, ...]) -> Results:
        path, options = route.path, route.options
        if path is _OPERATOR and not is_grad_enabled():
            return self.backward_operator(*grads, *kept, *options, *wanted)
        told = wanted if self.is_opaque or self.is_twin_told_wanted else ()
        return self.backward_twin(*all_materialised(grads), *kept, *options, *told)

    def _twin_outputs(self, *arguments: Any) -> Results:
        return self.twin(*arguments) if self.shown > 1 else (self.twin(*arguments),)

    def _lasting_route(self, _backend: str, *arguments: Any) -> Route | None:
        """None if an option is given as a tensor, whose value is no part of a signature."""
        return None if any(isinstance(a, Tensor) for a in arguments[self.tensors :]) else self._route(arguments)

    def _route(self, given: tuple[Any, ...]) -> Route:
        tensors, options = given[: self.tensors], tuple(self.check(*given))
        path = self._path(tensors, (*tensors, *options))
        has_lazy_zeros = is_plain_eager() and any(tensor is not None and is_lazy_zero(tensor) for tensor in tensors)
        forward = self._for_signature(self.forward, tensors) if path is _KERNEL else None
        return Route(path, options, self.exposes_last(*options), has_lazy_zeros, forward)

    def _for_signature(self, function: Callable[..., Results], arguments: Sequence[Any]) -> Callable[..., Results]:
        return Script(inspect.unwrap(function), arguments).run if self.is_replayed else function

    def _backward_finder(self, name: str) -> Callable[[tuple[Any, ...]], Any]:
        """What gives that pass for a call's arguments, or None if the kernels cannot read its gradients."""

        def find(arguments: tuple[Any, ...]) -> Any:
            is_readable = _are_just_memory(arguments[: self.flowing])
            return self._for_signature(getattr(self, name), arguments) if is_readable else None

        return remembered(lambda *arguments: find(arguments)).of if self.is_replayed else find

    def _path(self, tensors: tuple[Any, ...], arguments: tuple[Any, ...]) -> Path:
        if tensors[0].is_nested:
            return _TWIN
        if not is_plain_eager():
            return self._compiled_path(tensors, arguments) if self.has_operators and is_plainly_compiled() else _TWIN
        if self.suits_kernels(*arguments) and gate.use_kernel(*tensors, small=self.is_small(*arguments)):
            return _KERNEL
        return _LEAN if _are_plain(tensors) and self.is_lean(*arguments) else _TWIN

    def _compiled_path(self, tensors: tuple[Any, ...], arguments: tuple[Any, ...]) -> Path:
        from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, but Dynamo has

        if self.is_opaque:
            return _OPERATOR if _are_plain(tensors) else _TWIN
        # A size that depends on the data is taken to be small.
        size = tensors[0].numel()
        if not (guard_or_false(size > 0) and self.suits_kernels(*arguments)):
            return _TWIN
        if gate.use_operator(*tensors, gains=False):
            return _OPERATOR
        gains = guard_or_false(size >= LEAST_COMPILED) and self.gains_when_compiled(*arguments)
        return _OPERATOR if gains and gate.use_operator(*tensors, gains=True) else _TWIN

    def _forward_into(self, ctx: Any, tensors: Sequence[Any], route: Route) -> Any:
        path, options, _, has_lazy_zeros, _ = ctx.route = route
        if path is _KERNEL:
            results = self.forward(*tensors, *options)
        elif path is _OPERATOR:
            results = self.forward_operator(*tensors, *options)
        else:
            results = self.forward_twin(*(all_materialised(tensors) if has_lazy_zeros else tensors), *options)
        ctx.save_for_backward(*self.kept(tensors, results, options))
        return results

    def _autograd_function(self) -> type:
        """Its methods spell out the usual case, on the kernels, since each call of a function would show."""
        shown, flowing, count = self.shown, self.flowing, self.differentiable
        nothing = (None,) * (self.tensors - count + 1)
        find_backward, find_once = map(self._backward_finder, ("backward", "backward_once"))

        def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
            tensors, route = arguments[:-1], arguments[-1]
            if route.path is _KERNEL:
                ctx.route, options = route, route.options
                results = route.forward(*tensors, *options)
                ctx.save_for_backward(*self.kept(tensors, results, options))
            else:
                results = self._forward_into(ctx, tensors, route)
            ctx.set_materialize_grads(False)
            if shown == 1 and not route.exposes_last:
                return (results[0],)
            if shown > flowing:
                ctx.mark_non_differentiable(*[result for result in results[flowing:shown] if result is not None])
            return tuple(results[:shown]) if shown > 1 else (results[0], results[-1])

        def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
            if given[0] is None and all(grad is None for grad in given):
                return (None,) * count + nothing
            route, grads, kept = ctx.route, given[:flowing], ctx.saved_tensors
            if len(given) > shown and given[-1] is not None:
                return *self.backward_twin(given[0], *kept, *route.options, of_last=given[-1]), *nothing
            wanted = (ctx.needs_input_grad[:count],) if count > 1 else ()
            if route.path is _KERNEL and not is_grad_enabled() and is_plain_eager():
                arguments = (*grads, *kept, *route.options, *wanted)
                overwrites = self.backward_once and is_last_use_of_saved(ctx)
                if run := (find_once if overwrites else find_backward)(arguments):
                    if overwrites:  # if it fails part way, autograd must refuse to run it again
                        increment_version([result for result in kept[self.tensors :] if result is not None])
                    return *run(*arguments), *nothing
            return *self._indirect_backward(route, grads, kept, wanted), *nothing

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(type(self).__name__, (torch.autograd.Function,), methods)

    def _register_operators(self) -> None:
        forward, backward = self.forward, self.backward
        if self.is_opaque:
            forward = _either(forward, self.forward_twin, self.suits_kernels)
            backward = _either(backward, self.backward_twin, _has_values)
        self.forward_operator = Registered(f"{self.name}_forward", forward, self.forward_shapes, self.is_random)
        self.backward_operator = Registered(f"{self.name}_backward", backward, self.backward_shapes)
        self.forward_operator.differentiate(self.flowing, self._save_for_operator, self._backward_of_operator)

    def _save_for_operator(self, ctx: Any, arguments: tuple[Any, ...], results: Results) -> None:
        ctx.route = Route(_OPERATOR, arguments[self.tensors :])
        ctx.save_for_backward(*self.kept(arguments[: self.tensors], results, ctx.route.options))

    def _backward_of_operator(self, ctx: Any, grads: Results) -> Results:
        count = self.differentiable
        wanted = tuple(needs is True for needs in ctx.needs_input_grad[:count])
        return self._indirect_backward(ctx.route, grads, ctx.saved_tensors, (wanted,) if count > 1 else ())


def _are_just_memory(grads: Sequence[Any]) -> bool:
    """Whether there are any, and a kernel can read them. Autograd has seen to their device and dtype."""
    has_any = False
    for grad in grads:
        if grad is not None:
            if type(grad) not in PLAIN_TYPES or not holds_its_values(grad):
                return False
            has_any = True
    return has_any


def _are_plain(tensors: Sequence[Any]) -> bool:
    return all(tensor is None or type(tensor) in PLAIN_TYPES for tensor in tensors)


def _has_values(*arguments: Any) -> bool:
    return all(a.numel() for a in arguments if isinstance(a, Tensor) and a.is_floating_point())


def _either(on_kernels: Callable[..., Results], twin: Callable[..., Results], suits: Callable[..., bool]) -> Any:
    @functools.wraps(on_kernels)
    def run(*arguments: Any) -> Results:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        with torch.no_grad():
            return (on_kernels if suits(*arguments) and gate.use_kernel(*tensors) else twin)(*arguments)

    return run
