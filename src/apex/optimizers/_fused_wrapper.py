"""What the two FP16_Optimizers of 2019 share. They differ only in whether a group's masters are one tensor."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import gradients, reports
from apex._mixed_precision.checkpoints import without
from apex._mixed_precision.context import StepContext
from apex._mixed_precision.masters import Masters
from apex._mixed_precision.scaler import Scaler, inverse_of, scaled
from apex._mixed_precision.step import evaluated, guarded_step, takes_context
from apex._mixed_precision.wrapping import OptimizerWrapper
from apex._ops import scaling
from apex._ops.clipping import clipped_factor
from apex._ops.multi_tensor import Scalar, TensorLists
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._wrapper_checkpoint import MASTER_KEYS, read_checkpoint, scaler_keys

_KEYWORDS = {"grads", "output_params", "scale", "grad_norms"}


class FusedWrapper(OptimizerWrapper):
    _scales_the_loss = _unscales_in_step = True
    _is_flat: bool

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        arguments = {"scale_window": 1000, "min_loss_scale": 1.0, "max_loss_scale": None, **(dynamic_loss_args or {})}
        self._scaler = Scaler("dynamic" if dynamic_loss_scale else static_loss_scale, **arguments)
        self._scaler._restarts_count = False  # so that the count tells when the last overflow was
        super().__init__(init_optimizer)
        self.verbose, self.cur_iter = verbose, 0
        self._takes_keywords = inspect.signature(type(init_optimizer).step).parameters.keys() >= _KEYWORDS
        self._groups = self._make_groups([], Masters())
        self._groups.adopt()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of format 1 hold the groups and the masters themselves."""
        super().__setstate__(without(state, "fp16_groups", "_masters"))
        if "_masters" in state:
            self._groups = self._make_groups(state["fp16_groups"], state["_masters"])

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        """The model's parameters, group by group."""
        return self._groups.fp16_groups

    # What the two layouts do differently.

    def _make_groups(self, fp16_groups: list[list[Tensor]], masters: Masters) -> Any:
        """What puts masters into the inner groups. The arguments are those that it has already."""
        raise NotImplementedError

    def _gradients_of(self, params: list[Tensor]) -> list[Any]:
        """The scaled gradients, aligned with the inner group."""
        raise NotImplementedError

    def _step_inner(self, grads: list[list[Any]], overflow: Tensor, scale: Scalar, norms: list[Tensor]) -> None:
        raise NotImplementedError

    # The scaler's state, under the names that callers read and assign.

    @property
    def dynamic_loss_scale(self) -> bool:
        """Whether the loss scale adapts to overflows."""
        return self._scaler.dynamic

    @dynamic_loss_scale.setter
    def dynamic_loss_scale(self, is_dynamic: bool) -> None:
        self._scaler.dynamic = is_dynamic

    @property
    def cur_scale(self) -> float:
        """The current loss scale."""
        return self._scaler.loss_scale()

    @cur_scale.setter
    def cur_scale(self, scale: float) -> None:
        self._scaler._loss_scale = scale

    @property
    def last_overflow_iter(self) -> int:
        """The iteration from which the current run of clean steps is counted."""
        return self.cur_iter - 1 - self._scaler._unskipped

    @last_overflow_iter.setter
    def last_overflow_iter(self, iteration: int) -> None:
        self._scaler._unskipped = self.cur_iter - 1 - iteration

    @property
    def scale_factor(self) -> float:
        """The factor by which a dynamic scale grows and shrinks."""
        return self._scaler._scale_factor

    @scale_factor.setter
    def scale_factor(self, factor: float) -> None:
        self._scaler._scale_factor = factor

    @property
    def scale_window(self) -> int:
        """The number of clean steps after which a dynamic scale grows."""
        return self._scaler._scale_seq_len

    @scale_window.setter
    def scale_window(self, window: int) -> None:
        self._scaler._scale_seq_len = window

    def backward(self, loss: Tensor) -> None:
        """Backpropagate the scaled loss. Gradients add up in the model, and stay scaled."""
        self._groups.adopt()
        scaled(loss, self._scaler.current(self._device())).backward()

    def zero_grad(  # type: ignore[override]
        self, set_grads_to_None: bool = True, *, set_to_none: bool | None = None
    ) -> None:
        """Clear the model's gradients. `set_to_none` is PyTorch's name for the same option, and wins."""
        self._groups.adopt()
        gradients.clear(self._groups.masters.models, set_grads_to_None if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Unscale, clip each group and update, unless a gradient is not finite. Returns what `closure` returns."""
        loss = evaluated(closure)
        self._groups.adopt()
        scaler, device = self._scaler, self._device()
        scale = scaler.current(device)
        scaler.clear_overflow_state()
        grads = [self._gradients_of(params) for params in self.fp16_groups]
        present = [TensorLists([[grad for grad in group if grad is not None]]) for group in grads]
        norms = [scaling.total_norm([lists], flag=scaler._overflow_buf) for lists in present]
        overflow = scaler._overflow_buf[0].float()
        figures = torch.stack([overflow, scale]) if isinstance(scale, Tensor) else overflow[None]
        self._groups.masters.settle()
        self._step_inner(grads, overflow, scale, norms)
        self._report(figures, scale)
        scaler.advance(overflow)
        self.cur_iter += 1
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of the model's parameters, which get masters."""
        self._groups.adopt()
        super().add_param_group(param_group)
        if not set(self._groups.masters.models).isdisjoint(self.param_groups[-1]["params"]):
            self.param_groups.pop()
            raise ValueError("some parameters appear in more than one parameter group.")
        self._groups.adopt()

    def state_dict(self) -> dict[str, Any]:
        """Everything but the model."""
        self._groups.adopt()
        saved = {name: getattr(self, name) for name in scaler_keys(self.dynamic_loss_scale)}
        key = MASTER_KEYS[self._is_flat]
        return {**saved, "optimizer_state_dict": self._inner.state_dict(), key: getattr(self, key)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes either wrapper's layout. The model is loaded separately, before or after."""
        names = scaler_keys(state_dict.get("dynamic_loss_scale", False))
        if missing := [name for name in (*names, "optimizer_state_dict") if name not in state_dict]:
            raise KeyError(f"the checkpoint has no {missing[0]!r}. Pass what an FP16_Optimizer's state_dict() gave.")
        values = {name: state_dict[name] for name in names}
        self._groups.adopt()
        masters, inner = read_checkpoint(state_dict, self.fp16_groups, self._is_flat)
        self._groups.masters.move_to_models()  # the state goes where its parameter is
        self._inner.load_state_dict(inner)
        for name, value in values.items():
            setattr(self, name, value)
        value_of = dict(zip(itertools.chain.from_iterable(self.fp16_groups), masters))
        self._groups.masters.load([value_of[p] for p in self._groups.masters.models])

    def _device(self) -> torch.device:
        return next((p.device for p in self._groups.masters.models), torch.device("cpu"))

    def _update_masters(
        self,
        grads: list[list[Any]],
        outputs: Callable[[], Any],
        overflow: Tensor,
        scale: Any,
        norms: list[Any],
        masters: Masters | None,
    ) -> None:
        """The inner step. `outputs` gives the `output_params` for an optimizer of others, which may insist on some."""
        inner, context = self._inner, StepContext(None, overflow, masters)
        if self._takes_keywords:
            if takes_context(inner, inner.step):
                guarded_step(inner, inner.step, context.scaled(inverse_of(scale)), grads=grads, grad_norms=norms)
                return
            if not isinstance(inner, FusedOptimizer):  # it expects numbers
                scale, norms = float(scale), [float(norm) for norm in norms]
            guarded_step(
                inner, inner.step, context, grads=grads, output_params=outputs(), scale=scale, grad_norms=norms
            )
            return
        try:
            for group, sources, norm in zip(self.param_groups, grads, norms):
                limit, inverse = group.get("max_grad_norm") or 0, inverse_of(scale)
                pairs = [(master, grad) for master, grad in zip(group["params"], sources) if grad is not None]
                for master, _ in pairs:
                    master.grad = torch.empty_like(master)
                factor = clipped_factor(inverse, norm, limit) if limit > 0 else inverse
                scaling.scale([grad for _, grad in pairs], [master.grad for master, _ in pairs], factor)
            guarded_step(inner, inner.step, context)
        finally:
            gradients.clear([master for group in self.param_groups for master in group["params"]])

    def _report(self, figures: Tensor, scale: Scalar) -> None:
        iteration, kind = self.cur_iter, "dynamic" if self.dynamic_loss_scale else "static"

        def report(values: list[float]) -> None:
            if values[0]:
                used = values[1] if kind == "dynamic" else scale
                print(f"Grad overflow on iteration {iteration}\nUsing {kind} loss scale of {used}")

        if self.verbose or kind == "static":
            reports.report_when_known(figures, report)
