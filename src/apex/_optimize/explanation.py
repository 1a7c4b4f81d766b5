"""What `apex.explain` returns."""

import dataclasses
import re
from collections.abc import Iterator

from torch import nn

from apex import nn as fused
from apex import normalization
from apex._optimize.float8_rule import USUAL_TOKENS, why_not
from apex._optimize.layers import shape_of_linear
from apex._optimize.patterns.graph import Finding
from apex._optimize.patterns.head import find_heads
from apex._optimize.program import PATTERNS, SMALL
from apex._optimize.site import Site, site_of

_OURS = {
    "norm": (normalization.FusedLayerNorm, normalization.FusedRMSNorm, fused.LayerNorm, fused.RMSNorm),
    "add_norm": (fused.AddLayerNorm, fused.AddRMSNorm),
    "mlp": (fused.MLP, fused.GatedMLP),
    "rope": (fused.RotaryEmbedding,),
    "fp8": (fused.Float8Linear,),
}
_NOTES = "_apex_training"  # the model's attribute with the lines about precision and the optimizer


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What each module did at its latest call. Printing it gives a summary."""

    fused: dict[str, list[str]]  # for each kind, the paths of the modules
    left_alone: dict[str, str]  # for each path, why
    notes: list[str]

    def __repr__(self) -> str:
        reasons: dict[str, list[str]] = {}
        for path, why in self.left_alone.items():
            reasons.setdefault(why, []).append(path)
        sections = {
            "Fused": [f"{kind}: {_listed(paths)}" for kind, paths in self.fused.items() if paths] or ["nothing"],
            "Left alone": [f"{_listed(paths)}: {why}" for why, paths in reasons.items()],
            "Notes": self.notes,
        }
        return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def keep_notes(model: nn.Module, **topics: list[str]) -> None:
    """A topic with no lines stays as it was."""
    vars(model)[_NOTES] = vars(model).get(_NOTES, {}) | {topic: lines for topic, lines in topics.items() if lines}


def explanation_of(model: nn.Module) -> Explanation:
    found: dict[str, dict[str, None]] = {kind: {} for kind in PATTERNS}
    left: dict[str, str] = {}
    whole: set[nn.Module] = set()
    sites, has_run = [], False
    for path, module in model.named_modules():
        for kind in (kind for kind, classes in _OURS.items() if isinstance(module, classes)):
            found[kind][path] = None
        if site := site_of(module):
            sites.append(site)
            has_run |= bool(site.methods)
            # What a module did before it became part of its parent's program is out of date.
            if module in whole:
                continue
            for finding in _findings(site):
                inner = ".".join(filter(None, (path, finding.path)))
                if finding.left_because:
                    left.setdefault(inner, finding.left_because)
                else:
                    found[finding.kind][inner] = None
            if (route := site.methods.get("forward")) and any(not f.left_because for f in route.latest.findings):
                whole.update(inner for inner in module.modules() if "head" not in getattr(site_of(inner), "kinds", ()))
    notes = [line for module in model.modules() for lines in vars(module).get(_NOTES, {}).values() for line in lines]
    heads = find_heads(model) if sites else set()
    for path, module in model.named_modules():
        if module in heads and site_of(module) is None:
            left[path] = (
                "it is a head that apex.optimize has not seen, or cannot look into. If it is new, call that again"
            )
    if any("fp8" in site.kinds for site in sites):
        for path, module in model.named_modules():
            if (shape := shape_of_linear(module)) and path not in found["fp8"]:
                why = "a head stays in 16 bits" if module in heads else why_not([shape])
                left.setdefault(path, why or "it has not run outside torch.compile, where only an nn.Linear takes fp8")
        notes.append(f"A layer takes fp8 in calls with enough tokens to gain. {USUAL_TOKENS} are enough for any.")
    for limit in (SMALL[kind] for kind in {p.device.type for p in model.parameters()} if kind in SMALL and whole):
        notes.append(
            f"A call whose tensors have under {limit:,} elements each leaves add_norm, qkv and MLPs without a gate to "
            "PyTorch's operators, which take less host time."
        )
    if sites and not heads and any(isinstance(module, nn.Embedding) for module in model.modules()):
        notes.append("No head was found. That takes a linear module with an output for each token.")
    if not sites:
        notes.append("apex.optimize has not been called on this model, or found no module to look at.")
    elif not has_run:
        notes.append("Patterns are found at the first forward pass outside torch.compile, and none has run yet.")
    return Explanation({kind: list(paths) for kind, paths in found.items()}, left, notes)


def _findings(site: Site) -> Iterator[Finding]:
    if not site.kinds:
        yield Finding("", "", "skipped")
    for route in (*site.methods.values(), *(helper.route for helper in site.helpers.values())):
        for finding in route.latest.findings:
            if finding.kind != "head" or finding.left_because or site.head.was_fused:
                yield finding
            else:
                yield finding._replace(left_because=_why_no_loss(site))
    if (forward := site.methods.get("forward")) and forward.latest.refusal:
        yield Finding("", "", f"it runs its own forward, since {forward.latest.refusal}")


def _why_no_loss(site: Site) -> str:
    why = site.head.why_whole
    return f"its logits were needed whole, by {why}" if why else "no cross entropy has been taken of its logits"


def _listed(paths: list[str]) -> str:
    """Paths that differ only in their numbers are given once."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", path), []).append(path or "the model")
    return ", ".join(f"{key} ({len(group)})" if len(group) > 1 else group[0] for key, group in groups.items())
