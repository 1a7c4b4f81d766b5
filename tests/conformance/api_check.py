"""Checks one line of api/*.txt: that the name can be imported, and takes the listed arguments.

A line is `module`, `module:Name`, `module:Name(parameters)` or `module:Class.method(parameters)`.
Listed parameters must come in that order with those names and literal defaults; further
parameters with defaults may follow. Parameters before a `/` may have any name.
"""

from __future__ import annotations

import ast
import functools
import importlib
import inspect
import re

LINE = re.compile(r"(?P<module>[\w.]+)(?::(?P<name>[\w.]+)(?:\((?P<parameters>.*)\))?)?")
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def signature_problem(target: object, parameters: str) -> str | None:
    listed = ast.parse(f"def f({parameters}): pass").body[0].args
    try:
        signature = inspect.signature(target.__init__ if inspect.isclass(target) else target)
    except ValueError:  # a compiled function
        return None
    actual = [p for p in signature.parameters.values() if p.name not in ("self", "cls")]
    signature = signature.replace(parameters=actual)
    positional = listed.posonlyargs + listed.args
    defaults = [None] * (len(positional) - len(listed.defaults)) + listed.defaults
    try:
        signature.bind(*[None] * len(positional), **{a.arg: None for a in listed.kwonlyargs})
        signature.bind(
            *[None] * defaults.count(None),
            **{a.arg: None for a, default in zip(listed.kwonlyargs, listed.kw_defaults) if default is None},
        )
    except TypeError as error:
        return str(error)
    for index, (argument, default) in enumerate(zip(positional, defaults)):
        parameter = actual[min(index, len(actual) - 1)]
        if parameter.kind in VARIADIC or argument in listed.posonlyargs:
            continue
        if parameter.name != argument.arg:
            return f"parameter {index + 1} is {parameter.name}, expected {argument.arg}"
        try:
            expected = ast.literal_eval(default)
        except ValueError:
            continue
        if parameter.default != expected:
            return f"{parameter.name} defaults to {parameter.default!r}, expected {expected!r}"
    return None


def problem(line: str) -> str | None:
    match = LINE.fullmatch(line)
    if match is None:
        return "malformed line"
    try:
        module = importlib.import_module(match["module"])
        target = functools.reduce(getattr, match["name"].split("."), module) if match["name"] else module
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if match["parameters"] is None else signature_problem(target, match["parameters"])
