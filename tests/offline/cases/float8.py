import torch

from apex._kernels.float8 import casts

WIDE = [
    "float8.by_row._cast_by_row",
    "float8.by_row._largest_by_row",
    "float8.by_tensor._cast_by_tensor",
    "float8.hidden._cast_before_hidden",
    "float8.hidden._cast_hidden",
]


def run():
    x, guess, all_three = torch.zeros(48, 64, dtype=torch.bfloat16), (torch.zeros(8, dtype=torch.int32), 0), (True,) * 3
    for narrow, wide in (torch.float8_e4m3fn, torch.float8_e5m2), (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        casts.cast_by_row(x, narrow, all_three)
        plain, scale, turned, *_ = casts.cast_by_tensor([x, x, x], 1, (wide, 4), all_three, guess, (None,) * 3)
        casts.cast_before_hidden(x, x, "plain", "gelu", narrow, scale, (wide, 4), all_three, guess)
    casts.cast_by_tensor([x.float().repeat(1, 3)], 0, (wide, 4), all_three, guess, (plain, turned, scale))
