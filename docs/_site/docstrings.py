"""Prepares docstrings for mkdocstrings, which reads the source without running it."""

import importlib
import inspect
import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if "__doc__" in cls.members:  # assigned from another class
            cls.docstring = griffe.Docstring(inspect.getdoc(_value_of(cls)) or "", parent=cls)

    def on_attribute(self, *, attr: griffe.Attribute, **_: Any) -> None:
        """A function that a factory has made looks like a variable."""
        is_public_call = "._" not in attr.path and isinstance(attr.value, griffe.ExprCall)
        if is_public_call and attr.parent and attr.parent.is_module and inspect.isfunction(value := _value_of(attr)):
            parameters = inspect.signature(value).parameters.values()
            signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
            text = f"{inspect.getdoc(value)}\n\n```python\n{attr.name}{signature}\n```"
            attr.docstring, attr.value = griffe.Docstring(text, parent=attr), None


def _value_of(member: griffe.Object) -> Any:
    return getattr(importlib.import_module(member.module.path), member.name)
