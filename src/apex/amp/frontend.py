"""`initialize`, and amp's own checkpoint."""

import collections
import copy
import math
from typing import Any

import torch
from torch import nn

from apex._mixed_precision import reports
from apex._mixed_precision.convert import convert_tree
from apex._mixed_precision.groups import Family
from apex._runtime.precision import HALF_DTYPES
from apex.amp import _casts
from apex.amp._amp_state import _amp_state, maybe_print, refuse
from apex.amp._data_parallel import rebuild_reducers
from apex.amp._model import Boundary, set_boundary, widen_state_dicts
from apex.amp._properties import Properties, check_dtype, print_banner, resolve
from apex.amp._stash import attach, check_attachable, innermost
from apex.amp.handle import AmpHandle, NoOpHandle, start_casts
from apex.amp.scaler import LOWEST_SCALE, LossScaler
from apex.parallel.distributed import DistributedDataParallel

__all__ = ["_amp_state", "initialize", "load_state_dict", "state_dict"]


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float | None = 16777216.0,
) -> Any:
    """Prepare models and optimizers, in place, for mixed precision. Returns them as they were given.

    `opt_level` is "O0" (float32), "O1" (float32 weights, a dtype for each operator), "O2" (a float16 model with
    float32 masters) or "O3" (float16). Each of the next five arguments overrides the level's property unless it is
    None. `num_losses` makes a loss scaler for each `loss_id`. Call it before wrapping a model for data parallelism.
    """
    given = models if optimizers is None else (models, optimizers)
    if not enabled:
        _replace_settings(Properties(), [], verbosity)
        return given
    overrides = {
        "cast_model_type": cast_model_type,
        "patch_torch_functions": patch_torch_functions,
        "keep_batchnorm_fp32": keep_batchnorm_fp32,
        "master_weights": master_weights,
        "loss_scale": loss_scale,
    }
    properties = resolve(opt_level, overrides)
    if cast_model_outputs is not None:
        check_dtype("cast_model_outputs", cast_model_outputs)
    if num_losses < 1:
        raise ValueError(f"num_losses is {num_losses}, but it must be at least 1.")
    limits: dict[str, Any] = {"min_loss_scale": min_loss_scale, "max_loss_scale": max_loss_scale}
    scalers = [LossScaler(properties.loss_scale, **limits) for _ in range(num_losses)]
    model_list, optimizer_list = _checked_models(models), _checked_optimizers(optimizers)

    _replace_settings(properties, scalers, verbosity)
    print_banner(properties)
    for model in model_list:
        _prepare_model(model, properties, cast_model_outputs)
    family = Family()
    for optimizer in optimizer_list:
        stash = attach(optimizer, bool(properties.master_weights), family)
        _cast_state_like_parameters(optimizer, stash.plain)
    device = _main_device(model_list)
    for scaler in scalers:
        scaler.move_to(device)
    if properties.patch_torch_functions:
        _amp_state.handle = AmpHandle(properties.loss_scale, verbose=verbosity == 2)
        start_casts(device.type)
    return given


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The scale and the count of clean steps of each loss scaler."""
    destination = collections.OrderedDict() if destination is None else destination
    for index, scaler in enumerate(getattr(_amp_state, "loss_scalers", ())):
        destination[f"loss_scaler{index}"] = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
    return destination


def load_state_dict(state_dict: dict[str, Any]) -> None:
    """Restore the loss scalers, in order. Before the first `initialize`, that call does it."""
    if unexpected := [key for key in state_dict if "loss_scaler" not in str(key)]:
        raise RuntimeError(f"these keys are not amp's: {unexpected}. Pass what amp.state_dict() returned.")
    properties = getattr(_amp_state, "opt_properties", None)
    if properties is not None and not properties.enabled:
        return
    values = [_scale_and_count(name, entry) for name, entry in state_dict.items()]
    if properties is None:
        _amp_state.early_checkpoint = copy.deepcopy(state_dict)
        return
    scalers = _amp_state.loss_scalers
    if len(values) != len(scalers):
        maybe_print(f"Warning: the checkpoint has {len(values)} loss scalers, but num_losses is {len(scalers)}.")
    for scaler, (scale, unskipped) in zip(scalers, values):
        scaler._loss_scale, scaler._unskipped = max(scale, LOWEST_SCALE), unskipped  # NVIDIA's can have reached 0


def _scale_and_count(name: str, entry: Any) -> tuple[float, int]:
    try:
        scale, count = float(entry["loss_scale"]), int(entry["unskipped"])
    except (KeyError, TypeError):
        scale, count = math.nan, 0
    if not 0 <= scale < math.inf:
        raise ValueError(f"{name} is {entry!r}, but it must hold a finite 'loss_scale' of 0 or more, and 'unskipped'.")
    return scale, count


def _replace_settings(properties: Properties, scalers: list[LossScaler], verbosity: int) -> None:
    reports.deliver()
    _casts.turn_off()
    _amp_state.opt_properties, _amp_state.loss_scalers, _amp_state.verbosity = properties, scalers, verbosity
    _amp_state.handle = NoOpHandle()
    if _amp_state.early_checkpoint is not None:
        early, _amp_state.early_checkpoint = _amp_state.early_checkpoint, None
        load_state_dict(early)


def _as_list(name: str, given: Any, kind: type) -> list[Any]:
    items = list(given) if isinstance(given, (list, tuple)) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} holds a {type(item).__name__}, but must be a {kind.__name__} or a list of them.")
    return items


def _checked_models(models: Any) -> list[nn.Module]:
    items = _as_list("models", models, nn.Module)
    for model in items:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel, DistributedDataParallel)):
            raise RuntimeError(f"the model is already inside {type(model).__name__}. Wrap it after amp.initialize.")
        tensors = [*model.named_parameters(), *model.named_buffers()]
        half = next((f"{name} is {t.dtype}" for name, t in tensors if t.dtype == torch.float16), None)
        if half and not _amp_state.allow_incoming_model_not_fp32:
            refuse(f"{half}, but amp.initialize takes a float32 model and casts it itself. Do not call .half().")
    return items


def _checked_optimizers(optimizers: Any) -> list[Any]:
    given = [] if optimizers is None else _as_list("optimizers", optimizers, torch.optim.Optimizer)
    items = list(map(innermost, given))
    for optimizer in items:
        check_attachable(optimizer)
        if hasattr(optimizer, "_amp_stash") or sum(other is optimizer for other in items) > 1:
            raise RuntimeError("this optimizer is already under amp. Pass each one to amp.initialize only once.")
    return items


def _prepare_model(model: nn.Module, properties: Properties, outputs: torch.dtype | None) -> None:
    dtype = properties.cast_model_type or None
    if dtype is not None:
        before = {p: p.dtype for p in model.parameters()}
        convert_tree(model, dtype, bool(properties.keep_batchnorm_fp32))
        rebuild_reducers([p for p in before if p.dtype != before[p]])
        outputs = outputs or torch.float32
    if dtype in HALF_DTYPES:
        widen_state_dicts(model)
    set_boundary(model, Boundary(dtype, outputs, bool(properties.patch_torch_functions)))


def _cast_state_like_parameters(optimizer: Any, params: list[torch.Tensor]) -> None:
    """For parameters cast without masters. PyTorch's optimizers need this; ours take state of any dtype."""
    if hasattr(optimizer, "_state_names"):
        return
    for p in params:
        state = optimizer.state.get(p, {})
        for name, value in state.items():
            if name != "step" and torch.is_tensor(value) and value.is_floating_point() and value.shape == p.shape:
                state[name] = value.to(p.dtype)


def _main_device(models: list[nn.Module]) -> torch.device:
    """The first accelerator that holds a parameter, or else the CPU. Without parameters, a GPU if there is one."""
    devices = [p.device for model in models for p in model.parameters() if not p.is_meta]
    if not devices and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
