"""The activations, in float32. Each smooth one is z·F(z) for a distribution function F, so its slope is F + z·F'."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Of x ≥ 1, in a third of the instructions of a division."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def _logistic(z: tl.tensor, rate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """σ and σ·(1 − σ) at rate·z, for a positive rate. Taken from the smaller tail, so neither overflows or cancels."""
    odds = tl.exp2(tl.abs(z) * (rate * -LOG2_E))
    larger = _reciprocal(1 + odds)
    smaller = odds * larger
    return tl.where(z < 0, smaller, larger), smaller * larger


@triton.jit
def _normal(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Φ and φ. The tail is formula 26.2.17 of Abramowitz and Stegun, which errs by less than 7.5e-8."""
    density = tl.exp2(z * z * (-0.5 * LOG2_E) - 1.3257480647361595)  # log₂ √(2π)
    t = _reciprocal(1 + 0.2316419 * tl.abs(z))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(z < 0, tail, 1 - tail), density


@triton.jit
def _distribution(z: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """F and F'."""
    if ACTIVATION == "silu":
        share, density = _logistic(z, 1.0)
    elif ACTIVATION == "gelu":
        share, density = _normal(z)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        # ½·(1 + tanh u) is σ(2u), and 2u = 2·sqrt(2/π)·(z + 0.044715·z³).
        square = z * z
        share, density = _logistic(z, 1.5957691216057308 + 0.07135481627260025 * square)
        density *= 1.5957691216057308 + 0.21406444881780073 * square
    return share, density


@triton.jit
def activate(z: tl.tensor, grad: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation of `z`, and `grad` taken back through it. The compiler drops whichever is not used."""
    if ACTIVATION == "relu":
        value, before = tl.where(z <= 0, 0.0, z), tl.where(z <= 0, 0.0, grad)
    else:
        share, density = _distribution(z, ACTIVATION)
        value, before = z * share, grad * (share + z * density)
    return value, before


@triton.jit
def between(
    a: tl.tensor, b: tl.tensor, grad: tl.tensor, ACTIVATION: tl.constexpr, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An MLP's hidden activation, and the gradients of `a` and of `b`."""
    if FORM == "plain":
        hidden, da = activate(a, grad, ACTIVATION)
        db = da
    elif FORM == "up_first":
        gate, db = activate(b, grad * a, ACTIVATION)
        hidden, da = gate * a, gate * grad
    else:
        gate, da = activate(a, grad * b, ACTIVATION)
        hidden, db = gate * b, gate * grad
    return hidden, da, db
