"""Every class that a public module offers has a docstring of its own."""

import inspect

from support.modules import TOP_LEVEL_MODULES, import_public_modules


def offered_by(module):
    """What it defines or lists in `__all__`, as opposed to what it imports for its own use."""
    listed = getattr(module, "__all__", ())
    for name, value in vars(module).items():
        home = getattr(value, "__module__", None) if inspect.isclass(value) else None
        is_ours = home is not None and home.partition(".")[0] in TOP_LEVEL_MODULES
        if is_ours and not name.startswith("_") and (name in listed or home == module.__name__):
            yield value


def is_documented(kind):
    """`dataclass` and `NamedTuple` fill in a signature, and on Python 3.10 `Enum` a sentence."""
    text = (vars(kind).get("__doc__") or "").strip()
    return text not in ("", "An enumeration.") and not text.startswith(f"{kind.__name__}(")


def test_every_public_class_has_a_docstring():
    classes = {kind for module in import_public_modules() for kind in offered_by(module)}
    assert {"FusedAdam", "RNNCell", "mLSTMRNNCell"} <= {kind.__name__ for kind in classes}
    assert sorted(f"{kind.__module__}.{kind.__name__}" for kind in classes if not is_documented(kind)) == []
