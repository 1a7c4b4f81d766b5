"""Spares Triton's interpreter work that changes no result. It is most of a kernel test's time."""

import dataclasses
import functools
import operator
import types


def quicken_the_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    # Overflow is checked by an assertion that only a debugging build keeps.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    interpreter._patch_lang = _once_for_each_language(interpreter._patch_lang, (tl, tl.core))
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, operator.attrgetter("name"))
    _remember_types(tl.core)


def _remembered(function, key_of):
    results = {}

    def call(*arguments):
        if (key := key_of(*arguments)) not in results:
            results[key] = function(*arguments)
        return results[key]

    return call


def _once_for_each_language(patch, languages):
    """It would patch the language at every call of a function, and restore it after every launch."""

    @functools.cache
    def languages_of(function):
        return tuple(any(value is module for value in function.__globals__.values()) for module in languages)

    for_good = types.SimpleNamespace(restore=lambda: None)
    return _remembered(lambda function: (patch(function), for_good)[1], languages_of)


def _remember_types(core):
    """It would work out and check the shape of every value anew."""

    def attributes_after(kind, init):
        def attributes(*arguments):
            init(blank := object.__new__(kind), *arguments)
            return vars(blank)

        return attributes

    def block_key(element, shape):
        return element.name, *[getattr(size, "value", size) for size in shape]

    of_block = _remembered(attributes_after(core.block_type, core.block_type.__init__), block_key)
    of_tensor = _remembered(attributes_after(core.tensor, core.tensor.__init__), lambda _, type: type.name)

    def init_block(self, element_ty, shape):
        vars(self).update(of_block(element_ty, shape))

    def init_tensor(self, handle, type):
        vars(self).update(of_tensor(None, type), handle=handle)

    core.block_type.__init__, core.tensor.__init__ = init_block, init_tensor
