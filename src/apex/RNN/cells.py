"""The multiplicative LSTM (Krause et al., 2016, arXiv:1609.07959)."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from apex._ops.recurrent import Bias, lstm_gates, lstm_step
from apex.RNN._cell import RNNCell, State


def mLSTMCell(
    input: Tensor,
    hidden: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    w_mih: Tensor,
    w_mhh: Tensor,
    b_ih: Bias = None,
    b_hh: Bias = None,
) -> tuple[Tensor, Tensor]:
    """An LSTM step with m = (w_mih·x) ∘ (w_mhh·h) in the place of h. Returns h and c, before any projection."""
    h, c = hidden
    return lstm_step(input, (F.linear(input, w_mih) * F.linear(h, w_mhh), c), w_ih, w_hh, b_ih, b_hh)


class mLSTMRNNCell(RNNCell):
    """A layer that steps by `mLSTMCell`: an LSTM's parameters and states, and also `w_mih` and `w_mhh`."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = False, output_size: int | None = None) -> None:
        super().__init__(4, input_size, hidden_size, mLSTMCell, 2, bias, output_size)
        self.w_mih = self._drawn(self.output_size, input_size)
        self.w_mhh = self._drawn(self.output_size, self.output_size)

    def _steps(self, sequence: Tensor) -> Iterator[State]:
        """`mLSTMCell`, with both of the input's products taken for all steps at once."""
        state, w_hh, w_mhh = self._held(), self.w_hh.t(), self.w_mhh.t()
        bias = self.b_ih if self.b_hh is None else self.b_hh if self.b_ih is None else self.b_ih + self.b_hh
        for gates, factor in zip(F.linear(sequence, self.w_ih, bias).unbind(), F.linear(sequence, self.w_mih).unbind()):
            h, c = state
            yield (state := self._projected(lstm_gates(gates, (factor * (h @ w_mhh)) @ w_hh, c)))

    def _arguments(self, input_size: int) -> tuple[Any, ...]:
        return input_size, self.hidden_size, self.bias, self.output_size
