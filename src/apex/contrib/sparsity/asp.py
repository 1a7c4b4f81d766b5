"""Automatic sparsity: prunes a model's weights, and keeps them pruned while it is trained further."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from apex._runtime.torch_private.modules import hide_from_ddp
from apex.contrib.sparsity import _masking
from apex.contrib.sparsity._masked_step import MaskedStep
from apex.contrib.sparsity._optimizer_view import OptimizerView
from apex.contrib.sparsity._selection import DEFAULT_WHITELIST, Pruned, select
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.contrib.sparsity.sparse_masklib import create_mask, find_pattern


class _Registration(NamedTuple):
    model: nn.Module
    pruned: list[Pruned]
    calculator: Callable[[Tensor], Tensor]
    verbosity: int
    allow_permutation: bool


class ASP:
    """Prunes a model's weights, by default to 2 of every 4 input channels, and makes an optimizer keep them so.

    It has only class methods, on process-wide state: one model and one optimizer, until `reset`.
    """

    _registration: ClassVar[_Registration | None] = None
    _step: ClassVar[MaskedStep | None] = None

    @classmethod
    def init_model_for_pruning(
        cls,
        model: nn.Module,
        mask_calculator: str | Callable[[Tensor], Tensor] = "m4n2_1d",
        verbosity: int = 3,
        whitelist: Iterable[type] = DEFAULT_WHITELIST,
        allowed_layer_names: Iterable[str] | None = None,
        disallowed_layer_names: Iterable[str] | None = [],
        allow_recompute_mask: bool = False,
        custom_layer_dict: Mapping[type, Iterable[str]] | None = {},
        allow_permutation: bool = True,
        *,
        example_inputs: Tensor | Sequence[Any] | None = None,
    ) -> None:
        """Add a full mask, as a buffer, for each weight that can be pruned. No weight changes.

        `example_inputs` are positional arguments of the model. They are not run: their numbers of dimensions let the
        permutation follow channels through operations that count dimensions from the front.
        """
        if cls._registration is not None:
            raise AssertionError("ASP already has a model. Call ASP.reset() before giving it another.")
        calculator = _as_calculator(mask_calculator)
        examples = [example_inputs] if isinstance(example_inputs, Tensor) else example_inputs or ()
        if not isinstance(examples, (tuple, list)):
            raise TypeError(f"example_inputs is a {type(examples).__name__}, but must be a tensor or a tuple.")
        pruned = select(
            model, whitelist, allowed_layer_names, disallowed_layer_names, custom_layer_dict or {}, verbosity
        )
        if not pruned and verbosity >= 1:
            print("[ASP] warning: no weight of this model can be pruned. verbosity=3 gives the reasons.")
        for entry in pruned:
            entry.add_buffers(allow_recompute_mask)
        if allow_recompute_mask:  # these buffers are on the CPU, from where NCCL cannot broadcast
            hide_from_ddp(model, [f"{e.module_name}.{e.buffer_name('pruned_p')}".removeprefix(".") for e in pruned])
        cls._registration = _Registration(model, pruned, calculator, verbosity, allow_permutation)
        Permutation._sparse_parameters = lambda: [(*e, e.weight, e.mask, e.stored) for e in pruned]
        Permutation._verbosity = verbosity
        Permutation._input_ranks = [value.dim() if isinstance(value, Tensor) else None for value in examples]

    @classmethod
    def already_init_asp_model(cls) -> bool:
        """Whether ASP holds a model."""
        return cls._registration is not None

    @classmethod
    def init_optimizer_for_pruning(cls, optimizer: Any) -> None:
        """From now on, `optimizer.step` masks the gradients before it updates, and the weights afterwards."""
        pruned = cls._registered().pruned
        cls._check_new(optimizer)
        cls._step = MaskedStep(optimizer, pruned)
        Permutation._optimizer = cls._step.view
        if any(Permutation.get_permutation_stats()[:2]):
            _catch_up_with_permutation(cls._step.view)
        if cls._step.view.misses([entry.weight for entry in pruned]):
            warnings.warn(
                "this optimizer holds none of the pruned weights. If you copy its tensors into the model after each "
                "step, that will undo the masks: use amp or FP16_Optimizer for master weights.",
                stacklevel=2,
            )

    @classmethod
    def compute_sparse_masks(cls) -> None:
        """Permute channels if that is allowed, then prune."""
        model, pruned, calculator, verbosity, allow_permutation = cls._registered()
        _masking.check_reversible(pruned, "compute masks again")
        with Permutation._optimizer.editing() as holdings:
            if allow_permutation if Permutation._is_allowed is None else Permutation._is_allowed:
                Permutation._permute(model, holdings, Permutation._graph_file)
            _masking.prune(pruned, calculator)
            _masking.update_masters(holdings)
        for entry in pruned if verbosity >= 2 else ():
            share = 1 - int(entry.mask.count_nonzero()) / entry.mask.numel()
            print(f"[ASP] {entry.label} {tuple(entry.mask.shape)}: {share:.1%} pruned")

    @classmethod
    def restore_pruned_weights(cls) -> None:
        """Put the pruned values back and fill the masks. Channels stay in their new order."""
        pruned = cls._registered().pruned
        _masking.check_reversible(pruned, "restore weights")
        with Permutation._optimizer.editing() as holdings:
            _masking.restore(pruned)
            _masking.update_masters(holdings)

    @classmethod
    def is_sparsity_enabled(cls) -> bool:
        """True if every mask prunes something, and False if none does."""
        pruned = [] if cls._registration is None else cls._registration.pruned
        dense = [entry.label for entry in pruned if entry.mask.all()]
        if 0 < len(dense) < len(pruned):
            raise AssertionError(f"some weights are pruned, but the masks of these are full: {', '.join(dense)}.")
        return len(dense) < len(pruned)

    @classmethod
    def prune_trained_model(
        cls, model: nn.Module, optimizer: Any, *, example_inputs: Tensor | Sequence[Any] | None = None
    ) -> None:
        """Permute, prune the Linear, Conv2d and MultiheadAttention layers to 2:4, and make `optimizer` keep them so."""
        cls._check_new(optimizer)
        whitelist = [nn.Linear, nn.Conv2d, nn.MultiheadAttention]
        cls.init_model_for_pruning(model, verbosity=2, whitelist=whitelist, example_inputs=example_inputs)
        cls.init_optimizer_for_pruning(optimizer)
        cls.compute_sparse_masks()

    @classmethod
    def set_permutation_saving_params(
        cls, allow_permutation: bool = True, save_permutation_graph: bool = False, permutation_output_dir: str = "."
    ) -> None:
        """Override `allow_permutation`, and optionally have the graph and the orders written as JSON."""
        Permutation.set_permutation_saving_params(allow_permutation, save_permutation_graph, permutation_output_dir)

    @classmethod
    def reset(cls) -> None:
        """Forget the model, the optimizer and all settings. Weights and buffers stay, but steps mask them no more."""
        if cls._step is not None:
            cls._step.release()
        cls._registration = cls._step = None
        Permutation._reset()

    @classmethod
    def _registered(cls) -> _Registration:
        if cls._registration is None:
            raise AssertionError("ASP has no model yet. Call ASP.init_model_for_pruning first.")
        return cls._registration

    @classmethod
    def _check_new(cls, optimizer: Any) -> None:
        if cls._step is not None:
            raise AssertionError("ASP already has an optimizer. Call ASP.reset() to start again.")
        if not callable(getattr(optimizer, "step", None)):
            raise TypeError(f"optimizer is a {type(optimizer).__name__}, which has no step method.")


def _catch_up_with_permutation(view: OptimizerView) -> None:
    """For an optimizer that was hooked only afterwards. Its masters can follow the model, but its state cannot."""
    with view.editing() as holdings:
        if view.sharded is not None:  # other masters follow by themselves
            _masking.update_masters(holdings)
        # State that is the same everywhere, as before the first step, fits any order.
        states = [state for own in holdings.state.values() for state in own if state.numel()]
        is_stale = any((state != state.flatten()[0]).any() for state in states)
    if is_stale:
        warnings.warn(
            "channels were permuted before ASP had this optimizer, so any state from earlier steps, such as momentum, "
            "now belongs to other channels. Call init_optimizer_for_pruning before compute_sparse_masks.",
            stacklevel=3,
        )


def _as_calculator(pattern: str | Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    if isinstance(pattern, str):
        find_pattern(pattern)
        return lambda weight: create_mask(weight, pattern)
    if not callable(pattern):
        raise TypeError(f"mask_calculator is {pattern!r}, but must be a pattern's name or a function.")
    return pattern
