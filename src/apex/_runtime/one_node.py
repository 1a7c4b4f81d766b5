"""A function of tensors as one autograd node, which repeats the steps that a `Tape` has seen it take."""

import concurrent.futures
import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._runtime.draws import drawing_from, generator_of
from apex._runtime.gate import PLAIN_TYPES
from apex._runtime.precision import autocast_dtype, autocast_off
from apex._runtime.tape import Pass, Tape, Unrepeatable, memory_of
from apex._runtime.torch_private import bare_apply, holds_its_values, is_plain_eager, materialised, versions
from apex._runtime.torch_private.shortcuts import is_graph_retained, is_last_use_of_saved, release_saved

LEAST_NODES = 2  # in Python, which it replaces. PyTorch's own nodes take less time than repeating their operators does

_FACTS = operator.attrgetter("shape", "dtype", "device")


class OneNode:
    """For tensors of one signature. Making it runs the function and its backward, and changes nothing.

    The function gives one new tensor. For a second derivative it is run again, with the same random numbers.
    """

    def __init__(self, function: Callable[[Sequence[Tensor]], Tensor], given: Sequence[Tensor]) -> None:
        self._function, self._autocast = function, autocast_dtype(given[0])
        self._generator = generator_of(given[0].device)
        copies = _aliases([tensor.detach().requires_grad_(tensor.requires_grad) for tensor in given])
        with drawing_from(self._generator, state := self._generator.get_state()):
            forward, *backwards = _passes(function, copies)
            self.draws = not self._generator.get_state().equal(state)
        if any(tensor.requires_grad and slot is None for tensor, slot in zip(given, backwards[0].results)):
            raise Unrepeatable("an argument that gets no gradient would have its hooks called")
        read = {slot for each in backwards for slot in (*each.last_uses, *each.results)}
        self.kept = [slot for slot in range(forward.end) if slot in read]
        self._forward = forward.freeing_all_but({*range(len(given)), *self.kept})
        self._retaining, self._last = (each.freeing_all_but(()) for each in backwards)
        self._layouts: list[Any] = []
        self.has_run_afresh = False  # which takes longer than the function's own nodes would have

    def __call__(self, given: Sequence[Tensor]) -> Tensor:
        return _apply(self, *given)

    def forward(self, ctx: Any, given: Sequence[Tensor]) -> Tensor:
        table, ctx.generator_state = list(given), self._generator.get_state() if self.draws else None
        (output,) = self._forward.run(table)
        ctx.save_for_backward(*(kept := [table[slot] for slot in self.kept]))
        ctx.set_materialize_grads(False)
        # Not saved, since a change to one that is not kept harms only a second derivative. Detached against cycles.
        ctx.node, ctx.given = self, [tensor if tensor.requires_grad else tensor.detach() for tensor in given]
        ctx.versions = versions(given)
        self._layouts = self._layouts or _layouts(kept)
        return output.detach()  # the caller could not change a view in place

    def backward(self, ctx: Any, grad: Tensor | None) -> Sequence[Tensor | None]:
        kept, given = ctx.saved_tensors, ctx.given.copy()
        if is_plain_eager() and not is_graph_retained():
            ctx.given.clear()
        if grad is None:
            return [None] * len(given)
        grad = materialised(grad)
        is_plain = type(grad) in PLAIN_TYPES and holds_its_values(grad) and is_plain_eager()
        if torch.is_grad_enabled() or not is_plain or _layouts(kept) != self._layouts:
            return self._backward_afresh(ctx, given, grad)
        backward, table = self._last if is_last_use_of_saved(ctx) else self._retaining, [None] * self._forward.end
        for slot, tensor in zip(self.kept, kept):
            table[slot] = tensor
        is_as_recorded = grad.is_contiguous() and not grad.data_ptr() % 16
        table.append(grad if is_as_recorded else grad.clone(memory_format=torch.contiguous_format))  # type: ignore[arg-type]
        kept = given = tensor = None  # so that each is freed after its last use
        release_saved(ctx)
        return backward.run(table)

    def _backward_afresh(self, ctx: Any, given: Sequence[Tensor], grad: Tensor) -> Sequence[Tensor | None]:
        if versions(given) != ctx.versions:
            raise RuntimeError(
                "an argument or a weight of a fused block has been modified by an inplace operation since its forward "
                "pass, and this kind of backward pass needs it. Change a copy, or skip the block in apex.optimize."
            )
        self.has_run_afresh = True
        stream = torch.cuda.current_stream(grad.device) if grad.is_cuda else None

        def run_again() -> tuple[Tensor, list[Tensor]]:
            autocast = torch.autocast(grad.device.type, self._autocast, self._autocast is not None)
            draws = drawing_from(self._generator, ctx.generator_state) if self.draws else contextlib.nullcontext()
            with torch.cuda.stream(stream), autocast, draws:
                return self._function(aliases := _aliases(given)), aliases

        # Away from the caller's vmap, which refuses random numbers, and its compiler, which draws others.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            output, aliases = thread.submit(run_again).result()
        return _gradients(output, aliases, grad, create_graph=torch.is_grad_enabled())


class Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: OneNode, *given: Tensor) -> Tensor:
        with autocast_off(given[0]):
            return node.forward(ctx, given)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        with contextlib.nullcontext() if grad is None else autocast_off(grad):
            return None, *ctx.node.backward(ctx, grad)


_apply = bare_apply(Block)


def _aliases(tensors: Sequence[Tensor]) -> list[Tensor]:
    """They have no hooks, and autocast keeps no casts of them."""
    return [tensor.view_as(tensor) for tensor in tensors]


def _passes(function: Callable[[Sequence[Tensor]], Tensor], given: list[Tensor]) -> tuple[Pass, Pass, Pass]:
    """Forward; a backward after which another may follow; and one that may overwrite what was kept."""
    tape = Tape()
    forward, (output,) = tape.record(lambda: [function(given)], given, 0)
    if not output.requires_grad or memory_of(output) in map(memory_of, given):
        raise Unrepeatable("its result has no gradient, or is a view of an argument")
    if _count_python_nodes(output) < LEAST_NODES:
        raise Unrepeatable("it would take longer than its own nodes do")
    grad = output.new_zeros(output.shape)

    def backward(retains: bool) -> Pass:
        return tape.record(lambda: _gradients(output, given, grad, retain_graph=retains), [grad], forward.end)[0]

    with torch.autograd.set_multithreading_enabled(False), autocast_off(grad):  # launches are seen on this thread alone
        return forward, backward(True), backward(False)


def _count_python_nodes(output: Tensor) -> int:
    seen: set[Any] = set()
    pending: list[Any] = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sum(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)


def _gradients(output: Tensor, tensors: Sequence[Tensor], grad: Tensor, **options: Any) -> list[Tensor | None]:
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, grad, allow_unused=True, **options))
    return [next(found) if tensor.requires_grad else None for tensor in tensors]


def _layouts(tensors: Sequence[Tensor]) -> list[Any]:
    """A hook, or an assignment to a weight's `data`, may have changed them since forward."""
    return [*map(_FACTS, tensors), *map(Tensor.stride, tensors), *[tensor.data_ptr() % 16 for tensor in tensors]]
