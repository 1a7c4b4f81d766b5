"""Recurrent steps, and whole stacks on PyTorch's fused operators."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._runtime.gate import PLAIN_TYPES, never_compiled
from apex._runtime.precision import autocast_dtype, autocast_off
from apex._runtime.torch_private import is_plain_eager
from apex._runtime.torch_private.operators import fused_lstm_cell

Bias = Tensor | None


def lstm_gates(from_input: Tensor, from_hidden: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The new h and c, from the two halves of the pre-activations."""
    tensors = (from_input, from_hidden, c)
    is_plain = c.is_cuda and c.numel() and is_plain_eager() and all(type(t) in PLAIN_TYPES for t in tensors)
    if is_plain and fused_lstm_cell is not None:
        return fused_lstm_cell(from_input, from_hidden, c.to(from_input.dtype))[:2]
    i, f, g, o = (from_input + from_hidden).chunk(4, 1)
    c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
    return o.sigmoid() * c.tanh(), c


def lstm_step(
    x: Tensor, state: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None
) -> tuple[Tensor, Tensor]:
    return lstm_gates(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state[1])


def gru_step(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None) -> Tensor:
    return torch.gru_cell(x, h, w_ih, w_hh, b_ih, b_hh)


def relu_step(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None) -> Tensor:
    return torch.relu(F.linear(x, w_ih, b_ih) + F.linear(h, w_hh, b_hh))


def tanh_step(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Bias = None, b_hh: Bias = None) -> Tensor:
    return torch.tanh(F.linear(x, w_ih, b_ih) + F.linear(h, w_hh, b_hh))


FUSED: dict[Any, Callable[..., tuple[Tensor, ...]]] = {
    lstm_step: torch.lstm,
    gru_step: torch.gru,
    relu_step: torch.rnn_relu,
    tanh_step: torch.rnn_tanh,
}


@never_compiled  # as nn.LSTM is not
def fused_stack(
    step: Any, x: Tensor, states: list[Tensor], weights: list[Tensor], has_bias: bool, dropout: float
) -> tuple[Tensor, ...]:
    """The output and the last states of layers of `step`. States are (layers, B, size); weights as in `nn.LSTM`."""
    if (dtype := autocast_dtype(x)) is not None and x.dtype != torch.float64:
        # Left to itself, autocast gives cuDNN float16 whatever dtype was asked for.
        with autocast_off(x):
            return fused_stack(step, x.to(dtype), _all_to(states, dtype), _all_to(weights, dtype), has_bias, dropout)
    # cuDNN has a backward only for a forward that it was told is training.
    is_training = dropout > 0 or torch.is_grad_enabled()
    options = (has_bias, states[0].shape[0], dropout, is_training, False, False)
    arguments = (x, states if step is lstm_step else states[0], weights, *options)
    if _looks_packed(weights) if x.is_cuda else states[0].shape == states[-1].shape:
        return FUSED[step](*arguments)  # there is no warning to filter
    # cuDNN packs weights at each call if need be, as it must those from weight norm or autocast.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part|LSTM with projections is not supported")
        return FUSED[step](*arguments)


def pack_for_cudnn(step: Any, weights: list[Tensor], sizes: tuple[int, int, int], layers: int, has_bias: bool) -> None:
    """Move parameters into one buffer, in cuDNN's layout. `sizes` are those of the input, the state and the output."""
    mode = {lstm_step: "LSTM", gru_step: "GRU", relu_step: "RNN_RELU", tanh_step: "RNN_TANH"}[step]
    projection = 0 if sizes[2] == sizes[1] else sizes[2]
    borrower = nn.RNNBase(mode, *sizes[:2], layers, has_bias, proj_size=projection, device="meta")
    for name, weight in zip(dict(borrower.named_parameters()), weights, strict=True):
        setattr(borrower, name, weight)
    borrower.flatten_parameters()


def _looks_packed(weights: list[Tensor]) -> bool:
    """The first begins a buffer, and the others lie inside one. A computed or copied weight has its own."""
    first, *others = weights
    return type(first) is nn.Parameter and not first.storage_offset() and all(map(Tensor.storage_offset, others))


def _all_to(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor.to(dtype) for tensor in tensors]
