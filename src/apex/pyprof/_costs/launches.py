"""Triton kernels, ours and Inductor's. Each reads or writes its tensors once, so a new kernel needs no entry here."""

import re

from apex.pyprof._calls import DTYPES, Call, TensorSpec, itemsize
from apex.pyprof._costs.registry import BY_PREFIX, Cost, Formula

OURS = "apex::"

# Kernels that do the work of an operator with a formula count as it does. Others count 1 FLOP for each element.
_FLOPS = {
    r"(row|group|batch)_norm_(forward|backward).*": 8,
    r"scaled_softmax_.*": 3,
    r"cross_entropy_(forward|backward)|transducer_(normalise|gradient)": 4,
}
# Tensors of which a kernel touches next to nothing, or only the lower triangles.
_SKIMMED = {"cross_entropy_merge": ("x",), "fill_surplus": ("out",)}
_HALVED_IF_CAUSAL = {"scaled_softmax_forward": ("x",), "scaled_softmax_backward": ("dy", "y")}
_FROM_TRITON = {short: dtype for dtype, (short, _, _) in DTYPES.items()}


def op_of(call: Call) -> str:
    """The Op of one of our kernels: the rule that it applies, or else its name without the direction."""
    return str(call.keywords.get("RULE") or re.sub("_(forward|backward)", "", call.name.removeprefix(OURS)))


def _streamed(tensors: list[TensorSpec], flops: int) -> Cost:
    largest = max(tensors, key=lambda tensor: tensor.numel)
    return Cost(flops * largest.numel, sum(t.nbytes for t in tensors), {"T": largest.shape}, (largest.dtype,))


def _over_listed(call: Call) -> Cost:
    """The multi-tensor kernel, whose constants say which lists it reads and writes."""
    elements, reads, writes = (call.keywords[key] for key in ("Elements", "READS", "WRITES"))
    dtypes = {i: _FROM_TRITON[name] for i, name in enumerate(call.keywords["TYPES"]) if (reads | writes) >> i & 1}
    per_element = sum(itemsize(dtype) * ((reads >> i & 1) + (writes >> i & 1)) for i, dtype in dtypes.items())
    return Cost(0, elements * per_element, {"T": (elements,)}, tuple(dtypes.values()))


def _ours(call: Call) -> Cost:
    if "READS" in call.keywords:
        return _over_listed(call)
    kernel = call.name.removeprefix(OURS)
    named = [(name, a) for name, a in zip(call.keywords["Parameters"].split(), call.args) if type(a) is TensorSpec]
    tensors = [tensor for name, tensor in named if name not in _SKIMMED.get(kernel, ())]
    if kernel == "symmetric_product":  # half of a whole product
        return _streamed(tensors[:3], 0)._replace(flops=tensors[0].numel * tensors[0].shape[1])
    flops = next((count for pattern, count in _FLOPS.items() if re.fullmatch(pattern, kernel)), 1)
    if kernel.startswith("row_norm") and flops > 1 and not call.keywords.get("CENTRED", "means" in dict(named)):
        flops //= 2  # RMS norm
    elif kernel.endswith("norm_backward") and "dx" not in dict(named):
        flops = 1  # the pass that only gathers sums
    halved = _HALVED_IF_CAUSAL.get(kernel, ()) if call.keywords.get("CAUSAL") else ()
    cost = _streamed(tensors, flops)
    return cost._replace(bytes=cost.bytes - sum(tensor.nbytes // 2 for name, tensor in named if name in halved))


BY_PREFIX[OURS] = Formula(_ours, "triton", whole=True)
for _prefix in ("triton_poi_", "triton_per_", "triton_red_"):
    BY_PREFIX[_prefix] = Formula(lambda call: _streamed(call.tensors, 1), "triton", whole=True)
