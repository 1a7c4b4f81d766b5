"""Scaling and norms. These run whatever the flag holds, and set it when they meet a value that is not finite."""

from torch import Tensor

from apex._ops import scaling
from apex._ops.loss_scale import update_with_hysteresis
from apex._ops.multi_tensor import Measures, Scalar, TensorLists
from apex._ops.multi_tensor.arguments import Lists, unpack

Norms = tuple[Tensor, Tensor]


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: Scalar) -> None:
    """out ← x·scale."""
    x, out = unpack(tensor_lists, "x out")
    scaling.scale(x, out, scale, noop_flag)


def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, a: Scalar, b: Scalar, arg_to_check: int
) -> None:
    """out ← a·x + b·y. `arg_to_check` is 0 to check x, 1 to check y, and -1 to check both."""
    x, y, out = unpack(tensor_lists, "x y out")
    scaling.axpby(x, y, out, a, b, noop_flag, (int(arg_to_check) in (-1, 0), int(arg_to_check) in (-1, 1)))


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = None
) -> Norms:
    """The 2-norm of all of x, of shape (1,), and that of each tensor, which is empty unless `per_tensor`."""
    return multi_tensor_unscale_l2norm(chunk_size, noop_flag, tensor_lists, 1.0, per_tensor)


multi_tensor_l2norm_mp = multi_tensor_l2norm


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, inv_scale: Scalar, per_tensor: bool | None = None
) -> Norms:
    """The norms of x·inv_scale; x stays as it is."""
    lists = TensorLists(unpack(tensor_lists, "x"))
    return _as_pair(scaling.norms(lists, inv_scale, noop_flag, each=bool(per_tensor)), per_tensor)


def multi_tensor_l2norm_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: Scalar, per_tensor: bool | None = None
) -> Norms:
    """out ← x·scale. Returns the norms of x before that."""
    x, out = unpack(tensor_lists, "x out")
    return _as_pair(scaling.scale_with_norms(x, out, scale, noop_flag, bool(per_tensor)), per_tensor)


def update_scale_hysteresis(
    current_scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """Update a loss scale in place, and return it. It backs off only after `hysteresis` overflows in a row."""
    state = (current_scale, growth_tracker, hysteresis_tracker)
    update_with_hysteresis(*state, found_inf, growth_factor, backoff_factor, growth_interval, hysteresis)
    return current_scale


def _as_pair(norms: Measures, per_tensor: bool | None) -> Norms:
    total = norms.total.float()
    return total, norms.each[0].float() if per_tensor else total.new_empty(0)
