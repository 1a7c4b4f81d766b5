"""The optimizers' rules. `step` counts from 1; `mode` 0 adds the decay to the gradient, and 1 to the update."""

from torch import Tensor

from apex._ops.multi_tensor import Scalar, TensorLists
from apex._ops.multi_tensor.arguments import Lists, unpack
from apex._ops.updates.adagrad import adagrad
from apex._ops.updates.adam import adam
from apex._ops.updates.lamb import lamb, lamb_stage1, lamb_stage2
from apex._ops.updates.moments import Moments
from apex._ops.updates.novograd import novograd
from apex._ops.updates.sgd import sgd

# fmt: off


def multi_tensor_adam_capturable(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    step: Scalar, mode: int, bias_correction: int, weight_decay: float, inv_scale: Scalar,
) -> None:
    """`multi_tensor_adam` after g ← g·inv_scale, unless the flag is set."""
    lists = TensorLists(unpack(tensor_lists, "g p m v", 5))
    moments = Moments.of((beta1, beta2), step, bool(bias_correction))
    adam(lists, moments, lr, eps, weight_decay, bool(mode), inv_scale, noop_flag)


def multi_tensor_adam_capturable_master(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    step: Scalar, mode: int, bias_correction: int, weight_decay: float, inv_scale: Scalar,
) -> None:
    """The same on the masters, which are then rounded into p."""
    g, p, m, v, master = unpack(tensor_lists, "g p m v master")
    moments = Moments.of((beta1, beta2), step, bool(bias_correction))
    adam(TensorLists([g, master, m, v, p]), moments, lr, eps, weight_decay, bool(mode), inv_scale, noop_flag)


def multi_tensor_sgd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, weight_decay: float, momentum: float, dampening: float,
    lr: Scalar, nesterov: bool, first_run: bool, wd_after_momentum: bool, scale: Scalar,
) -> None:
    """`FusedSGD`'s rule on g·scale, unless the flag is set."""
    g, p, buffer, copy = unpack(tensor_lists, "g p buffer [copy]", 4)
    lists = TensorLists([g, p, buffer, copy])
    if not momentum:
        lists = TensorLists([g, p, None, copy])
    options = (bool(nesterov), bool(wd_after_momentum), bool(first_run))
    sgd(lists, lr, momentum, dampening, weight_decay, *options, scale, noop_flag)


def multi_tensor_adagrad(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, lr: Scalar, eps: float, mode: int, weight_decay: float,
) -> None:
    """`FusedAdagrad`'s rule, whatever the flag holds."""
    adagrad(TensorLists(unpack(tensor_lists, "g p sum", 4)), lr, eps, weight_decay, bool(mode))


def multi_tensor_novograd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, grad_norms: Tensor, lr: Scalar, beta1: float,
    beta2: float, eps: float, step: Scalar, bias_correction: int, weight_decay: float, grad_averaging: int, mode: int,
    norm_type: int,
) -> None:
    """`FusedNovoGrad`'s rule, which first updates `grad_norms`. Here `mode` 0 is `reg_inside_moment`."""
    lists = TensorLists(unpack(tensor_lists, "g p m", 4))
    moments = Moments.of((beta1, beta2), step, bool(bias_correction), bool(grad_averaging))
    novograd(lists, grad_norms.data, moments, lr, eps, weight_decay, not mode, int(norm_type), flag=noop_flag)


def multi_tensor_lamb(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    step: Scalar, bias_correction: int, weight_decay: float, grad_averaging: int, mode: int, global_grad_norm: Scalar,
    max_grad_norm: Scalar, use_nvlamb: bool | None = None,
) -> None:
    """`FusedLAMB`'s rule with the norm given, whatever the flag holds."""
    lists = TensorLists(unpack(tensor_lists, "g p m v", 5))
    moments = Moments.of((beta1, beta2), step, bool(bias_correction), bool(grad_averaging))
    options = (lr, eps, weight_decay, bool(mode), bool(use_nvlamb))
    lamb(lists, moments, *options, global_grad_norm, max_grad_norm, flag=noop_flag)


def multi_tensor_lamb_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, lr: Scalar, beta1: float, beta2: float, eps: float,
    step: Scalar, bias_correction: int, weight_decay: float, grad_averaging: int, mode: int, global_grad_norm: Scalar,
    max_grad_norm: Scalar, use_nvlamb: bool | None, found_inf: Tensor, inv_scale: Scalar,
) -> None:
    """The same on g·inv_scale, unless the flag is set. A norm that is not finite sets it, and leaves p as it was."""
    lists = TensorLists(unpack(tensor_lists, "g p m v [copy]", 5))
    moments = Moments.of((beta1, beta2), step, bool(bias_correction), bool(grad_averaging))
    options = (lr, eps, weight_decay, bool(mode), bool(use_nvlamb))
    lamb(lists, moments, *options, global_grad_norm, max_grad_norm, inv_scale, skip=noop_flag, flag=noop_flag)


def multi_tensor_lamb_stage1_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor_decay: Tensor, step: Scalar, beta1: float,
    beta2: float, eps: float, global_grad_norm: Scalar, max_grad_norm: Scalar,
) -> None:
    """Advances the moments and stores LAMB's update in u. Here `step` counts from 0."""
    lists, moments = TensorLists(unpack(tensor_lists, "g p m v u")), Moments.of((beta1, beta2), step + 1, True)
    lamb_stage1(lists, moments, eps, per_tensor_decay, global_grad_norm, max_grad_norm)


def multi_tensor_lamb_stage2_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, param_norm: Tensor, update_norm: Tensor, lr: Scalar,
    weight_decay: float | None = None, use_nvlamb: bool | None = None,
) -> None:
    """p ← p − lr·ratio·u. The ratio of the norms applies unless `weight_decay` is 0 and `use_nvlamb` is false."""
    adapt = weight_decay is None or bool(weight_decay) or bool(use_nvlamb)
    lamb_stage2(TensorLists(unpack(tensor_lists, "p u")), lr, adapt, param_norm, update_norm)
