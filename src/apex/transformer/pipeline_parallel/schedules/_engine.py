"""Runs one rank's timetable. The three schedules differ only in the timetable, and in what they do around a step."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from apex._distributed.point_to_point import Transfer
from apex.transformer import parallel_state
from apex.transformer._checks import share_of
from apex.transformer.pipeline_parallel._neighbours import Shape, start_exchange
from apex.transformer.pipeline_parallel.schedules import _steps
from apex.transformer.pipeline_parallel.schedules._reduction import DeferredDDP
from apex.transformer.pipeline_parallel.schedules._timetable import Schedule, Step, timetable
from apex.transformer.pipeline_parallel.utils import get_kth_microbatch, get_model_type, listify_model, unwrap_model


def only_module(model: Any) -> list[nn.Module]:
    modules = listify_model(model)
    if len(modules) != 1:
        raise RuntimeError(
            f"model is a list of {len(modules)} modules, but only the interleaved schedule takes several."
        )
    return modules


@dataclass
class Pipeline:
    """Iterating gives this rank's steps, each of which must be passed to `run`, and communicates between them."""

    schedule: Schedule
    forward_step_func: _steps.ForwardStep
    batch: Any
    modules: list[nn.Module]
    dtype: torch.dtype | None
    grad_scaler: Any
    disable_autocast: bool
    tensor_shape: Shape | None = None
    sequence_parallel_enabled: bool = False
    partially_checkpointed: int | None = None
    decoder_sequence_length: int | None = None
    reports: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        for module in unwrap_model(self.modules):
            if not hasattr(module, "set_input_tensor"):
                raise AttributeError(f"{type(module).__name__} has no set_input_tensor, which every stage needs.")
        get_kth_microbatch(self.batch, self.schedule.microbatches - 1)  # raises if the batch is too short
        self.rank = parallel_state.get_pipeline_model_parallel_rank()
        self._model_type = get_model_type(self.modules[0])
        if self.schedule.ranks * self.schedule.chunks > 1:
            # Those of the last rank's output too, so that a bad length raises on every rank.
            self._input_shapes, self._output_shapes, _ = map(
                self._shapes_from, (self.rank - 1, self.rank, self.schedule.ranks - 1)
            )
        self._forwards = 0
        self._inbox: dict[Step, tuple[Transfer, list[Tensor]]] = {}
        self._outbox: dict[bool, list[Any]] = {}  # by `is_backward`
        self._alive: dict[tuple[int, int], tuple[list[Any], list[Any]]] = {}

    def __iter__(self) -> Iterator[Step]:
        transfer = None
        for tick in timetable(self.schedule, self.rank):
            yield from tick.steps
            # A transfer runs beside the next tick's steps, unless they need it.
            if transfer is not None:
                transfer.wait()
            transfer = self._communicate(tick.arrivals)
        if transfer is not None:
            transfer.wait()

    def is_last_backward(self, step: Step) -> bool:
        return step.is_backward and step.microbatch == self.schedule.microbatches - 1

    def run(self, step: Step, ddp: DeferredDDP | None = None) -> None:
        received: list[Any] = [None]
        if step in self._inbox:
            transfer, received = self._inbox.pop(step)
            transfer.wait()
        sends = self.schedule.neighbour(self.rank, step, 1) is not None
        if step.is_backward:
            inputs, outputs = self._alive.pop((step.chunk, step.microbatch))
            if ddp is not None and self.is_last_backward(step):
                ddp.reduce_in_next_backward(self.modules[step.chunk], outputs)
            results = _steps.run_backward(inputs, outputs, received, self.grad_scaler)
        else:
            results = self._forward(step, received, is_last_stage=not sends)
            if not self.schedule.forward_only:
                self._alive[step.chunk, step.microbatch] = (received, results)
        if sends:
            self._outbox[step.is_backward] = results

    def _forward(self, step: Step, inputs: list[Any], is_last_stage: bool) -> list[Any]:
        checkpoints = None
        if self.partially_checkpointed is not None:
            checkpoints = self._forwards % (self.schedule.warm_up(self.rank) + 1) >= self.partially_checkpointed
        self._forwards += 1
        output = _steps.run_forward(
            self.forward_step_func,
            get_kth_microbatch(self.batch, step.microbatch),
            self.modules[step.chunk],
            inputs,
            self.reports if is_last_stage else None,
            None if self.disable_autocast else self.dtype,
            checkpoints,
        )
        if is_last_stage:
            return [output / self.schedule.microbatches]
        outputs = _steps.with_encoder_output(_steps.as_tensors(output), inputs, self._model_type)
        shapes = [tuple(item.shape) if isinstance(item, Tensor) else type(item).__name__ for item in outputs]
        if shapes != self._output_shapes:  # the next stage would hang, or read them as another shape
            raise RuntimeError(
                f"stage {self.rank} returned {shapes}, but by tensor_shape the next one expects {self._output_shapes}."
            )
        return outputs

    def _communicate(self, arrivals: tuple[Step, ...]) -> Transfer | None:
        if not (arrivals or self._outbox):
            return None
        transfer, activations, gradients = start_exchange(
            self._outbox.pop(False, []),
            self._outbox.pop(True, []),
            self._input_shapes if any(not step.is_backward for step in arrivals) else [],
            self._output_shapes if any(step.is_backward for step in arrivals) else [],
            self.dtype or torch.float32,
        )
        for step in arrivals:
            self._inbox[step] = (transfer, gradients if step.is_backward else activations)
        return transfer

    def _shapes_from(self, rank: int) -> list[tuple[int, ...]]:
        """The shapes of what `rank` sends forward."""
        if self.tensor_shape is None:
            raise RuntimeError("tensor_shape is None. Pass the shape that travels: (sequence, micro batch, hidden).")
        length, *others = self.tensor_shape
        lengths = [length]
        if _steps.carries_encoder_output(self._model_type, rank):
            if self.schedule.is_interleaved:
                raise RuntimeError("an encoder_and_decoder model cannot be interleaved.")
            if self.decoder_sequence_length is None or not parallel_state.get_pipeline_model_parallel_split_rank():
                raise RuntimeError(
                    "an encoder_and_decoder model needs decoder_sequence_length and a split rank above 0."
                )
            lengths = [self.decoder_sequence_length, length]
        parts = parallel_state.get_tensor_model_parallel_world_size() if self.sequence_parallel_enabled else 1
        return [(share_of("the sequence length", length, parts), *others) for length in lengths]
