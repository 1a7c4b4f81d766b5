"""The rules of the multi-tensor kernel. Each has a twin in `apex._ops`, which states its formula.

A rule takes one float32 block from each list (zeros from one that it does not read) and its float32 scalars. It returns
a block for each list, of which the kernel stores those that the rule writes, and the blocks to measure.
"""

import triton
import triton.language as tl


@triton.jit
def as_scalar(argument: tl.tensor) -> tl.tensor:
    """A number, or the value of a one-element tensor."""
    if isinstance(argument, tl.tensor):
        value = tl.load(argument) if argument.dtype.is_ptr() else argument
    else:  # the interpreter passes Python floats
        value = tl.full((), argument, tl.float32)
    return value.to(tl.float32)


@triton.jit
def _correction(log_beta: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 − β^step. Near 0 the subtraction would lose four digits, so a series takes over."""
    z = log_beta * step
    series = -z * (1 + z * 0.5 * (1 + z * (1 / 3) * (1 + z * 0.25 * (1 + z * 0.2 * (1 + z * (1 / 6))))))
    return tl.where(z > -0.25, series, 1 - tl.exp(z))


@triton.jit
def _direction(
    m: tl.tensor, v: tl.tensor, eps: tl.tensor, log_beta1: tl.tensor, log_beta2: tl.tensor, step: tl.tensor
) -> tl.tensor:
    return m * (1 / _correction(log_beta1, step)) / (tl.sqrt(v * (1 / _correction(log_beta2, step))) + eps)


@triton.jit
def _advanced(
    g: tl.tensor, m: tl.tensor, v: tl.tensor, beta1: tl.tensor, gain1: tl.tensor, beta2: tl.tensor, gain2: tl.tensor
) -> tl.tuple:
    """Left to itself, the compiler fuses either product of a sum, and the last bit then depends on the dtypes."""
    return tl.fma(beta1, m, gain1 * g), tl.fma(beta2, v, gain2 * g * g)


@triton.jit
def _clip_factor(norm: tl.tensor, max_norm: tl.tensor) -> tl.tensor:
    return tl.where((max_norm > 0) & (norm > max_norm), max_norm / norm, 1.0)


@triton.jit
def _trust_ratio(weight_norm: tl.tensor, update_norm: tl.tensor, adapt: tl.tensor) -> tl.tensor:
    return tl.where((adapt != 0) & (weight_norm != 0) & (update_norm != 0), weight_norm / update_norm, 1.0)


@triton.jit
def measure(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    return x, (x[0] * h[0],)


@triton.jit
def scale(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    return (x[0] * h[0], x[0] * h[0]), (x[0],)


@triton.jit
def scale_each(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    return (x[0], x[0] * h[0] * h[1]), ()


@triton.jit
def rescale(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    factor, drop_nonfinite = h
    finite = tl.where(tl.abs(x[0]) < float("inf"), x[0], 0.0)
    return (tl.where(drop_nonfinite != 0, finite, x[0]) * factor,), ()


@triton.jit
def axpby(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    a, b, check_x, check_y = h
    checked = tl.where(check_x != 0, x[0] * 0, 0.0) + tl.where(check_y != 0, x[1] * 0, 0.0)
    return (x[0], x[1], a * x[0] + b * x[1]), (checked,)


@triton.jit
def clip(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    max_norm, norm = h
    factor = max_norm / (norm + 1e-6)
    return (x[0] * tl.where(factor > 1, 1.0, factor),), ()


@triton.jit
def larc_norms(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    return x, (x[0], x[1])


@triton.jit
def larc(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    g, p = x
    lr, decay, trust, eps, limit, g_norm, p_norm = h
    rate = trust * p_norm / (g_norm + decay * p_norm + eps)
    rate = tl.where(limit != 0, tl.where(rate >= lr, 1.0, rate / lr), rate)
    return (tl.where((p_norm != 0) & (g_norm != 0), rate * (g + decay * p), g), p), ()


@triton.jit
def adam(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    g, p, m, v, _ = x
    lr, scale, eps, l2, decay, beta1, gain1, log_beta1, beta2, gain2, log_beta2, step = h
    unscaled = g * scale
    m, v = _advanced(tl.fma(l2, p, unscaled), m, v, beta1, gain1, beta2, gain2)
    p = tl.fma(-lr, tl.fma(decay, p, _direction(m, v, eps, log_beta1, log_beta2, step)), p)
    return (unscaled, p, m, v, p), ()


@triton.jit
def adam_2019(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    g, p, m, v, _ = x
    lr, scale, eps_inside, eps_outside, decay, beta1, gain1, log_beta1, beta2, gain2, log_beta2, step = h
    m, v = _advanced(g * scale, m, v, beta1, gain1, beta2, gain2)
    rate = lr * tl.sqrt(_correction(log_beta2, step)) / _correction(log_beta1, step)
    p -= rate * (m / (tl.sqrt(v + eps_inside) + eps_outside) + decay * p)
    return (g, p, m, v, p), ()


@triton.jit
def sgd(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    g, p, buffer, _ = x
    lr, scale, l2, decay, momentum, gain, nesterov, first = h
    d = g * scale + l2 * p
    buffer = tl.where(first != 0, d, momentum * buffer + gain * d)
    p -= lr * (tl.where(nesterov != 0, d + momentum * buffer, buffer) + decay * p)
    return (g, p, buffer, p), ()


@triton.jit
def muon_direction(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    scale, momentum, gain, of_gradient, of_buffer = h
    g = x[0] * scale
    buffer = tl.fma(momentum, x[2], gain * g)
    return (x[0], x[1], buffer, x[3], tl.fma(of_buffer, buffer, of_gradient * g), x[5]), ()


@triton.jit
def muon_move(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    lr, decay, ratio = h
    p = tl.fma(-lr, tl.fma(decay, x[1], ratio * x[4]), x[1])
    return (x[0], p, x[2], x[3], x[4], p), ()


@triton.jit
def adagrad(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    g, p, total, _ = x
    lr, scale, eps, l2, decay = h
    g = g * scale + l2 * p
    total += g * g
    p -= lr * (g / (tl.sqrt(total) + eps) + decay * p)
    return (g, p, total, p), ()


@triton.jit
def novograd(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    g, p, m, _ = x
    lr, scale, eps, decay, inside, beta1, gain1, log_beta1, _, _, log_beta2, step, norm = h
    inverse = 1 / (norm * tl.rsqrt(_correction(log_beta2, step)) + eps)
    g *= scale
    m = beta1 * m + gain1 * tl.where(inside != 0, g * inverse + decay * p, g)
    corrected = m * (1 / _correction(log_beta1, step))
    p -= lr * tl.where(inside != 0, corrected, corrected * inverse + decay * p)
    return (g, p, m, p), ()


@triton.jit
def _lamb_update(x: tl.tuple, h: tl.tuple, ADVANCE: tl.constexpr, decay: tl.tensor) -> tl.tuple:
    g, p, m, v, _ = x
    scale, norm, max_norm, eps, l2, _, beta1, gain1, log_beta1, beta2, gain2, log_beta2, step = h[:13]
    if ADVANCE:
        m, v = _advanced(tl.fma(l2, p, g * (scale * _clip_factor(norm, max_norm))), m, v, beta1, gain1, beta2, gain2)
    return m, v, tl.fma(decay, p, _direction(m, v, eps, log_beta1, log_beta2, step))


@triton.jit
def _lamb_move(x: tl.tuple, h: tl.tuple, ADVANCE: tl.constexpr) -> tl.tuple:
    lr, adapt, weight_norm, update_norm = h[13:]
    m, v, update = _lamb_update(x, h, ADVANCE, h[5])
    p = tl.fma(-lr * _trust_ratio(weight_norm, update_norm, adapt), update, x[1])
    return (x[0], p, m, v, p), ()


@triton.jit
def lamb_norms(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    m, v, update = _lamb_update(x, h, True, h[5])
    return (x[0], x[1], m, v, x[4]), (x[1], update)


@triton.jit
def lamb_move(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    return _lamb_move(x, h, False)


@triton.jit
def lamb_advance_and_move(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    return _lamb_move(x, h, True)


@triton.jit
def lamb_stage1(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    m, v, update = _lamb_update(x, h, True, h[13])
    return (x[0], x[1], m, v, update), ()


@triton.jit
def lamb_stage2(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    p, update = x
    lr, adapt, weight_norm, update_norm = h
    return (p - lr * _trust_ratio(weight_norm, update_norm, adapt) * update, update), ()


@triton.jit
def convert(x: tl.tuple, h: tl.tuple) -> tl.tuple:
    from_bytes, to_bytes = h
    decoded = (x[0].to(tl.int32) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    value = tl.where(from_bytes != 0, decoded, x[0])
    sign_and_exponent = (value.to(tl.int32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)
    nudged = (value + sign_and_exponent * 0.125).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    return (x[0], tl.where(to_bytes != 0, ((nudged >> 8) & 255).to(tl.float32), value)), ()
