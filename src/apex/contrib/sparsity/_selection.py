"""Which parameters of a model are pruned, and the buffers that each of them gets."""

import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

DEFAULT_WHITELIST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_NAMES: dict[type, Iterable[str]] = {
    **dict.fromkeys(DEFAULT_WHITELIST, ("weight",)),
    nn.MultiheadAttention: ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"),
}


class UnknownLayerType(ValueError, AssertionError):
    """Also an AssertionError, like ASP's other refusals."""


class Pruned(NamedTuple):
    """A pruned parameter. Its tensors are looked up at each use, since `model.to` replaces buffers."""

    module_name: str
    module: nn.Module
    name: str

    @property
    def label(self) -> str:
        return f"{self.module_name}.{self.name}".removeprefix(".")

    @property
    def weight(self) -> Tensor:
        return self.module.get_parameter(self.name) if "." in self.name else getattr(self.module, self.name)

    @property
    def mask(self) -> Tensor:
        return getattr(self.module, self.buffer_name("mask"))

    @property
    def stored(self) -> Tensor | None:
        """The values that pruning removed, if they are kept."""
        return getattr(self.module, self.buffer_name("pruned_p"), None)

    def buffer_name(self, kind: str) -> str:
        return f"__{self.name.rpartition('.')[2]}_mma_{kind}"

    def add_buffers(self, stores_values: bool) -> None:
        """Those from before an `ASP.reset` stay as they are."""
        weight = self.weight
        if not hasattr(self.module, self.buffer_name("mask")):
            self.module.register_buffer(self.buffer_name("mask"), torch.ones_like(weight, dtype=torch.bool))
        if stores_values and self.stored is None:
            self.module.register_buffer(self.buffer_name("pruned_p"), torch.zeros_like(weight, device="cpu"))


def select(
    model: nn.Module,
    whitelist: Iterable[type],
    allowed: Iterable[str] | None,
    disallowed: Iterable[str] | None,
    custom: Mapping[type, Iterable[str]],
    verbosity: int,
) -> list[Pruned]:
    """The parameters to prune. It changes nothing, so a bad argument leaves no trace."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    if not isinstance(whitelist, Iterable):
        raise TypeError(f"whitelist is {whitelist!r}, but must be a list of module types.")
    if not isinstance(custom, Mapping):
        raise TypeError(f"custom_layer_dict is {custom!r}, but must map module types to lists of parameter names.")
    table = {**_NAMES, **{kind: _strings("each value of custom_layer_dict", names) for kind, names in custom.items()}}
    kinds = (*whitelist, *custom)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, tuple(table))):
            raise UnknownLayerType(f"no parameter names are known for {kind!r}. Give them in custom_layer_dict.")
    modules: dict[str, nn.Module] = dict(model.named_modules())
    chosen = set(modules) if allowed is None else _layer_names("allowed_layer_names", allowed, modules)
    chosen -= _layer_names("disallowed_layer_names", disallowed or (), modules)

    found: dict[tuple[str, str], Pruned] = {}
    for module_name, module in modules.items():
        if module_name not in chosen or not issubclass(type(module), kinds):
            continue
        for name in next(table[kind] for kind in type(module).__mro__ if kind in table):
            entry = Pruned(module_name, module, name)
            obstacle = _obstacle(entry)
            if obstacle is None and found.setdefault((module_name, entry.buffer_name("mask")), entry) != entry:
                raise ValueError(f"{entry.label} ends like another name of its module, so their masks would clash.")
            if verbosity >= (3 if obstacle else 2) and obstacle != _ABSENT:
                print(f"[ASP] {entry.label}: " + (f"not pruned, as {obstacle}" if obstacle else "will be pruned"))
    return list(found.values())


_ABSENT = "it is None"


def _obstacle(entry: Pruned) -> str | None:
    value: object = entry.module
    for part in entry.name.split("."):
        if value is not None and not hasattr(value, part):
            raise ValueError(f"{entry.label} is named for pruning, but does not exist.")
        value = getattr(value, part, None)
    if value is None:
        return _ABSENT
    if isinstance(value, nn.parameter.UninitializedParameter):
        raise ValueError(f"{entry.label} has no shape yet. Run the model once before pruning it.")
    if not isinstance(value, nn.Parameter):
        warnings.warn(f"{entry.label} is computed, as by weight norm, and so is not pruned.", stacklevel=4)
        return "it is not a parameter"
    if not value.requires_grad:
        return "it is frozen"
    if value.dim() < 2 or not value.numel() or value.shape[0] % 8 or value.shape[1] % 16:
        return f"its shape {tuple(value.shape)} does not begin with multiples of 8 and 16"
    return None


def _strings(argument: str, names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"{argument} must be a list of names, not the string {names!r}.")
    return list(names)


def _layer_names(argument: str, names: Iterable[str], modules: Mapping[str, nn.Module]) -> set[str]:
    given = set(_strings(argument, names))
    if missing := sorted(given - modules.keys()):
        hint = "Names are those of named_modules(); under DistributedDataParallel they begin with 'module.'."
        warnings.warn(f"{argument} has names that match no module: {missing}. {hint}", stacklevel=4)
    return given
