"""Gives pruned Linear layers compressed weights, so that inference runs on the GPU's sparse tensor cores."""

import collections
import statistics
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._runtime.precision import HALF_DTYPES, autocast_dtype, autocast_off


class Conversion(NamedTuple):
    """What became of one Linear layer. The times are microseconds a call, or None if it was not timed."""

    converted: bool
    reason: str
    dense_time: float | None = None
    sparse_time: float | None = None


class SemiStructuredLinear(nn.Linear):
    """What a converted layer becomes. The compressed weight takes only matrices, and gives column-major results."""

    contiguous = True

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias, self.contiguous)


def to_semi_structured(
    model: nn.Module, rows: int = 4096, *, only_if_faster: bool = True, contiguous: bool = True
) -> dict[str, Conversion]:
    """Replace the weights of `model`'s 2:4 Linear layers by `torch.sparse` semi-structured tensors, for inference.

    Each shape is timed on an input of `rows` rows (batch × sequence length), and stays dense where that is faster,
    unless `only_if_faster` is false. Without `contiguous`, outputs are left column-major, which saves a copy.
    Returns what became of each Linear layer, by name, and why.
    """
    if not isinstance(rows, int) or rows < 1:
        raise ValueError(f"rows is {rows!r}, but must be that of a typical input: batch × sequence length.")
    uses = collections.Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    report: dict[str, Conversion] = {}
    weights: dict[Any, Any] = {}
    times: dict[Any, tuple[float, float]] = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        if (obstacle := _obstacle(layer, uses)) is not None:
            report[name] = Conversion(False, obstacle)
            continue
        with torch.cuda.device(layer.weight.device):
            sparse = torch.sparse.to_sparse_semi_structured(layer.weight.detach().contiguous())
            if (kind := (sparse.shape, sparse.dtype, sparse.device, layer.bias is None)) not in times:
                times[kind] = _time_both(layer, sparse, rows, contiguous)
        dense_time, sparse_time = times[kind]
        is_converted = sparse_time < dense_time or not only_if_faster
        reason = f"sparse takes {sparse_time / dense_time:.2f} of the dense time on {rows} rows"
        report[name] = Conversion(is_converted, reason, dense_time, sparse_time)
        if is_converted:
            weights[layer] = sparse

    for layer, sparse in weights.items():
        layer.weight = nn.Parameter(sparse, requires_grad=False)
        layer.__class__, layer.contiguous = SemiStructuredLinear, contiguous
        layer.requires_grad_(False)
    _leave_fused_paths(model)
    if not weights:
        reasons = "; ".join(dict.fromkeys(found.reason for found in report.values())) or "there is no Linear layer"
        warnings.warn(f"no layer was converted: {reasons}.", stacklevel=2)
    return report


def _leave_fused_paths(model: nn.Module) -> None:
    """In evaluation, PyTorch's encoders would pass the compressed weights to a kernel for dense ones."""
    for module in model.modules():
        is_encoder = isinstance(module, (nn.TransformerEncoder, nn.TransformerEncoderLayer))
        if is_encoder and any(isinstance(inner, SemiStructuredLinear) for inner in module.modules()):
            setattr(module, "use_nested_tensor" if hasattr(module, "layers") else "activation_relu_or_gelu", False)


def _obstacle(layer: nn.Linear, uses: dict[nn.Parameter, int]) -> str | None:
    weight = layer.weight
    if isinstance(layer, SemiStructuredLinear):
        return "it is semi-structured already"
    if type(layer) is not nn.Linear or type(weight) is not nn.Parameter:
        return "it is not a plain Linear with a plain weight"  # nor is the out_proj of MultiheadAttention
    if uses[weight] > 1:
        return "its weight is shared with another module"
    if not weight.numel() or weight.shape[0] % 16 or weight.shape[1] % 16:
        return "its sizes are not multiples of 16"
    if (weight.detach().unflatten(1, (-1, 4)).count_nonzero(2) > 2).any():
        return "its weight is not pruned to 2:4"
    if weight.dtype not in HALF_DTYPES:
        return "its weight is not float16 or bfloat16"
    if not weight.is_cuda or torch.cuda.get_device_capability(weight.device) < (8, 0):
        return "it is not on a GPU of compute capability 8.0 or more"
    return None if torch.backends.cusparselt.is_available() else "this PyTorch was built without cuSPARSELt"


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, contiguous: bool) -> Tensor:
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"the input has shape {tuple(x.shape)}, but this layer takes {weight.shape[1]} features.")
    matrix = x.reshape(-1, weight.shape[1])
    if autocast_dtype(x) is not None:
        matrix = matrix.to(weight.dtype)
    if not (count := len(matrix)):
        return matrix.new_empty(*x.shape[:-1], weight.shape[0])
    if count % 16:  # cuSPARSELt wants aligned rows in either layout
        matrix = F.pad(matrix, (0, 0, 0, -count % 16)).contiguous()
    elif not (matrix.is_contiguous() or matrix.t().is_contiguous()) or matrix.data_ptr() % 16:
        matrix = matrix.clone(memory_format=torch.contiguous_format)
    with autocast_off(x):
        y = F.linear(matrix, weight, bias)[:count]
    return (y.contiguous() if contiguous else y).view(*x.shape[:-1], weight.shape[0])


@torch.no_grad()
def _time_both(layer: nn.Linear, sparse: Tensor, rows: int, contiguous: bool) -> tuple[float, float]:
    generator = torch.Generator(sparse.device).manual_seed(0)
    x = torch.randn(rows, sparse.shape[1], dtype=sparse.dtype, device=sparse.device, generator=generator)
    with autocast_off(x):
        dense = _microseconds(lambda: F.linear(x, layer.weight, layer.bias))
        return dense, _microseconds(lambda: _linear(x, sparse, layer.bias, contiguous))


def _microseconds(call: Callable[[], Any], repeats: int = 5) -> float:
    """In a loop, so that the host's time counts where the GPU has to wait for it."""
    samples = []
    for _ in range(4):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            call()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) * 1000 / repeats)
    return statistics.median(samples[1:])  # the first warms up
