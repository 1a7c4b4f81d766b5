"""Writes the tensor operations of traced code into a graph, and computes none of them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from apex._optimize.tracing import operators
from apex._optimize.tracing.inference import Ambience, infer
from apex._optimize.tracing.observer import Observer
from apex._optimize.tracing.reach import Reach
from apex._optimize.tracing.refusal import Refusal
from apex._optimize.tracing.replaced import is_foreign
from apex._optimize.tracing.signature import CONSTANTS, TENSORS, Meta, mapped
from apex._optimize.tracing.sizes import Dim, Scope, Shape, Size, Term
from apex._runtime.torch_private.calls import tensor_tables

_IN_PLACE = {"add_": "add", "sub_": "sub", "mul_": "mul", "div_": "div", "relu_": "relu"}
_FRESH = operators.ARITHMETIC | operators.CURVES | {"linear", "matmul", "dropout", "relu"}  # never a view
_SHARED = frozenset({"unsqueeze", "__getitem__", "to"})  # repeated ones are recorded once


class Recorder(TorchFunctionMode):
    """The graph takes the call's tensors, the module's tensors and one more argument that patterns may use.

    A node's `meta` has its "tensor" or its "size". An operation has its "name" too, and like a weight its "owner".
    """

    def __init__(self, reach: Reach, observer: Observer, scope: Scope, ambience: Ambience, paths: dict[Any, str]):
        super().__init__()
        self._reach, self._observer, self._scope, self._ambience, self._paths = reach, observer, scope, ambience, paths
        self.graph = fx.Graph()
        self._inputs, self._state, _ = map(self.graph.placeholder, ("inputs", "state", "report"))
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._sizes: dict[Term, fx.Node] = {}
        self._shared: dict[str, fx.Node] = {}
        self.used_places: list[int] = []

    def add_inputs(self, template: Sequence[Meta]) -> list[Tensor]:
        nodes = [self._item(self._inputs, index, meta) for index, meta in enumerate(template)]
        for node, meta in zip(nodes, template):
            for index, dim in enumerate(meta.shape):
                if isinstance(dim, Term) and dim not in self._sizes:
                    self._sizes[dim] = self.graph.call_method("size", (node, index))
                    self._sizes[dim].meta["size"] = dim
        return list(map(self._token, nodes))

    def finish(self, result: Any) -> None:
        self.graph.output(mapped(self._argument, result))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._observer.stop()
        try:
            name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
            return self._handle(name, func, args, kwargs or {})
        except Refusal as refusal:
            self._observer.refuse(refusal)
            raise
        except Exception as error:  # the model must not handle it as it would one of its own
            self._observer.refuse(f"cannot be traced: {error}")
            raise Refusal from None
        finally:
            self._observer.start()

    def _handle(self, name: str, func: Any, given: Any, keywords: Any) -> Any:
        args, kwargs = mapped(self._argument, (given, keywords))
        if name in _READS:
            return mapped(self._shown, _READS[name](args[0].meta["tensor"], *args[1:], **kwargs))
        if name == "dropout" and not (kwargs["training"] and kwargs["p"]):
            return given[0]
        if name in _IN_PLACE or kwargs.pop("inplace", False):
            return self._overwrite(given[0], name, func, args, kwargs)
        if name not in operators.KNOWN or ("out" in kwargs and kwargs.pop("out") is not None):
            raise Refusal(f"uses `{name}`")
        self._check_sizes(name, args, kwargs)
        if name in operators.CASTS:
            source, result = args[0].meta["tensor"], infer(_callable(name, func), args, kwargs, self._ambience)
            if result == source and not kwargs.get("copy"):
                return given[0]
            if result._replace(dtype=source.dtype) != source or kwargs.get("copy"):  # type: ignore[union-attr]
                raise Refusal("copies a tensor")
            name, func, args, kwargs = "to", Tensor.to, (args[0], result.dtype), {}  # type: ignore[union-attr]
        node = self._record(name, func, args, kwargs)
        if isinstance(metas := node.meta["tensor"], Meta):
            return self._token(node)
        items = [self._item(node, index, meta) for index, meta in enumerate(metas)]
        for item in items:
            item.meta.update(
                name="statistic" if name in operators.NORM_CORES else "__getitem__", owner=node.meta["owner"]
            )
        return tuple(map(self._token, items))

    def _record(self, name: str, func: Any, args: Any, kwargs: Any) -> fx.Node:
        key = repr((name, args, kwargs))
        if key in self._shared:
            return self._shared[key]
        if is_foreign(function := _callable(name, func)):
            raise Refusal(f"uses a `{name}` that has replaced PyTorch's")
        meta = infer(function, args, kwargs, self._ambience)
        if name in ("view", "view_as") and meta.dtype == args[0].meta["tensor"].dtype:  # type: ignore[union-attr]
            function = getattr(Tensor, name.replace("view", "reshape"))  # a fused result may have other strides
        is_method = getattr(Tensor, function.__name__, None) is function
        node = (
            self.graph.call_method(function.__name__, args, kwargs)
            if is_method
            else self.graph.call_function(function, args, kwargs)
        )
        node.meta.update(tensor=meta, name=name, owner=self._observer.current_path(self._paths))
        if name in _SHARED:
            self._shared[key] = node
        return node

    def _overwrite(self, target: Tensor, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        """An operation in place is a new value under the old name, if nothing else has seen the old one."""
        old, name = args[0], _IN_PLACE.get(name, name)
        if old.users or old.meta.get("name") not in _FRESH or name not in operators.KNOWN:
            raise Refusal("changes a tensor in place")
        node = self._record(name, func if func.__name__ == name else getattr(Tensor, name), args, kwargs)
        if node.meta["tensor"] != old.meta["tensor"]:
            raise Refusal("changes a tensor in place")
        self._nodes[id(target)] = target, node
        return target

    def _check_sizes(self, name: str, args: Any, kwargs: Any) -> None:
        """Refuse what the two examples could not tell from a product of sizes, such as min(length, 100)."""
        if name == "__getitem__":
            self._check_index(args[0].meta["tensor"].shape, args[1] if isinstance(args[1], tuple) else (args[1],))
        elif name in operators.CUTS:
            position = 1 if name in ("unbind", "narrow") else 2
            dim = args[position] if len(args) > position else kwargs.get("dim", 0)
            if isinstance(args[0].meta["tensor"].shape[dim], Term):
                raise Refusal("cuts its batch or sequence")
        elif name in ("repeat_interleave", "where") and _depends_on_values(name, args, kwargs):
            raise Refusal(f"uses `{name}`")
        elif name == "arange" and len(args) > 2 and any(isinstance(a, fx.Node) for a in args):
            raise Refusal("computes with the size of its batch or sequence")

    def _check_index(self, shape: Shape, index: tuple[Any, ...]) -> None:
        items = [item for item in index if item is not None]
        if not all(type(item) in (int, slice) or item is ... for item in items):
            raise Refusal("indexes by values")
        if ... in items:
            at = items.index(...)
            items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + 1)
        for dim, item in zip(shape, items):
            if not isinstance(item, slice) or item == slice(None):
                continue
            if isinstance(dim, Term) or any(isinstance(b, fx.Node) for b in (item.start, item.stop, item.step)):
                stop = item.stop.meta.get("size") if isinstance(item.stop, fx.Node) else None
                if item.start or item.step or stop is None or not self._scope.ask(operator.le, stop, dim):
                    raise Refusal("cuts its batch or sequence")

    def _argument(self, value: Any) -> Any:
        if type(value) is Size:
            return self._size_node(value.term)
        if isinstance(value, Tensor):
            return self._nodes[id(value)][1] if id(value) in self._nodes else self._state_node(value)
        if isinstance(value, float):  # NumPy's too
            return float(value)
        if type(value) not in CONSTANTS:
            raise Refusal(f"uses a {type(value).__name__}")
        return value

    def _state_node(self, tensor: Tensor) -> fx.Node:
        place = next((index for index, found in enumerate(self._reach.places) if found[2] is tensor), None)
        if place is None:
            raise Refusal("uses a tensor that is no attribute of a module")
        if type(tensor) not in TENSORS or tensor.layout is not torch.strided:
            raise Refusal(f"has a weight of type {type(tensor).__name__}")
        node = self._item(self._state, len(self.used_places), Meta(tuple(tensor.shape), tensor.dtype, tensor.device))
        table = self._reach.places[place][0]
        owners = (path for module, path in self._paths.items() if any(own is table for own in tensor_tables(module)))
        node.meta.update(is_state=True, owner=next(owners, ""))
        self.used_places.append(place)
        self._nodes[id(tensor)] = tensor, node
        return node

    def _size_node(self, term: Term) -> fx.Node:
        if term not in self._sizes:
            node: Any = term.factor
            for symbol in term.symbols:
                node = self.graph.call_function(operator.mul, (node, self._sizes[Term(1, (symbol,))]))
            node.meta["size"] = term
            self._sizes[term] = node
        return self._sizes[term]

    def _item(self, sequence: fx.Node, index: int, meta: Meta) -> fx.Node:
        node = self.graph.call_function(operator.getitem, (sequence, index))
        node.meta["tensor"] = meta
        return node

    def _token(self, node: fx.Node) -> Tensor:
        token = torch.empty(0, device="meta")
        self._nodes[id(token)] = token, node
        return token

    def _shown(self, value: Any) -> Any:
        if isinstance(value, _Dims):
            return torch.Size(map(self._scope.shown, value))
        return self._scope.shown(value) if isinstance(value, Term) else value


class _Dims(tuple[Dim, ...]):
    pass


def _number_of_elements(meta: Meta) -> Dim:
    terms = [dim if isinstance(dim, Term) else Term(dim, ()) for dim in meta.shape]
    factor = functools.reduce(operator.mul, (term.factor for term in terms), 1)
    symbols = tuple(sorted(symbol for term in terms for symbol in term.symbols))
    return Term(factor, symbols) if symbols else factor


def _size(meta: Meta, dim: int | None = None) -> Any:
    return _Dims(meta.shape) if dim is None else meta.shape[dim]


_READS: dict[str, Callable[..., Any]] = {
    "shape": lambda meta: _Dims(meta.shape),
    "size": _size,
    "numel": _number_of_elements,
    "dim": lambda meta: len(meta.shape),
    "ndim": lambda meta: len(meta.shape),
    "dtype": lambda meta: meta.dtype,
    "device": lambda meta: meta.device,
    "is_cuda": lambda meta: meta.device.type == "cuda",
    "is_floating_point": lambda meta: meta.dtype.is_floating_point,
    "is_nested": lambda meta: False,
}


def _depends_on_values(name: str, args: Any, kwargs: Any) -> bool:
    if name == "where":
        return len(args) + len(kwargs) == 1
    return not isinstance(args[1] if len(args) > 1 else kwargs.get("repeats"), int)


def transposed(tensor: Tensor) -> Tensor:
    return tensor.T


def _callable(name: str, func: Any) -> Callable[..., Any]:
    """Something that a graph's code can name."""
    if name == "T":
        return transposed
    if name == "mT":
        return Tensor.adjoint
    return getattr(Tensor, name) if "Tensor" in func.__qualname__.partition(".")[0] else func
