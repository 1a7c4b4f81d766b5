"""Each hint is given for its pattern with the right time at stake, and not for a near miss."""

import pytest
import torch

from apex.optimizers import FusedAdam
from apex.pyprof._read import load
from apex.pyprof._show.advice import hints
from apex.pyprof._show.roofline import Roofline
from support.pyprof import FLOAT, GpuTrace, output, traced

BIG, SMALL = (4096, 4096), (8, 8)


def step(trace, hit, ops=("mul_", "add_", "sqrt")):
    with trace.span("user_annotation", f"Optimizer.step#{'AdamW' if hit else 'RMSprop'}.step"):
        for op in ops:
            trace.call(op, SMALL)


def clipping(trace, hit):
    for op in ("linalg_vector_norm",) * 3 + ("stack", "clamp", "mul_" if hit else "exp"):
        trace.call(op, SMALL)
    step(trace, False)


def rms(trace, hit):
    for number, op in enumerate(("pow", "mean", "add", "rsqrt" if hit else "log", "mul")):
        trace.call(op, BIG, seq=number)
    with trace.op("autograd::engine::evaluate_function: MulBackward0", seq=4):
        trace.call("mul", BIG, BIG)


def attention(trace, hit):
    for op in ("bmm", "mul", "masked_fill", "softmax", "bmm" if hit else "sum"):
        trace.call(op, SMALL)


def gelu(trace, hit):
    for ops in ("linear mm", "gelu" if hit else "relu", "linear mm"):
        trace.call(ops, BIG, BIG, kernel="nvjet")


def cross_entropy(trace, hit):
    with trace.op("aten::cross_entropy_loss"):
        trace.call("_log_softmax", BIG if hit else (2**20, 10))
        trace.call("nll_loss_forward", BIG if hit else (2**20, 10), (4096,))


def waits(trace, hit):
    for _ in range(5 if hit else 1):
        trace.call("sum", BIG, gap=20)
        with trace.op("aten::item"), trace.span("cuda_runtime", "cudaStreamSynchronize"):
            pass


def gaps(trace, hit):
    for _ in range(11):
        trace.call("exp", SMALL, duration=2, gap=20 if hit else 5000)


# hint: a trace with the pattern or a near miss, microseconds at stake, and a word of the suggestion
CASES = {
    "unfused_steps": (step, 300, "FusedAdam"),
    "clipping": (clipping, 600, "clip_grad"),
    "rms_norms": (rms, 600, "FusedRMSNorm"),
    "layer_norms": (
        lambda t, hit: t.call("layer_norm native_layer_norm", BIG if hit else SMALL),
        100,
        "FusedLayerNorm",
    ),
    "group_norms": (lambda t, hit: t.call("group_norm native_group_norm", BIG if hit else SMALL), 100, "group_norm"),
    "attention_scores": (attention, 500, "scaled_dot_product_attention"),
    "gelu_blocks": (gelu, 100, "fused_dense"),
    "cross_entropies": (cross_entropy, 200, "xentropy"),
    "plain_float32_products": (
        lambda t, hit: t.call("mm", BIG, BIG, dtype=FLOAT, kernel="sgemm" if hit else "tensorop", duration=3000),
        3000,
        "TF32",
    ),
    "unaligned_products": (lambda t, hit: t.call("mm", (4095, 4096), (4096, 4096 + hit), kernel="nvjet"), 100, "Pad"),
    "layout_conversions": (lambda t, hit: t.kernel("nchwToNhwcKernel" if hit else "other", 100), 100, "channels_last"),
    "waits": (waits, 80, "capturable"),
    "gaps": (gaps, 200, "CUDA graph"),
}


@pytest.mark.parametrize("hit", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_hint(tmp_path, name, hit):
    build, stake, word = CASES[name]
    build(trace := GpuTrace(), hit)
    rows = load(str(file := trace.save(tmp_path)))
    assert {hint.name: hint.stake for hint in hints(rows, Roofline(rows))} == ({name: 1000 * stake} if hit else {})
    text = output(file, "--advise")
    assert (word in text and f"{stake / 1000:.3f} ms" in text) if hit else text.startswith("No advice")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(torch.optim.SGD, ["FusedSGD"]), (FusedAdam, []), (lambda p: torch.optim.Adam(p, fused=True), [])],
)
def test_on_the_cpu_only_unfused_optimizers_get_a_hint(tmp_path, kind, expected):
    weight, x = torch.rand(2**16, requires_grad=True), torch.rand(8, 8)
    weight.grad, optimizer = torch.rand(2**16), kind([weight])
    rows = traced(lambda: ((x @ x).softmax(1) @ x, optimizer.step()), tmp_path)
    for row in rows:
        row.duration = 1  # a busy machine must not decide what is worth a hint
    assert [hint.suggestion.split(",")[0].rpartition(".")[2] for hint in hints(rows, Roofline(rows))] == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("gelu_blocks layout_conversions rms_norms", "apex.optimize(model) takes hints 1 and 3"),
        ("unfused_steps", "apex.optimize(model, optimizer) takes hint 1"),
        ("clipping", "apex.optimize(model, optimizer, clip_grad_norm=...) takes hint 1"),
        ("plain_float32_products", 'apex.optimize(model, optimizer, precision="bf16") takes hint 1'),
        ("attention_scores group_norms", None),
    ],
)
def test_optimize_is_named_for_the_hints_that_it_takes(tmp_path, names, expected):
    trace = GpuTrace()
    for name in names.split():
        CASES[name][0](trace, True)
    text = output(trace.save(tmp_path), "--advise")
    assert expected in text if expected else "apex.optimize(" not in text


def test_what_a_function_calls_gets_no_hint(tmp_path):
    with (trace := GpuTrace()).span("cpu_op", "FusedDenseGeluDenseFunc"):
        gelu(trace, True)
    assert output(trace.save(tmp_path), "--advise").startswith("No advice")
