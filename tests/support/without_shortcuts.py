"""A program that takes away the private names that only save time, and then compares apex with PyTorch."""

import copy
import importlib
import os
import pkgutil
import tempfile
import warnings
from pathlib import Path

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GONE = [
    "torch._C._dynamo.guards.TensorGuards",
    "torch._C._dynamo.guards._empty_strided_cuda",
    "torch._C._autograd._get_current_graph_task_keep_graph",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._get_sdp_priority_order",
    "torch._C._profiler._RecordFunctionFast",
    "torch._addmm_activation",
    "torch._fused_adam_",
    "torch._fused_adamw_",
    "torch._scaled_dot_product_flash_attention",
    "torch._scaled_dot_product_efficient_attention",
    "torch._weight_norm",
    "torch._utils._flatten_dense_tensors",
    "torch._utils._unflatten_dense_tensors",
]
# PyTorch cannot itself do without these, so they come back once apex has looked for them.
HIDDEN = [
    "torch.autograd._profiler_enabled",
    "torch.autograd.profiler._is_profiler_enabled",
    "torch.optim.optimizer._global_optimizer_pre_hooks",
    "torch.optim.optimizer._global_optimizer_post_hooks",
    *["torch._C._cuda_getDevice", "torch._C._cuda_hasPrimaryContext"] * torch.backends.cuda.is_built(),
]
OPERATORS = [
    "_thnn_fused_lstm_cell",
    "_flash_attention_forward",
    "_flash_attention_backward",
    "_efficient_attention_forward",
]


def take(path):
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    kept = getattr(owner, name)
    delattr(owner, name)
    return owner, name, kept


def import_apex_without_them():
    for path in GONE:
        take(path)
    hidden = [*map(take, HIDDEN), (os, "environ", os.environ)]
    os.environ = dict(os.environ)  # noqa: B003  (which has no `_data`)
    for name in OPERATORS:
        setattr(torch.ops.aten, name, None)
    for name in ("normalization", "optimizers", "mlp", "RNN", "reparameterization", "contrib.fmha"):
        importlib.import_module(f"apex.{name}")
    for owner, name, kept in hidden:
        setattr(owner, name, kept)


def train_alike(ours, theirs, optimizers):
    for rows in [2] * 10 + [3]:  # enough for a replay, and then another signature
        x = torch.randn(rows, 8, device=DEVICE)
        for model, optimizer in zip((ours, theirs), optimizers):
            optimizer.zero_grad()
            (model(x) * x).sum().backward()
            optimizer.step()
    assert_close(list(ours.parameters()), list(theirs.parameters()))


def check_a_norm_and_step_hooks():
    from apex.normalization import FusedLayerNorm
    from apex.optimizers import FusedSGD

    ours, theirs, calls = FusedLayerNorm(8).to(DEVICE), nn.LayerNorm(8).to(DEVICE), []
    optimizers = FusedSGD(ours.parameters(), lr=0.01), torch.optim.SGD(theirs.parameters(), lr=0.01)
    register = importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook
    with register(lambda optimizer, *_: calls.append(optimizer)):
        train_alike(ours, theirs, optimizers)
    assert calls == list(optimizers) * 11


def check_adams_twin():
    from apex.optimizers import FusedAdam

    for kind in (torch.optim.Adam, torch.optim.AdamW):
        for maximize, capturable in ((False, False), (True, False), (False, True)):
            ours = nn.Linear(8, 8, device=DEVICE)
            theirs, options = copy.deepcopy(ours), {"lr": 0.01, "eps": 0.1, "weight_decay": 0.3, "maximize": maximize}
            fused = FusedAdam(
                ours.parameters(), adam_w_mode=kind is torch.optim.AdamW, capturable=capturable, **options
            )
            train_alike(ours, theirs, (fused, kind(theirs.parameters(), **options)))


def check_operators():
    from apex._ops.recurrent import lstm_step
    from apex._ops.weight_norm import weight_norm
    from apex._runtime.torch_private.operators import linear_with_epilogue

    x, h, c, weight = torch.randn(4, 8, 8, device=DEVICE)
    cell = nn.LSTMCell(8, 8, device=DEVICE, dtype=torch.float64)
    want = [state.float() for state in cell.cpu()(x.double().cpu(), (h.double().cpu(), c.double().cpu()))]
    assert_close(lstm_step(x, (h, c), *cell.to(x).parameters()), want, check_device=False)
    assert_close(weight_norm(weight, h[:, :1], 0), h[:, :1] * F.normalize(weight))
    y = x @ weight.T + h[0]
    assert_close(linear_with_epilogue(x, weight, h[0]), y.relu())
    assert_close(linear_with_epilogue(x, weight, h[0], True), F.gelu(y, approximate="tanh" if y.is_cuda else "none"))


def check_packed_attention():
    from apex._ops.attention.packed import packed_attention
    from apex._runtime.torch_private.operators import HAS_PACKED_EFFICIENT, HAS_PACKED_FLASH

    assert not (HAS_PACKED_FLASH or HAS_PACKED_EFFICIENT)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float16, 4e-3)):  # a few roundings of values near 1
        qkv = torch.randn(5, 3, 2, 8, device=DEVICE, dtype=dtype)
        got = packed_attention(qkv, torch.tensor([0, 5], dtype=torch.int32, device=DEVICE), 0.0, 5)
        want = F.scaled_dot_product_attention(*qkv.double().permute(1, 2, 0, 3)).transpose(0, 1)
        assert_close(got.double(), want, rtol=tolerance, atol=tolerance)


def check_flattening():
    from apex._distributed.flat import flatten, unflatten

    tensors = [torch.arange(6.0).view(2, 3).T, torch.ones(0, 2), torch.tensor(7.0)]
    flat = flatten(tensors)
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 7]
    assert_close(views := unflatten(flat, tensors), tensors)
    views[2].zero_()
    assert flat[6] == 0 and flatten([flat]).data_ptr() == flat.data_ptr()


def check_profiling():
    from apex.normalization import FusedLayerNorm
    from support.pyprof import table, traced

    norm, x = FusedLayerNorm(8).to(DEVICE), torch.ones(2, 8, device=DEVICE)
    norm(x)
    with tempfile.TemporaryDirectory() as folder:
        traced(lambda: norm(x), Path(folder))
        assert "apex::row_norm_forward" in Path(folder, "trace.json").read_text()
        assert table(Path(folder, "trace.json"))


if __name__ == "__main__":
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import_apex_without_them()
        check_a_norm_and_step_hooks()
        check_profiling()
        check_operators()
        check_packed_attention()
        check_flattening()
        os.environ["APEX_BACKEND"] = "torch"
        check_adams_twin()
    gone = [str(warning.message).split()[0] for warning in caught if "has gone" in str(warning.message)]
    wanted = [*GONE, *HIDDEN, "os.environ._data", *(f"torch.ops.aten.{name}.default" for name in OPERATORS)]
    assert sorted(gone) == sorted(wanted), set(gone) ^ set(wanted)
