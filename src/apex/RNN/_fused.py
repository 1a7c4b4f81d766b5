"""Runs a whole stack of cells as one of PyTorch's fused operators."""

import torch
from torch import Tensor, nn

from apex._ops.recurrent import FUSED, fused_stack, lstm_step, pack_for_cudnn
from apex._runtime.torch_private.modules import weight_of
from apex.RNN._cell import RNNCell

Names = tuple[str, ...]


def weight_names(cells: list[RNNCell]) -> Names:
    """Of each layer's weights, in the order of `nn.LSTM`. There are none if the cells do not fit one operator."""
    first = cells[0]
    step, hidden_size, output_size = first.cell, first.hidden_size, first.output_size
    narrows = step is lstm_step and output_size < hidden_size
    if id(step) not in map(id, FUSED) or not (narrows or output_size == hidden_size) or len(set(cells)) < len(cells):
        return ()
    lacks_bias = weight_of(first, "b_ih") is None
    for cell in cells:
        if not (
            cell.cell is step
            and (cell.hidden_size, cell.output_size) == (hidden_size, output_size)
            and (cell is first or cell.input_size == output_size)
            and (weight_of(cell, "b_ih") is None) == (weight_of(cell, "b_hh") is None) == lacks_bias
            and cell._is_plain()
        ):
            return ()
    return ("w_ih", "w_hh") + ("b_ih", "b_hh") * (not lacks_bias) + ("w_ho",) * narrows


def run(cells: list[RNNCell], names: Names, x: Tensor, dropout: float) -> Tensor:
    """Goes on from the cells' states, and leaves them the new ones. Returns the top layer's output."""
    for cell in cells:
        cell._prepare(x)
    weights = [weight_of(cell, name) for cell in cells for name in names]
    states = list(map(torch.stack, zip(*[cell.hidden for cell in cells])))
    output, *last = fused_stack(cells[0].cell, x, states, weights, "b_ih" in names, dropout)
    for layer, cell in enumerate(cells):
        cell._hold([state[layer] for state in last])
    return output


def pack(cells: list[RNNCell]) -> None:
    """Lay the weights out as cuDNN wants them, if they are all parameters on a GPU."""
    first, names = cells[0], weight_names(cells)
    weights = [weight_of(cell, name) for cell in cells for name in names]
    if weights and all(type(w) is nn.Parameter and w.is_cuda for w in weights):
        sizes = (first.input_size, first.hidden_size, first.output_size)
        pack_for_cudnn(first.cell, weights, sizes, len(cells), "b_ih" in names)
