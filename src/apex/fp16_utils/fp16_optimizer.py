"""An optimizer wrapper with master weights and loss scaling, for a model that is already in 16 bits."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._mixed_precision import gradients, reports
from apex._mixed_precision.checkpoints import check_saved
from apex._mixed_precision.context import StepContext
from apex._mixed_precision.groups import MODEL_OF, MasteredGroups
from apex._mixed_precision.scaler import inverse_of, scaled
from apex._mixed_precision.step import guarded_step, step_with_closure
from apex._mixed_precision.wrapping import OptimizerWrapper
from apex._ops.multi_tensor import Plan, Scalar
from apex.amp.scaler import LossScaler

_LISTS = (
    "fp16_groups",
    "fp32_from_fp16_groups",
    "fp32_from_fp32_groups",
    "all_fp16_params",
    "all_fp32_from_fp16_params",
    "all_fp32_from_fp32_params",
)


class FP16_Optimizer(OptimizerWrapper):
    """Wraps any optimizer, putting a float32 master in the place of each 16-bit parameter.

    Call `optimizer.backward(loss)` instead of `loss.backward()`. With `dynamic_loss_scale`, a step whose gradients
    overflowed is skipped; `dynamic_loss_args` are keywords of `apex.amp.scaler.LossScaler`.
    """

    _scales_the_loss = True

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        arguments = (dynamic_loss_args or {}) if dynamic_loss_scale else {}
        self.loss_scaler = LossScaler("dynamic" if dynamic_loss_scale else static_loss_scale, **arguments)
        super().__init__(init_optimizer)
        self.dynamic_loss_scale, self.verbose = dynamic_loss_scale, verbose
        self.first_closure_call_this_step = True
        self._groups = MasteredGroups(init_optimizer, use_masters=True)
        self._groups.adopt()
        self._overflow: Tensor | None = None  # a CUDA graph may hold it
        self._is_overflow_known = False  # if so, the host has waited for it already, and need not hold a message back
        # The scale that the 16-bit gradients carry, with the scaler's revision then; None once they are cleared.
        self._carried: tuple[Scalar, int] | None = None
        self._is_unscaled = False  # whether the gradients of float32 parameters have been divided by it
        self._has_stepped = False
        if verbose:
            for index, group in enumerate(self.param_groups):
                shapes = [f"{MODEL_OF.get(p, p).dtype} {list(p.shape)}" for p in group["params"]]
                print(f"FP16_Optimizer, parameter group {index}:", *shapes, sep="\n  ")

    @property
    def loss_scale(self) -> float:
        """The current loss scale."""
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self.loss_scaler._loss_scale = scale

    @property
    def overflow(self) -> bool:
        """Whether the last `update_master_grads` found a gradient that is not finite."""
        reports.deliver()
        self._is_overflow_known = True
        return bool(self._overflow)

    @overflow.setter
    def overflow(self, overflow: bool) -> None:
        if self._overflow is not None:
            self._overflow.fill_(bool(overflow))
        elif overflow:
            self._overflow = torch.ones((), dtype=torch.float32, device="cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._groups, name) if name in _LISTS else super().__getattr__(name)

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Backpropagate the scaled loss, adding to earlier gradients. Only the last of several needs the update."""
        groups, scaler, plan = self._groups, self.loss_scaler, Plan()
        groups.adopt()
        groups.masters.before_backward()
        scale = scaler.current(self._device())
        scaled_loss = scaled(loss, scale)
        if self._carried is not None:
            old, revision = self._carried
            if revision != scaler._revision:
                gradients.rescale(
                    plan, groups.masters.models + ([] if self._is_unscaled else groups.plain), scale / old
                )
            if self._is_unscaled:
                gradients.rescale(plan, groups.plain, scale)
        plan.run()
        self._carried, self._is_unscaled, self._has_stepped = (scale, scaler._revision), False, False
        scaled_loss.backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Give the masters the model's gradients, unscaled; look for an overflow; and update the scale."""
        groups, scaler, plan = self._groups, self.loss_scaler, Plan()
        groups.adopt()
        if self._carried is None or self._has_stepped:  # the caller has scaled the loss itself
            self._carried = scaler.current(self._device()), scaler._revision
        inverse, flag = inverse_of(self._carried[0]), scaler._overflow_buf
        scaler.clear_overflow_state()
        gradients.unscale(plan, groups.masters.models, groups.masters.masters, (), inverse, flag)
        if self._has_stepped or not self._is_unscaled:  # within one step, a repeated call must not divide them again
            gradients.unscale(plan, groups.plain, groups.plain, (), inverse, flag)
        plan.run()
        groups.watch()
        self._is_unscaled, self._has_stepped, self._is_overflow_known = True, False, False
        self._overflow = scaler.advance(None if self._overflow is None else self._overflow.zero_())

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Any:
        """Clip the unscaled gradients and return their norm, or return -1 after an overflow."""
        if self.overflow:
            return -1
        params = [p for group in self.param_groups for p in group["params"]]
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The unscaled gradients, group by group, or None after an overflow."""
        if self.overflow:
            print("Warning: the gradients overflowed, so inspect_master_grad_data has none to show.")
            return None
        return [[None if p.grad is None else p.grad.detach() for p in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the masters and the model. A closure uses this object's `zero_grad` and `backward`."""
        inner, masters = self._inner, self._groups.masters
        self._groups.before_step()
        if closure is None:
            result = guarded_step(inner, inner.step, StepContext(None, self._overflow, masters))
            self._report_overflow("Gradient overflow.  Skipping step, reducing loss scale to {}")
        else:

            def evaluate() -> Any:
                self.overflow = False
                return closure()

            def overflowed() -> bool:
                self._groups.before_step()
                self._report_overflow("Gradient overflow in the closure.  Repeating it, reducing loss scale to {}")
                return self.overflow

            result = step_with_closure(inner, inner.step, masters, evaluate, overflowed, self._discard, may_skip=False)
        self._has_stepped = True
        return result

    def zero_grad(  # type: ignore[override]
        self, set_grads_to_None: bool = False, *, set_to_none: bool | None = None
    ) -> None:
        """Zero the gradients of the model and the masters, or drop them."""
        groups = self._groups
        groups.adopt()
        to_none = set_grads_to_None if set_to_none is None else set_to_none
        gradients.clear(groups.masters.masters + groups.plain, to_none)
        groups.forget(to_none)
        self._carried, self._is_unscaled = None, False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of the model's parameters. Those in 16 bits get masters."""
        self._groups.check_new(param_group)
        super().add_param_group(param_group)
        self._groups.adopt()

    def state_dict(self) -> dict[str, Any]:
        """All but the model. It holds the scaler as an object, which `torch.load` accepts after `import apex`."""
        self._groups.adopt()
        value_of = self._groups.masters.value_of
        return {
            "loss_scaler": copy.copy(self.loss_scaler),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": self.first_closure_call_this_step,
            "optimizer_state_dict": self._inner.state_dict(),
            "fp32_from_fp16": [list(map(value_of, group)) for group in self._groups.fp32_from_fp16_groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The model is loaded separately, before or after."""
        if missing := sorted({"loss_scaler", "optimizer_state_dict", "fp32_from_fp16"} - state_dict.keys()):
            raise KeyError(f"this is not a checkpoint of apex.fp16_utils.FP16_Optimizer: it lacks {missing}.")
        saved = [master for group in state_dict["fp32_from_fp16"] for master in group]
        groups, overflow = self._groups, bool(state_dict.get("overflow", False))
        groups.adopt()
        masters = [master for group in groups.fp32_from_fp16_groups for master in group]
        check_saved(masters, saved)
        scaler = _as_amp_scaler(state_dict["loss_scaler"])
        groups.masters.move_to_models()  # the state goes where its parameter is
        self._inner.load_state_dict(state_dict["optimizer_state_dict"])
        groups.masters.load(list(map(dict(zip(masters, saved)).get, groups.masters.masters)))
        self.loss_scaler.load(scaler)
        if self.overflow and not overflow:  # no skip would keep these gradients from the weights any more
            self._discard()
        self.dynamic_loss_scale, self.overflow = scaler.dynamic, overflow

    def _discard(self) -> None:
        self.zero_grad(set_to_none=True)

    def _master_params_to_model_params(self) -> None:
        self._groups.masters.copy_to_model()

    def _device(self) -> torch.device:
        return self._groups.device or torch.device("cpu")

    def _report_overflow(self, message: str) -> None:
        scaler = self.loss_scaler

        def report(values: list[float]) -> None:
            if values[0]:
                print(message.format(values[1]))
                scaler.warn_if_exhausted(values[1])

        if self._overflow is not None:
            scale = torch.as_tensor(scaler.current(scaler._overflow_buf.device))
            reports.report_when_known(torch.stack([self._overflow.to(scale.device), scale]), report)
            if self._is_overflow_known:
                reports.deliver()


def _as_amp_scaler(saved: Any) -> LossScaler:
    """Until early 2019, checkpoints held one of `fp16_utils`' own scalers."""
    if isinstance(saved, LossScaler):
        return saved
    if not hasattr(saved, "scale_window"):
        return LossScaler(saved.cur_scale)
    scaler = LossScaler("dynamic", saved.cur_scale, saved.scale_factor, saved.scale_window, 1.0, None)
    scaler._unskipped = (saved.cur_iter - saved.last_overflow_iter - 1) % saved.scale_window
    return scaler
