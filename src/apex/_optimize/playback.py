"""Runs a program that keeps getting the same shapes as one autograd node, which repeats its operators and launches.

That leaves out its checks, its views and its other nodes, which take more of the host's time than the launches do.
Both ways draw the same random numbers, and do the same arithmetic in an ordinary step, so a run can be resumed exactly.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.attention
from torch import Tensor, fx
from torch.backends import cuda
from torch.overrides import has_torch_function

from apex._optimize.patterns.graph import is_state, meta_of, shape_of
from apex._optimize.tracing.signature import mapped
from apex._runtime.gate import backend
from apex._runtime.one_node import OneNode
from apex._runtime.precision import autocast_dtype
from apex._runtime.signatures import remembered
from apex._runtime.tape import Unrepeatable
from apex._runtime.torch_private import dispatch_modes
from apex._runtime.torch_private.profiling import profiler
from apex._runtime.torch_private.shortcuts import attention_order, may_join_nodes
from apex._runtime.upload import is_capturing

Run = Callable[[Sequence[Tensor], Sequence[Tensor], Any], Any]

PLAIN_CALLS = 64  # of all the layers that share a program. Recording costs as much as ten, and a shape may not recur
MOST_BYTES = 2**27  # of weights. Their gradients all arrive at once, and a larger block keeps the device busy anyway

_flash_implementation = getattr(torch.nn.attention, "current_flash_attention_impl", lambda: None)  # since 2.10


def sum_gradients_inside(graph: fx.Graph) -> None:
    """One node adds up an argument's gradients before those from outside join them, so the program must too."""
    for sequence in graph.find_nodes(op="placeholder"):
        for argument in [user for user in sequence.users if shape_of(user) is not None]:
            users = [user for user in argument.users if user.op != "output" and "size" not in user.meta]
            uses: list[fx.Node] = []
            fx.map_arg([(user.args, user.kwargs) for user in users], uses.append)
            if uses.count(argument) > is_state(argument) and meta_of(argument).dtype.is_floating_point:
                with graph.inserting_after(argument):
                    alias = graph.call_method("view_as", (argument, argument))
                argument.replace_all_uses_with(alias, users.__contains__)


def played_back(program: Run) -> Run:
    playback_for = remembered(lambda *_: _Playback(program)).of

    def run(inputs: Sequence[Tensor], state: Sequence[Tensor], report: Any) -> Any:
        given = (*inputs, *state)
        if not (state and _is_unobserved(given) and _has_every_attention()):
            return program(inputs, state, report)
        return playback_for((_settings(), *given)).run(given, len(inputs))

    return run


def _is_unobserved(given: tuple[Tensor, ...]) -> bool:
    """Whether nothing would miss the program's own calls, nodes and saved tensors."""
    return may_join_nodes() and not (
        dispatch_modes()
        or has_torch_function(given)
        or profiler._is_profiler_enabled
        or torch.is_anomaly_enabled()
        or is_capturing(given[0].device)
    )


def _has_every_attention() -> bool:
    """Some are switched off for a second derivative, but perhaps only during forward, which that would run again."""
    fused = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.cudnn_sdp_enabled()
    return fused and cuda.math_sdp_enabled()


def _settings() -> tuple[Any, ...]:
    """What else decides which operators run."""
    attention = attention_order(), _flash_implementation(), cuda.fp16_bf16_reduction_math_sdp_allowed()
    return attention, torch.are_deterministic_algorithms_enabled(), backend()


class _Place(NamedTuple):
    index: int  # type: ignore[assignment]  # among the given tensors, or -1 for the new one


class _Playback:
    """A program, for one signature. The layers that share the program share this too."""

    def __init__(self, program: Run) -> None:
        self._program = program
        self._node: OneNode | None = None
        self._result: Any = None  # with places for its tensors
        self._calls, self._settings = 0, _settings()

    def run(self, given: tuple[Tensor, ...], inputs: int) -> Any:
        if self._calls == PLAIN_CALLS:
            with contextlib.suppress(RuntimeError):  # also from a lack of memory, or of a derivative
                self._node = self._recorded(given, inputs)
        self._calls += 1
        if self._node is None or self._node.has_run_afresh:
            return self._program(given[:inputs], given[inputs:], None)
        tensors = (*given, self._node(given))
        return mapped(lambda part: tensors[part.index] if type(part) is _Place else part, self._result)

    def _recorded(self, given: tuple[Tensor, ...], inputs: int) -> OneNode:
        if sum(weight.nbytes for weight in given[inputs:]) > MOST_BYTES:
            raise Unrepeatable("its weights are too large")
        if len({tensor.device for tensor in given}) > 1 or not (given[0].is_cuda or given[0].is_cpu):
            raise Unrepeatable("its tensors lie on several devices, or on one of another kind")
        if any(map(Tensor.is_inference, given)):
            raise Unrepeatable("its tensors have no versions")
        if autocast_dtype(given[0]) and any(t.is_leaf and t.requires_grad and t.dtype == torch.float32 for t in given):
            raise Unrepeatable("autocast shares its casts with other calls")
        node = OneNode(functools.partial(self._new_tensor, inputs), given)
        if any(tensor.requires_grad and slot not in node.kept for slot, tensor in enumerate(given[:inputs])):
            raise Unrepeatable("the node would hold an activation that the program frees")
        return node

    def _new_tensor(self, inputs: int, given: Sequence[Tensor]) -> Tensor:
        if self._node and self._node.draws and not (_has_every_attention() and _settings() == self._settings):
            raise RuntimeError(
                "the choice of attention kernel, of deterministic algorithms or of APEX_BACKEND has changed since a "
                "fused block's forward pass, and this kind of backward pass needs its dropout masks again."
            )
        places, new = {id(tensor): index for index, tensor in enumerate(given)}, {}

        def place_of(part: Any) -> Any:
            if isinstance(part, Tensor) and id(part) not in places:
                new[id(part)] = part
            return _Place(places.get(id(part), -1)) if isinstance(part, Tensor) else part

        self._result = mapped(place_of, self._program(given[:inputs], given[inputs:], None))
        if len(new) != 1:
            raise Unrepeatable("each of its results may have a backward pass of its own")
        return new.popitem()[1]
