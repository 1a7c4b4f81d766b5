"""The optimization levels, and the overrides of their properties."""

from typing import Any

import torch

from apex._mixed_precision.scaler import parse_loss_scale
from apex.amp._amp_state import maybe_print, refuse

_NAMES = ("cast_model_type", "patch_torch_functions", "keep_batchnorm_fp32", "master_weights", "loss_scale")
_LEVELS: dict[str | None, tuple[str, tuple[Any, ...]]] = {
    None: ("amp is disabled.", (None, False, None, None, 1.0)),
    "O0": ("Everything in float32.", (torch.float32, False, None, False, 1.0)),
    "O1": ("float32 weights, and a dtype chosen for each operator.", (None, True, None, None, "dynamic")),
    "O2": ("A 16-bit model with float32 master weights and batch norm.", (torch.float16, False, True, True, "dynamic")),
    "O3": ("Everything in 16 bits.", (torch.float16, False, False, False, 1.0)),
}


class Properties:
    """The settings in force, as attributes and as the dict `options`. A level of None means disabled."""

    options: dict[str, Any]

    def __init__(self, level: str | None = None) -> None:
        vars(self)["options"] = {
            "enabled": level is not None,
            "opt_level": level,
            **dict(zip(_NAMES, _LEVELS[level][1])),
        }

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["options"][name]
        except KeyError:
            raise AttributeError(f"amp has no property {name!r}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self.options[name] = value


def resolve(level: str, overrides: dict[str, Any]) -> Properties:
    """The level's properties, with every override that is not None checked and applied."""
    if not isinstance(level, str) or level not in _LEVELS:
        raise RuntimeError(f"opt_level is {level!r}, but it must be 'O0', 'O1', 'O2' or 'O3', with the letter O.")
    properties = Properties(level)
    for name, value in overrides.items():
        if value is None:
            continue
        value = _parse(name, value)
        if name == "patch_torch_functions":
            if value and level != "O1":
                refuse(f"patch_torch_functions=True is what O1 does, and cannot be combined with {level}.")
        elif level == "O1" and name != "loss_scale":
            leaves_weights_alone = name == "cast_model_type" and value in (False, torch.float32)
            if not leaves_weights_alone:
                refuse(f"{name}={value} does not apply to O1, whose weights stay float32. Leave it out, or use O2.")
        properties.options[name] = value
    return properties


def print_banner(properties: Properties) -> None:
    level = properties.opt_level
    lines = [f"Selected optimization level {level}:  {_LEVELS[level][0]}"]
    for heading, shown in (("The level's defaults:", Properties(level)), ("In force, after overrides:", properties)):
        lines += [heading, *(f"{name:22} : {value}" for name, value in shown.options.items())]
    maybe_print("\n".join(lines), rank0=True)


def check_dtype(name: str, value: Any) -> None:
    if not (isinstance(value, torch.dtype) and value.is_floating_point):
        raise TypeError(f"{name} is {value!r}, but it must be a floating-point dtype such as torch.float16.")


def _parse(name: str, value: Any) -> Any:
    if name == "loss_scale":
        return parse_loss_scale(value)
    if name == "cast_model_type":
        if value is not False:
            check_dtype(name, value)
        return value
    if value not in (True, False, "True", "False"):
        raise ValueError(f"{name} is {value!r}, but it must be True, False, 'True', 'False' or None.")
    return value in (True, "True")
