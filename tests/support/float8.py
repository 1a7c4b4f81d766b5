"""8-bit rounding as a float64 formula, and comparisons for its products."""

import torch

from apex._optimize import float8_rule, program
from support import assert_close

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def let_every_layer_gain(setattr):
    """Where the device has no fp8 products, they are imitated."""
    for name in "CAST_OF_ACTIVATION", "CAST_OF_WEIGHT", "LAUNCHES":
        setattr(float8_rule, name, 0)
    setattr(float8_rule, "has_products", lambda device: True)
    setattr(program, "_remembered", {})


def nearest(x, dtype, by_row=False):
    size, step = x.abs().amax(1, keepdim=True) if by_row else x.abs().max(), 4 if dtype == E5M2 else 1
    factor = 2 ** (torch.log2(torch.finfo(dtype).max / size.clamp(min=1e-30)) // step * step)
    return (x * factor).float().to(dtype).double() / factor


def distance(got, want):
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    return ((got - want).norm() / want.norm()).item()


def assert_same_sums(got, want):
    """A GPU adds 8-bit products with about 13 bits, and truncates: that errs as a few float16 roundings do."""
    is_coarse = got.is_cuda and got.dtype != torch.bfloat16
    assert_close(got, want, *((4, torch.float16) if is_coarse else ()))
