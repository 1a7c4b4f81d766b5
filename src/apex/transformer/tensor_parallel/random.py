"""Named streams of random numbers, and checkpointing that replays them. Without a GPU, "cuda" means the CPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from apex._runtime.gate import never_compiled
from apex.transformer import parallel_state
from apex.transformer._device import current_device

_MODEL_PARALLEL_RNG_TRACKER_NAME = "model-parallel-rng"
_SEED_OFFSET = 2718  # NVIDIA Apex's, so that a seed gives the same weights and dropout


def _generator(device: torch.device | str | int = -1) -> torch.Generator:
    if not torch.cuda.is_available():
        return torch.default_generator
    torch.cuda.init()
    index = None if device == -1 else torch.device(device).index
    return torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]


def _set_cuda_rng_state(new_state: Tensor, device: torch.device | str | int = -1) -> None:
    _generator(device).set_state(new_state.cpu())  # a checkpoint's `map_location` may have moved it


class CudaRNGStatesTracker:
    """Named states of the device's generator."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all streams and their seeds."""
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        """The generator state of each stream, by name."""
        return dict(self.states_)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        """Restore what `get_states` returned."""
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Keep the state that `seed` gives under `name`."""
        if name in self.states_:
            raise ValueError(f"there is a random state named {name!r} already.")
        if seed in self.seeds_:
            raise ValueError(f"seed {seed} is in use already, so two states would give the same numbers.")
        self.states_[name] = torch.Generator(current_device()).manual_seed(seed).get_state()
        self.seeds_.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = _MODEL_PARALLEL_RNG_TRACKER_NAME) -> Iterator[None]:
        """Inside, the device draws from the state `name`. The state outside does not advance."""
        if name not in self.states_:
            raise RuntimeError(
                f"there is no random state named {name!r}. Call model_parallel_cuda_manual_seed, or add it, first."
            )
        generator = _generator()
        outer = generator.get_state()
        _set_cuda_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outer)


_tracker = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    """The process's one tracker."""
    return _tracker


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the device alike on all ranks of the tensor group, and the tracker's default state differently on each."""
    own_seed = seed + _SEED_OFFSET + parallel_state.get_tensor_model_parallel_rank()
    _generator().manual_seed(seed)
    _tracker.reset()
    _tracker.add(_MODEL_PARALLEL_RNG_TRACKER_NAME, own_seed)


class _Replay:
    """A context, usable many times, in which every random state is as it was when this was made."""

    def __init__(self) -> None:
        self._generators = [torch.default_generator, _generator()]
        self._then = self._read()

    def __enter__(self) -> None:
        self._now = self._read()
        self._write(*self._then)

    def __exit__(self, *exception: object) -> None:
        self._write(*self._now)

    def _read(self) -> tuple[list[Tensor], dict[str, Tensor]]:
        return [generator.get_state() for generator in self._generators], _tracker.get_states()

    def _write(self, states: list[Tensor], named_states: dict[str, Tensor]) -> None:
        for generator, state in zip(self._generators, states):
            generator.set_state(state)
        _tracker.set_states(named_states)


@never_compiled
def checkpoint(function: Callable[..., Any], distribute_saved_activations: Any = False, *args: Any) -> Any:
    """`function(*args)`, computed again in backward with the same random numbers and autocast instead of being kept.

    A second argument that is not a bool is the first of `args`. The bool itself has no effect.
    """
    if not isinstance(distribute_saved_activations, bool):
        args = (distribute_saved_activations, *args)
    # Ranks could stop early at different places, and one would then wait in a collective that another has left out.
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        return torch.utils.checkpoint.checkpoint(
            function,
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (contextlib.nullcontext(), _Replay()),
        )


class CheckpointFunction:
    """`apply` is `checkpoint`."""

    apply = staticmethod(checkpoint)


def init_checkpointed_activations_memory_buffer(
    micro_batch_size: int,
    max_position_embeddings: int,
    hidden_size: int,
    num_layers: int,
    tensor_model_parallel_size: int,
    checkpoint_num_layers: int,
    fp16: bool,
) -> None:
    """Has no effect: `checkpoint` keeps its inputs where they are, and needs no buffer."""


def reset_checkpointed_activations_memory_buffer() -> None:
    """Has no effect, like `init_checkpointed_activations_memory_buffer`."""
