"""Which modules of a model get a `Site`, and for which kinds."""

from collections.abc import Callable, Iterable

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from apex._optimize.compiled import is_mlp
from apex._optimize.float8_rule import is_wide_linear
from apex._optimize.patterns.head import find_heads, is_stack
from apex._optimize.program import PATTERNS
from apex._optimize.site import ATTRIBUTE, Site, site_of
from apex._optimize.standin import can_be_subclassed, stand_in_for
from apex._optimize.training.precision import entrances, needs_autocast


def plan_fusing(
    model: nn.Module, skip: str | Iterable[str], casts_inputs: bool, float8: bool | None
) -> Callable[[], None]:
    """Raises now, or returns what changes the model. Earlier skips hold, but for fp8 if `float8` is given."""
    skipped_kinds, skipped = _parse(model, [skip] if isinstance(skip, str) else list(skip))
    heads, wanted = find_heads(model), frozenset(PATTERNS) - skipped_kinds
    casting, autocasts = (set(entrances(model)), needs_autocast(model)) if casts_inputs else (set(), False)
    in_heads, changes = {part for head in heads for part in head.modules()}, []
    for module in model.modules():
        if module in casting and not _can_stand_in(module):
            raise ValueError(
                f'precision="bf16" cannot cast the inputs of a {type(module).__name__}. Wrap it in a module.'
            )
        kinds = frozenset() if module in skipped else wanted - ({"head"} if module not in heads else set())
        old = site_of(module) or Site(kinds - {"fp8"}, False, False, False)
        is_narrow = "fp8" in old.kinds if float8 is None else float8 and bool(old.kinds) and module not in in_heads
        kinds &= old.kinds | {"fp8"} if is_narrow else old.kinds - {"fp8"}
        is_wanted = "head" in kinds or ("fp8" in kinds and is_wide_linear(module)) or _may_hold_patterns(module)
        is_traced = bool(kinds) and is_wanted and _can_stand_in(module)
        site = Site(kinds, is_traced, *((True, autocasts) if module in casting else (old.casts_inputs, old.autocasts)))
        has_methods = is_traced or site.casts_inputs
        is_skipped = not kinds or (module in heads and "head" not in kinds)
        if has_methods or is_skipped or site_of(module) or (float8 and module in in_heads):
            changes.append((module, site, stand_in_for(type(module)) if has_methods else type(module)))

    def apply() -> None:
        for module, site, kind in changes:
            vars(module)[ATTRIBUTE], module.__class__ = site, kind
        for module, site, _ in reversed(changes):  # only the innermost, since nested checkpoints keep nothing
            holds_one = any(getattr(site_of(part), "is_mlp", False) for part in module.modules())
            site.is_mlp = site.is_traced and not holds_one and is_mlp(module, site)

    return apply


def casts_its_inputs(model: nn.Module) -> bool:
    return any(site.casts_inputs for site in map(site_of, entrances(model)) if site)


def _parse(model: nn.Module, skip: list[str]) -> tuple[set[str], set[nn.Module]]:
    paths = dict(model.named_modules(remove_duplicate=False))
    for item in skip:
        if not isinstance(item, str) or (item not in PATTERNS and item not in paths):
            raise ValueError(
                f"skip holds {item!r}, which is neither one of the kinds {', '.join(map(repr, PATTERNS))} nor the "
                "path of a module, as `model.named_modules()` gives it."
            )
    modules = {module for item in skip if item not in PATTERNS for module in paths[item].modules()}
    return set(skip) & PATTERNS.keys(), modules


def _can_stand_in(module: nn.Module) -> bool:
    """Not so for those whose class is theirs alone, or is about to change."""
    owns_class = isinstance(module, (torch.jit.ScriptModule, fx.GraphModule, nn.modules.lazy.LazyModuleMixin))
    return not owns_class and not parametrize.is_parametrized(module) and can_be_subclassed(type(module))


def _may_hold_patterns(module: nn.Module) -> bool:
    """A trace covers at most a block. Our own layers need none, nor do PyTorch's single ones but for its norms."""
    package, is_single = type(module).forward.__module__ or "", len(list(module.children())) < 2
    if package.startswith("apex.") or (package.startswith("torch.") and is_single):
        return package.startswith("torch.") and isinstance(module, (nn.LayerNorm, nn.RMSNorm))
    return not any(map(is_stack, module.modules()))
