"""Every public name of an earlier release exists, and every call of it binds as it did.

`python tests/test_public_api.py VERSION` writes `data/public_api-VERSION.txt`. Add a file for each release, and never
rewrite one. A line is `module` or `module:name`, then any ` (parameters)` or ` assignable`. `Class().name` is an
attribute of a new instance. What PyTorch or Python defines has no parameters listed, since those vary by version.
"""

import enum
import importlib
import inspect
import symtable
import sys
import tempfile
import types
from inspect import Parameter
from pathlib import Path

import pytest
import torch

from apex import amp, optimizers
from support import ROOT
from support.ranks import join

DATA = Path(__file__).with_name("data")
PACKAGES = {file.parent.name: file.parents[1] for top in ("src", "shims") for file in ROOT.glob(f"{top}/*/__init__.py")}
# Besides every optimizer, these classes have their instances' attributes pinned.
BUILT = {"AmpHandle", "DistributedDataParallel", "DynamicLossScaler", "FP16Model", "LossScaler", "Reducer"}
# Served by `__getattr__`, so `vars` does not show them.
FORWARDED = ["defaults", "fp16_groups", "fp32_from_fp16_groups", "fp32_from_fp32_groups"]
FORWARDED += ["all_fp16_params", "all_fp32_from_fp16_params", "all_fp32_from_fp32_params"]


def build(kind):
    model = torch.nn.Linear(2, 2)
    known = {"params": model.parameters(), "lr": 0.1, "amp_handle": amp.init(enabled=False), "num_loss": 1}
    known |= dict.fromkeys(["optimizer", "init_optimizer"], optimizers.FusedAdam(model.parameters()))
    known |= dict.fromkeys(["module", "module_or_grads_list", "network"], model) | {"loss_scale": 1.0}
    known |= {name: model.parameters() for name in ("compute_params", "swa_params")} | {"swa_decay_rate": 0.9}
    return kind(**{name: known[name] for name in inspect.signature(kind).parameters if name in known})


class Spelled(str):
    __repr__ = str.__str__


def spell(value):
    """A default, without addresses, the modules that things are defined in, or ", "."""
    if isinstance(value, (tuple, list)):
        return Spelled(repr(type(value)(map(spell, value))).replace(", ", ","))
    if value is None or isinstance(value, (int, float, str, dict, torch.dtype, torch.device)):
        return Spelled(repr(value).replace(", ", ","))
    if isinstance(value, enum.Enum):
        return Spelled(f"{type(value).__name__}.{value.name}")
    return Spelled(getattr(value, "__name__", f"<{type(value).__name__}>"))


def parameters_of(target):
    found = inspect.signature(target).parameters.values()
    bare = [Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else spell(p.default)) for p in found]
    return str(inspect.Signature(bare))


def parse(parameters):
    """The names in order that take positions, those that take keywords, and each one's default ("" for none)."""
    defaults = dict(item.partition("=")[::2] for item in parameters[1:-1].split(", ") if item)
    names = list(defaults)
    star = next((index for index, name in enumerate(names) if name.startswith("*")), len(names))
    keywords = names[names.index("/") :] if "/" in names else names
    return list(filter(str.isidentifier, names[:star])), set(filter(str.isidentifier, keywords)), defaults


def stars(names):
    return {name.count("*") for name in names if name.strip("*")} - {0}


def binds_alike(before, now):
    (positions, keywords, defaults), (new_positions, new_keywords, new_defaults) = parse(before), parse(now)
    successor = dict(zip(positions, new_positions)) | {name: name for name in keywords}
    added = filter(str.isidentifier, new_defaults.keys() - successor.values())
    return (
        [successor.get(name) for name in positions] == new_positions[: len(positions)]
        and keywords <= new_keywords
        and all(defaults[old] in ("", new_defaults[new]) for old, new in successor.items())
        and all(new_defaults[name] for name in added)
        and stars(defaults) <= stars(new_defaults)
        and (1 not in stars(defaults) or len(positions) == len(new_positions))  # or it would take from *args
    )


def problem(line):
    path, _, promise = line.partition(" ")
    module, _, names = path.partition(":")
    try:
        target = importlib.import_module(module)
        for name in filter(None, names.split(".")):
            if name.removesuffix("()") not in getattr(target, "__all__", [name.removesuffix("()")]):
                return "is not in __all__"
            target = build(getattr(target, name[:-2])) if name.endswith("()") else getattr(target, name)
    except (ImportError, AttributeError) as error:
        return str(error)
    if promise == "assignable":
        return "is read-only" if isinstance(target, property) and target.fset is None else None
    now = promise and (parameters_of(target) if callable(target) else None)
    return None if not promise or (now and binds_alike(promise, now)) else f"now takes {now}"


@pytest.mark.parametrize("file", sorted(DATA.glob("public_api-*.txt")), ids=lambda file: file.stem)
def test_an_earlier_release_s_names_and_calls_still_work(file, one_rank):
    problems = [f"{line}: {found}" for line in file.read_text().splitlines() if (found := problem(line))]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("line", "now", "is_kept"),
    [
        ("f (a, b=1, *, c=2)", lambda a, b=1, c=2, d=3, *, e=4: 0, True),
        ("f (a, /, b)", lambda renamed, b=1: 0, True),
        ("f (*args, **kwargs)", lambda *inputs, a=1, **options: 0, True),
        ("f (a, b)", lambda b, a: 0, False),
        ("f (a, b=1)", lambda a: 0, False),
        ("f (a, b=1)", lambda a, c=1: 0, False),
        ("f (a, b=1)", lambda a, c=1, b=1: 0, False),
        ("f (a, b=1)", lambda a, *, b=1: 0, False),
        ("f (a, b=1)", lambda a, b=1, /: 0, False),
        ("f (a, b=1)", lambda a, b: 0, False),
        ("f (a=(1,2))", lambda a=(1, 3): 0, False),
        ("f (a, /)", lambda: 0, False),
        ("f (a)", lambda a, *, b: 0, False),
        ("f (*args)", lambda a=1, *args: 0, False),
        ("f (*args, **kwargs)", lambda *args: 0, False),
        ("f ()", 1, False),
        ("f assignable", property(id), False),
        ("f.gone", object, False),
        ("f().gone", lambda: 0, False),
        ("unlisted", None, False),
    ],
)
def test_the_check_tells_a_break_from_an_extension(line, now, is_kept, monkeypatch):
    monkeypatch.setitem(sys.modules, "release", types.SimpleNamespace(f=now, unlisted=now, __all__=["f"]))
    assert (problem(f"release:{line}") is None) == is_kept


def is_ours(target):
    return (getattr(target, "__module__", None) or "").partition(".")[0] in PACKAGES


def public(names):
    return sorted({name for name in names if not name.startswith("_")})


def lines_of(path, target):
    if isinstance(target, property):
        yield f"{path} assignable" if target.fset else path
    elif inspect.isclass(target) and is_ours(target):
        names = {name for base in target.__mro__ if is_ours(base) for name in vars(base)}
        is_enum = issubclass(target, enum.Enum)
        yield f"{path} {parameters_of(target)}" if names & {"__init__", "__new__"} and not is_enum else path
        for name in public(target.__members__ if is_enum else names) + sorted(names & {"__call__"}):
            yield from lines_of(f"{path}.{name}", getattr(target, name))
        if issubclass(target, torch.optim.Optimizer) or target.__name__ in BUILT:
            instance = build(target)
            forwarded = [name for name in FORWARDED if hasattr(instance, name)]
            yield from (f"{path}().{name}" for name in public([*vars(instance), *forwarded]))
    else:
        yield f"{path} {parameters_of(target)}" if callable(target) and is_ours(target) else path
        if is_ours(type(target)) and not isinstance(target, enum.Enum):
            yield from (f"{path}.{name}" for name in public(dir(target)))


def all_lines():
    for package, top in sorted(PACKAGES.items()):
        for file in sorted((top / package).rglob("*.py")):
            name = ".".join(file.relative_to(top).with_suffix("").parts).removesuffix(".__init__")
            if "._" not in name:
                yield name
                module = importlib.import_module(name)
                symbols = symtable.symtable(file.read_text(), name, "exec").get_symbols()
                defined = public(s.get_name() for s in symbols if s.is_assigned() and s.get_name() in vars(module))
                for member in sorted(getattr(module, "__all__", defined)):
                    yield from lines_of(f"{name}:{member}", getattr(module, member))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        join(Path(folder))
        text = "".join(f"{line}\n" for line in all_lines())
        torch.distributed.destroy_process_group()
    with (DATA / f"public_api-{sys.argv[1]}.txt").open("x") as file:
        file.write(text)
