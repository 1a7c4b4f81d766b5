"""The ready-made stacks. All five take the same arguments, and return a `stackedRNN` or a `bidirectionalRNN`."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from apex._ops.recurrent import gru_step, lstm_step, relu_step, tanh_step
from apex.RNN.cells import mLSTMRNNCell
from apex.RNN.RNNBackend import RNNCell, bidirectionalRNN, stackedRNN

Stack = stackedRNN | bidirectionalRNN


def toRNNBackend(
    inputRNN: RNNCell, num_layers: int, bidirectional: bool = False, dropout: float = 0, batch_first: bool = False
) -> Stack:
    """`num_layers` cells like `inputRNN`, as a `stackedRNN` or a `bidirectionalRNN`."""
    return (bidirectionalRNN if bidirectional else stackedRNN)(inputRNN, num_layers, dropout, batch_first)


class _Factory(Protocol):
    def __call__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        output_size: int | None = None,
    ) -> Stack: ...


def _factory(name: str, doc: str, make_cell: Callable[..., RNNCell]) -> _Factory:
    def factory(
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        output_size: int | None = None,
    ) -> Stack:
        cell = make_cell(input_size, hidden_size, bias=bias, output_size=output_size)
        return toRNNBackend(cell, num_layers, bidirectional, dropout, batch_first)

    factory.__name__, factory.__qualname__, factory.__doc__ = name, name, doc
    return factory


LSTM = _factory("LSTM", "Long short-term memory, with the states h and c.", partial(RNNCell, 4, cell=lstm_step))
GRU = _factory("GRU", "Gated recurrent units.", partial(RNNCell, 3, cell=gru_step, n_hidden_states=1))
ReLU = _factory("ReLU", "An Elman network with ReLU.", partial(RNNCell, 1, cell=relu_step, n_hidden_states=1))
Tanh = _factory("Tanh", "An Elman network with tanh.", partial(RNNCell, 1, cell=tanh_step, n_hidden_states=1))
mLSTM = _factory("mLSTM", "The multiplicative LSTM, with the states h and c.", mLSTMRNNCell)
