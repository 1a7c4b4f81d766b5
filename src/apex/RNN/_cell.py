"""One recurrent layer: its parameters, its state and its step."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._ops.recurrent import gru_step
from apex._runtime.torch_private.modules import backward_hooks, forward_hooks, forward_pre_hooks, weight_of
from apex.reparameterization import Reparameterization

State = tuple[Tensor, ...]


class RNNCell(nn.Module):
    """Each step is `cell(x, state, w_ih, w_hh, b_ih=, b_hh=)`, with a state that is a tensor if there is only one.

    If `output_size` differs from `hidden_size`, the first state is then projected to it. The state is kept in `hidden`.
    """

    w_ho: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None

    def __init__(
        self,
        gate_multiplier: int,
        input_size: int,
        hidden_size: int,
        cell: Callable[..., Any],
        n_hidden_states: int = 2,
        bias: bool = False,
        output_size: int | None = None,
    ) -> None:
        super().__init__()
        output_size = hidden_size if output_size is None else output_size
        check_positive(gate_multiplier=gate_multiplier, input_size=input_size, hidden_size=hidden_size)
        check_positive(n_hidden_states=n_hidden_states, output_size=output_size)
        if cell is gru_step and output_size != hidden_size:
            raise ValueError(
                f"output_size is {output_size} and hidden_size {hidden_size}, but a GRU mixes its last output into its "
                "state, so they must be equal."
            )
        self.gate_multiplier, self.input_size, self.hidden_size = gate_multiplier, input_size, hidden_size
        self.cell, self.n_hidden_states, self.bias, self.output_size = cell, n_hidden_states, bias, output_size
        self.gate_size = gate_multiplier * hidden_size
        self.w_ih = self._drawn(self.gate_size, input_size)
        self.w_hh = self._drawn(self.gate_size, output_size)
        if output_size != hidden_size:
            self.w_ho = self._drawn(output_size, hidden_size)
        self.b_ih, self.b_hh = (self._drawn(self.gate_size) if bias else None for _ in range(2))
        self.hidden: list[Any] = [None] * n_hidden_states

    def new_like(self, new_input_size: int | None = None) -> "RNNCell":
        """A freshly initialised cell of the same configuration, dtype and device."""
        size = self.input_size if new_input_size is None else new_input_size
        return type(self)(*self._arguments(size)).to(self._any_parameter())

    def reset_parameters(self, gain: float = 1) -> None:
        """Draw every parameter uniformly from ±1/sqrt(hidden_size). `gain` has no effect."""
        for parameter in self.parameters():
            self._draw(parameter)

    def init_hidden(self, bsz: int) -> None:
        """Start from zeros, for the states that are None or have another batch size."""
        if len(self.hidden) != self.n_hidden_states:
            raise ValueError(f"hidden has {len(self.hidden)} entries, but this cell has {self.n_hidden_states} states.")
        like, states = self._any_parameter(), []
        for index, state in enumerate(self.hidden):
            shape = (bsz, self.hidden_size if index else self.output_size)
            if state is None or (found := state.shape)[0] != bsz:
                state = like.new_zeros(shape)
            elif found != shape:
                raise ValueError(f"hidden[{index}] has shape {tuple(found)}, but must have {shape}.")
            states.append(state if state.dtype is like.dtype and state.device == like.device else state.to(like))
        self._hold(states)

    def reset_hidden(self, bsz: int) -> None:
        """Start from zeros."""
        self.hidden = [None] * self.n_hidden_states
        self.init_hidden(bsz)

    def detach_hidden(self) -> None:
        """Keep the state's values, and cut it from the autograd graph."""
        detached = [state.detach() for state in self.hidden if state is not None]
        if len(detached) < len(self.hidden):
            raise RuntimeError("there is no hidden state to detach yet. Call the module or init_hidden first.")
        self._hold(detached)

    def forward(self, input: Tensor) -> State:
        """One step on (B, input_size). Returns the new states."""
        if input.dim() != 2 or input.shape[1] != self.input_size:
            raise ValueError(f"input has shape {tuple(input.shape)}, but must be (batch, {self.input_size}).")
        self.init_hidden(input.shape[0])
        (state,) = self._steps(input.unsqueeze(0))
        self._hold(list(state))
        return state

    def _run(self, sequence: Tensor) -> list[State]:
        """The states after each step."""
        if not self._is_plain():
            return [tuple(self(x)) for x in sequence.unbind()]
        self._prepare(sequence)
        states = list(self._steps(sequence))
        self._hold(list(states[-1]))
        return states

    def _is_plain(self) -> bool:
        """Whether nobody waits for a call at each step. Reparameterizations need only one for each sequence."""
        if type(self).forward is not RNNCell.forward or "forward" in vars(self):
            return False
        for hook in forward_pre_hooks(self):
            if not isinstance(hook, Reparameterization):
                return False
        return not (forward_hooks(self) or backward_hooks(self))

    def _prepare(self, sequence: Tensor) -> None:
        for hook in forward_pre_hooks(self):
            hook(self, (sequence,))
        self.init_hidden(sequence.shape[1])

    def _steps(self, sequence: Tensor) -> Iterator[State]:
        state, is_single = self._held(), self.n_hidden_states == 1
        for x in sequence.unbind():
            new = self.cell(x, state[0] if is_single else state, self.w_ih, self.w_hh, b_ih=self.b_ih, b_hh=self.b_hh)
            yield (state := self._projected((new,) if isinstance(new, Tensor) else tuple(new)))

    def _hold(self, states: list[Tensor]) -> None:
        self.__dict__["hidden"] = states  # nn.Module's `__setattr__` takes as long as a small operator

    def _held(self) -> State:
        """Autograd refuses tensors that were made in inference mode, so those are copied."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return tuple(self.hidden)
        return tuple(state.clone() if state.is_inference() else state for state in self.hidden)

    def _projected(self, state: State) -> State:
        return state if self.output_size == self.hidden_size else (F.linear(state[0], self.w_ho), *state[1:])

    def _arguments(self, input_size: int) -> tuple[Any, ...]:
        sizes = (self.gate_multiplier, input_size, self.hidden_size)
        return (*sizes, self.cell, self.n_hidden_states, self.bias, self.output_size)

    def _any_parameter(self) -> Tensor:
        """A computed weight may date from before a `.to()`, and DataParallel's replicas have no parameters."""
        weight = weight_of(self, "w_ih")
        return weight if isinstance(weight, nn.Parameter) else next(self.parameters(), weight)

    def _drawn(self, *shape: int) -> Tensor:
        return self._draw(nn.Parameter(torch.empty(shape)))

    def _draw(self, parameter: Tensor) -> Tensor:
        bound = 1 / math.sqrt(self.hidden_size)
        return nn.init.uniform_(parameter, -bound, bound)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """The state follows `.to()`."""
        self.hidden = [None if state is None else fn(state) for state in self.hidden]
        return super()._apply(fn, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets the state's values without their graph, which cannot be copied."""
        return {**super().__getstate__(), "hidden": [None if s is None else s.detach() for s in self.hidden]}

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, bias={self.bias}, output_size={self.output_size}"


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or operator.index(size) < 1:
            raise ValueError(f"{name} is {size!r}, but must be a positive integer.")
