"""Hints, each with the measured time that it could save a part of. A benchmark measures their gains."""

import textwrap
from collections.abc import Callable
from typing import NamedTuple

from apex.pyprof._rows import CPU, Row
from apex.pyprof._show import patterns
from apex.pyprof._show.patterns import Calls
from apex.pyprof._show.roofline import SHORT_KERNEL, Roofline
from apex.pyprof._show.wording import milliseconds, percent

LEAST_SHARE = 0.005  # of the kernels' time
LEAST_IDLE_SHARE = 0.2  # the profiler's own host time leaves some gaps in any trace
LEAST_WAITS = 4


class Hint(NamedTuple):
    """A change to try. Hints sort by their stake."""

    stake: int  # nanoseconds
    measure: str  # what that time is
    name: str
    seen: str
    suggestion: str
    arguments: tuple[str, ...] = ()  # with which `apex.optimize` makes the change, if it does


class _Rule(NamedTuple):
    find: Callable[[Calls], list[Row]]
    seen: str
    suggestion: str


_ARGUMENTS = ("model", "optimizer", 'precision="bf16"', "clip_grad_norm=...")
_BY_OPTIMIZE = {
    **dict.fromkeys(("rms_norms", "layer_norms", "gelu_blocks", "cross_entropies"), _ARGUMENTS[:1]),
    **dict.fromkeys(("FusedAdam", "FusedSGD"), _ARGUMENTS[:2]),
    "plain_float32_products": _ARGUMENTS[:3],
    "clipping": (*_ARGUMENTS[:2], _ARGUMENTS[3]),
}
_OPTIMIZER = _Rule(
    patterns.unfused_steps,
    "Optimizer.step goes over the parameters many times.",
    "Use apex.optimizers.{}, which fuses the update.",
)
_GPU_RULES = (
    _Rule(
        patterns.clipping,
        "Gradients are clipped by a chain of norms and scalings.",
        "Use apex.contrib.clip_grad.clip_grad_norm_.",
    ),
    _Rule(patterns.rms_norms, "RMS norm runs on PyTorch's operators.", "Use apex.normalization.FusedRMSNorm."),
    _Rule(
        patterns.layer_norms, "Large layer norms run on PyTorch's kernels.", "Use apex.normalization.FusedLayerNorm."
    ),
    _Rule(
        patterns.group_norms, "Large group norms run on PyTorch's kernels.", "Use apex.contrib.group_norm.GroupNorm."
    ),
    _Rule(
        patterns.attention_scores,
        "Attention scores are scaled, masked and normalised in separate passes.",
        "Use torch.nn.functional.scaled_dot_product_attention (SDPA). If you need the probabilities, use "
        "apex.transformer.functional.FusedScaleMaskSoftmax.",
    ),
    _Rule(
        patterns.gelu_blocks,
        "A GELU and the bias gradients run apart from the two linear layers around them.",
        "Use apex.fused_dense.FusedDenseGeluDense, which has the tanh form of GELU.",
    ),
    _Rule(
        patterns.cross_entropies,
        "Cross entropy over many classes runs as log_softmax and nll_loss.",
        "Use apex.contrib.xentropy.SoftmaxCrossEntropyLoss, and give it your ignored label as padding_idx.",
    ),
    _Rule(
        patterns.plain_float32_products,
        "float32 products run without Tensor Cores.",
        "Use apex.amp, or allow TF32 with torch.set_float32_matmul_precision('high').",
    ),
    _Rule(
        patterns.unaligned_products,
        "16-bit products have a size that is not a multiple of 8.",
        "Pad it, as is usual for a vocabulary, to a multiple of 8 or better of 64.",
    ),
    _Rule(
        patterns.layout_conversions,
        "Convolutions convert their tensors between NCHW and NHWC.",
        "Move the model and its input to memory_format=torch.channels_last.",
    ),
)


def hints(rows: list[Row], roofline: Roofline) -> list[Hint]:
    """Largest stake first. On the CPU only the optimizers are known to gain."""
    calls, found, time = Calls(rows, roofline), [], sum(row.duration for row in rows)
    on_cpu = bool(rows) and rows[0].device == CPU
    for rule in (_OPTIMIZER, *(() if on_cpu else _GPU_RULES)):
        if matched := rule.find(calls):
            stake = sum(row.duration for row in matched)
            measure = (
                f"in {len(matched):,} {'operators' if on_cpu else 'kernels'} ({percent(stake, time)} of the total)"
            )
            name, optimizer = rule.find.__name__, patterns.fused_optimizer(matched[0]) or ""
            arguments = _BY_OPTIMIZE.get(optimizer if rule is _OPTIMIZER else name, ())
            found.append(Hint(stake, measure, name, rule.seen, rule.suggestion.format(optimizer), arguments))
    return sorted((hint for hint in found + _idle_hints(rows, time) if hint.stake > LEAST_SHARE * time), reverse=True)


def _idle_hints(rows: list[Row], time: int) -> list[Hint]:
    found = []
    if (waits := sum(row.waits for row in rows)) >= LEAST_WAITS:
        seen = f"The host waits for the GPU {waits:,} times, in calls such as .item()."
        suggestion = "Keep values on the GPU and read them rarely. Optimizers with capturable=True do not wait."
        found.append(Hint(sum(row.idle for row in rows if row.waits), "idle after them", "waits", seen, suggestion))
    # A gap far longer than a launch is the host doing something else, such as loading data, which a graph cannot hide.
    gaps = sum(row.idle for row in rows if row.idle < 100 * SHORT_KERNEL and not row.waits)
    if gaps > LEAST_IDLE_SHARE * (gaps + time):
        seen = "The GPU waits for the host between short kernels."
        suggestion = (
            "Capture the step in a CUDA graph, with an optimizer that has capturable=True. Until then, faster kernels "
            "may not shorten the step. Profiling widens the gaps: compare the kernels' total with an unprofiled step."
        )
        found.append(Hint(gaps, "idle", "gaps", seen, suggestion))
    return found


def shortcut(found: list[Hint]) -> str:
    """Which of the hints `apex.optimize` takes. Empty if none."""
    if not (numbers := [str(number) for number, hint in enumerate(found, 1) if hint.arguments]):
        return ""
    call = ", ".join(argument for argument in _ARGUMENTS if any(argument in hint.arguments for hint in found))
    which = f"hints {', '.join(numbers[:-1])} and {numbers[-1]}" if numbers[1:] else f"hint {numbers[0]}"
    return f"Without editing the model: apex.optimize({call}) takes {which}. apex.explain(model) tells what it fused."


def advice_lines(rows: list[Row], roofline: Roofline) -> list[str]:
    lines, found = [], hints(rows, roofline)
    for number, hint in enumerate(found, 1):
        lines.append(f"{number}. At stake: {milliseconds(hint.stake)} {hint.measure}. {hint.seen}")
        lines += textwrap.wrap(hint.suggestion, 116, initial_indent="   ", subsequent_indent="   ")
    return lines + textwrap.wrap(shortcut(found), 116) or [
        "No advice: nothing here matches a change that is known to help."
    ]
