import torch

import amp_C
import fused_adam_cuda
from apex import optimizers
from apex._ops import scaling
from apex._ops.loss_scale import update_loss_scale
from apex.contrib.clip_grad import clip_grad_norm_
from apex.parallel.LARC import LARC

WIDE = ["multi_tensor.passes._multi_tensor_apply"]


def parameters(dtype=torch.float32):
    p = torch.nn.Parameter(torch.ones(5000, dtype=dtype))
    p.grad = torch.ones_like(p)
    return [p]


def run():
    optimizers.FusedAdam(parameters(torch.bfloat16), capturable=True, master_weights=True).step()
    moments = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
    optimizers.FusedAdam(parameters(torch.bfloat16), stochastic_rounding=True, **moments).step()
    optimizers.FusedLAMB(parameters(torch.bfloat16), store_param_remainders=True, **moments).step()
    for first, second in ((torch.uint8, torch.uint8), (torch.uint8, None), (None, torch.uint8)):
        coded = {"exp_avg_dtype": first, "exp_avg_sq_dtype": second}
        optimizers.FusedAdam(parameters(torch.bfloat16), store_param_remainders=True, **coded).step()
    optimizers.FusedLAMB(parameters(), **coded).step()
    optimizers.FusedAdam(parameters(), max_grad_norm=1.0).step()
    LARC(optimizers.FusedSGD(parameters(), lr=0.1)).step()
    optimizers.FusedLAMB(parameters()).step()
    optimizers.FusedMixedPrecisionLamb(parameters(torch.float16)).step()
    optimizers.FusedNovoGrad(parameters(), norm_type=0).step()
    optimizers.FusedAdagrad(parameters()).step()
    clip_grad_norm_(parameters(), 1.0)
    flag, one = torch.zeros(1, dtype=torch.int32), torch.ones(1)
    x, half = [torch.ones(8)], [torch.ones(8).half()]
    amp_C.multi_tensor_scale(0, flag, [half, x], 2.0)
    amp_C.multi_tensor_axpby(0, flag, [half, x, x], 2.0, 1.0, -1)
    amp_C.multi_tensor_lamb_stage1_cuda(0, flag, [x] * 5, one, 0, 0.9, 0.9, 1e-6, 1.0, 1.0)
    amp_C.multi_tensor_lamb_stage2_cuda(0, flag, [x, x], one, one, 0.1)
    fused_adam_cuda.maybe_cast(flag, x[0], torch.ones(8, dtype=torch.uint8))
    scaling.rescale(x, 2.0)
    scaling.scale_each(x, half, one)
    update_loss_scale(torch.ones(2), flag, torch.zeros(()), (2.0, 1.0, 8.0, 2000, True))
