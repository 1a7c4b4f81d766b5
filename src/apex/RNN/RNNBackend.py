"""Stacks of cells, in one direction or two."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex.RNN import _fused
from apex.RNN._cell import RNNCell, State, check_positive

__all__ = ["RNNCell", "bidirectionalRNN", "stackedRNN"]


class _Container(nn.Module):
    """Passes the methods that manage parameters and state on to each of `rnns`."""

    rnns: Any

    def reset_parameters(self) -> None:
        """Draw the parameters of every layer again."""
        for rnn in self.rnns:
            rnn.reset_parameters()

    def init_hidden(self, bsz: int) -> None:
        """Start from zeros, for the states that are None or have another batch size."""
        for rnn in self.rnns:
            rnn.init_hidden(bsz)

    def reset_hidden(self, bsz: int) -> None:
        """Start from zeros."""
        for rnn in self.rnns:
            rnn.reset_hidden(bsz)

    def detach_hidden(self) -> None:
        """Keep the state's values, and cut it from the autograd graph."""
        for rnn in self.rnns:
            rnn.detach_hidden()

    def init_inference(self, bsz: int) -> None:
        """Another name for `reset_hidden`."""
        self.reset_hidden(bsz)


class stackedRNN(_Container):
    """Layers of cells, each fed the first state of the one below, with dropout between them in training.

    `inputRNN` is a list of `num_layers` cells, or one cell, which becomes layer 0 and the model for the rest.
    """

    def __init__(
        self, inputRNN: RNNCell | Sequence[RNNCell], num_layers: int = 1, dropout: float = 0, batch_first: bool = False
    ) -> None:
        super().__init__()
        check_positive(num_layers=num_layers)
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout is {dropout}, but must be between 0 and 1.")
        if isinstance(inputRNN, RNNCell):
            cells = [inputRNN, *(inputRNN.new_like(inputRNN.output_size) for _ in range(num_layers - 1))]
        elif isinstance(inputRNN, (list, tuple)) and all(isinstance(cell, RNNCell) for cell in inputRNN):
            cells = list(inputRNN)
        else:
            raise RuntimeError(f"inputRNN is a {type(inputRNN).__name__}, but must be an RNNCell or a list of them.")
        if len(cells) != num_layers:
            raise AssertionError(f"inputRNN has {len(cells)} cells, but num_layers is {num_layers}.")
        self.rnns, self.nLayers, self.dropout, self.batch_first = nn.ModuleList(cells), num_layers, dropout, batch_first
        self.flatten_parameters()

    def flatten_parameters(self) -> None:
        """As in `nn.LSTM`: lay the weights out so that cuDNN need not copy them at each call. `.to()` does this."""
        _fused.pack(list(self.rnns))

    _after_amp_cast = flatten_parameters  # amp casts one module at a time, without `_apply`

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        before = [(p.device, p.dtype) for p in self.parameters()]
        super()._apply(fn, *args, **kwargs)
        if before != [(p.device, p.dtype) for p in self.parameters()]:  # or someone may count on their addresses
            self.flatten_parameters()
        return self

    def forward(self, input: Tensor, collect_hidden: bool = False, reverse: bool = False) -> tuple[Tensor, list[Any]]:
        """Goes on from the state that the cells hold. `input` is (T, B, input_size), or with `batch_first` (B, T, …).

        Returns the top layer's output at each step, and `hidden[state][layer]` after the last step processed. With
        `collect_hidden` the latter is `hidden[state][t][layer]`. `reverse` processes the steps from last to first.
        """
        cells = list(self.rnns)
        if not isinstance(input, Tensor) or input.dim() != 3 or input.shape[2] != cells[0].input_size:
            found = f"has shape {tuple(input.shape)}" if isinstance(input, Tensor) else f"is a {type(input).__name__}"
            layout = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(f"input {found}, but must be a tensor of ({layout}, {cells[0].input_size}).")
        if type(collect_hidden) is not bool and _is_state(collect_hidden):
            raise TypeError("collect_hidden was given a state, but each cell keeps its own, in `rnns[layer].hidden`.")
        x = input.transpose(0, 1) if self.batch_first else input
        x = x.flip(0) if reverse else x
        steps, batch, _ = x.shape
        dropout = float(self.dropout) if self.training else 0.0
        history: list[list[State]] = []  # [t][layer]
        if steps == 0:
            self.init_hidden(batch)
            output = x.new_zeros(0, batch, cells[-1].output_size)
        elif not collect_hidden and batch and (names := _fused.weight_names(cells)):
            output = _fused.run(cells, names, x, dropout)
        else:
            # A cell that serves as several layers has one state, so all layers must finish a step before the next.
            pieces = [x] if len(set(cells)) == len(cells) else x.split(1)
            history = [step for piece in pieces for step in _run_layer_by_layer(cells, piece, dropout)]
            output = torch.stack([step[-1][0] for step in history])

        states = range(min([cell.n_hidden_states for cell in cells]))
        hidden: list[Any]
        if collect_hidden:
            hidden = [[[layer[s] for layer in step] for step in history[:: -1 if reverse else 1]] for s in states]
        else:
            hidden = [[cell.hidden[s] for cell in cells] for s in states]
        output = output.flip(0) if reverse else output
        return output.transpose(0, 1) if self.batch_first else output, hidden


class bidirectionalRNN(_Container):
    """Two independent stacks, `fwd` and `bckwrd`, whose results are joined only at the top."""

    def __init__(
        self, inputRNN: RNNCell | Sequence[RNNCell], num_layers: int = 1, dropout: float = 0, batch_first: bool = False
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.fwd = stackedRNN(inputRNN, num_layers, dropout, batch_first)
        self.bckwrd = stackedRNN([cell.new_like() for cell in self.fwd.rnns], num_layers, dropout, batch_first)
        self.rnns = nn.ModuleList([self.fwd, self.bckwrd])  # checkpoints hold each tensor under both names

    def forward(self, input: Tensor, collect_hidden: bool = False) -> tuple[Tensor, list[Any]]:
        """As `stackedRNN`, with the two directions of every tensor side by side in its last dimension."""
        forward, backward = self.fwd(input, collect_hidden), self.bckwrd(input, collect_hidden, reverse=True)
        output, hidden = _side_by_side(forward, backward)
        return output, hidden


def _is_state(value: Any) -> bool:
    """What `nn.LSTM` and its siblings take as their second argument."""
    return isinstance(value, (tuple, list)) or (isinstance(value, Tensor) and value.dim() > 1)


def _side_by_side(forward: Any, backward: Any) -> Any:
    if isinstance(forward, Tensor):
        return torch.cat([forward, backward], -1)
    return [_side_by_side(*pair) for pair in zip(forward, backward)]


def _run_layer_by_layer(cells: list[RNNCell], x: Tensor, dropout: float) -> list[list[State]]:
    layers = [cells[0]._run(x)]
    for cell in cells[1:]:
        layers.append(cell._run(F.dropout(torch.stack([state[0] for state in layers[-1]]), dropout)))
    return [list(step) for step in zip(*layers)]
