"""The tensor that stands for logits."""

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._optimize.logits.family import Family, Value
from apex._optimize.logits.loss import fused_loss, obstacle
from apex._optimize.logits.rules import RULES
from apex._runtime.torch_private import subclasses
from apex._runtime.torch_private.subclasses import outside_compiler, tree_map_only

# These read a tensor's memory without an operator, or refuse a subclass.
_DIRECT = frozenset(
    [
        "__array__",
        "__cuda_array_interface__",
        "__dlpack__",
        "__format__",
        "__reduce_ex__",
        "__repr__",
        "apply_",
        "const_data_ptr",
        "data_ptr",
        "is_shared",
        "map2_",
        "map_",
        "numpy",
        "share_memory_",
        "storage",
        "tolist",
        "untyped_storage",
    ]
)


class LazyLogits(Tensor):
    """Autograd records what is done to it as for any tensor. Only its values are missing, until they are needed."""

    _value: Value

    @staticmethod
    def __new__(cls, value: Value) -> "LazyLogits":
        tensor = subclasses.hollow_like(cls, value.layout, value.device)
        tensor._value = value
        value.family.readers.tensors.append(weakref.ref(tensor))
        return tensor

    def __init__(self, value: Value) -> None:
        pass

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_plain(self, "deepcopy"), memo)

    @classmethod
    @outside_compiler
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with subclasses.without_subclass_functions():
            if handler := _HANDLERS.get(function):
                return handler(*args, **kwargs)
            if (name := _name_of(function)) in _DIRECT:
                plain, kwargs = tree_map_only(cls, lambda tensor: _plain(tensor, name), (args, kwargs))
                result = function(*plain, **kwargs)
                return args[0] if result is plain[0] else result
            return function(*args, **kwargs)

    @classmethod
    @outside_compiler
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with subclasses.without_subclass_functions():
            if args and type(args[0]) is cls and args[0]._value.formula is not None:
                if operator in RULES and (result := _put_off(operator, *args, **kwargs)) is not None:
                    return result
                if subclasses.is_composite(operator):
                    return operator.decompose(*args, **kwargs)
            return _on_real_values(operator, args, kwargs)


def _put_off(operator: Any, logits: LazyLogits, /, *args: Any, **kwargs: Any) -> Tensor | None:
    parent = logits._value
    with subclasses.inference_mode_of(logits) if operator.is_view else contextlib.nullcontext():
        if (outcome := RULES[operator](parent.formula, parent.layout, *args, **kwargs)) is None:
            return None
        if operator is torch.ops.aten.index.Tensor:  # the caller may go on to write to its indices
            args = tree_map_only(Tensor, torch.clone, args)
        return LazyLogits(Value(parent.family, *outcome, parent, lambda whole: operator(whole, *args, **kwargs)))


def _on_real_values(operator: Any, args: Any, kwargs: Any) -> Any:
    owners: dict[int, LazyLogits] = {}

    def real(logits: LazyLogits) -> Tensor:
        logits._value.family.make_whole(operator.overloadpacket.__name__.lstrip("_"))
        owners[id(logits._value.whole)] = logits
        return logits._value.whole

    def returned(result: Tensor) -> Tensor:
        """An operator that works in place returns its argument, perhaps with a new shape."""
        if (logits := owners.get(id(result))) is None:
            return result
        subclasses.take_layout(logits, result)
        return logits

    args, kwargs = tree_map_only(LazyLogits, real, (args, kwargs))
    return tree_map_only(Tensor, returned, operator(*args, **kwargs))


def _plain(logits: LazyLogits, why: str) -> Tensor:
    """A plain tensor with the same memory, which is a leaf and requires a gradient if `logits` is and does."""
    logits._value.family.make_whole(why.strip("_"))
    if logits.is_leaf:
        return logits._value.whole.detach().requires_grad_(logits.requires_grad)
    with torch.inference_mode(False), torch.enable_grad():
        return torch.ops.aten.alias(logits)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name != "__get__":
        return name
    descriptor = function.__self__
    return getattr(getattr(descriptor, "fget", descriptor), "__name__", "")


def _cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    if type(input) is LazyLogits and (formula := (value := input._value).formula) is not None:
        if why := obstacle(input, formula, value.family.readers, target, **options):
            value.family.make_whole(why)
        else:
            loss = fused_loss(input, formula, value.family.readers, lambda: _private_copy(input), target, options)
            value.family.note_fusion()
            if formula.is_larger_than_its_value():
                value.family.make_whole("their small size")
            return loss
    return F.cross_entropy(input, target, **options)


def _private_copy(logits: LazyLogits) -> Tensor:
    """The same values and history, in a family of its own: nobody else can compute it or write to it."""
    value = logits._value
    assert value.formula is not None
    return _Copy.apply(logits, Value(Family(None), value.formula, value.layout.clone()))


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, value: Value) -> Tensor:
        ctx.set_materialize_grads(False)
        return LazyLogits(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


def _register_hook(logits: LazyLogits, hook: Callable[..., Any]) -> Any:
    # FSDP's hooks only want to know that backward has begun, and are called even if there is no gradient.
    if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.fsdp"):
        logits._value.family.readers.have_asked = True
    return logits.register_hook(hook)


def _grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    for tensor in inputs.values() if isinstance(inputs, dict) else inputs:
        if type(tensor) is LazyLogits:
            tensor._value.family.readers.have_asked = True
    return torch.autograd.grad(outputs, inputs, *args, **kwargs)


def _set_data(logits: LazyLogits, data: Tensor) -> None:
    data = _plain(data, "data") if type(data) is LazyLogits else data
    logits._value.family.make_whole("data")
    logits.data = subclasses.hollow_like(LazyLogits, data, data.device)
    logits._value.whole = data.detach()


_HANDLERS: dict[Any, Callable[..., Any]] = {
    F.cross_entropy: _cross_entropy,
    Tensor.register_hook: _register_hook,
    torch.autograd.grad: _grad,
    Tensor.data.__get__: lambda logits: _plain(logits, "data").data,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
}
