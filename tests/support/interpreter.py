"""Spares Triton's interpreter work that changes no result. It is nearly half of a kernel test's time."""

import dataclasses
import functools


def quicken_the_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    # Overflow is checked by an assertion that only a debugging build keeps.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at every call of a function, though a patch lasts as long as the launch.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def languages_of(function):
        return tuple(any(value is module for value in function.__globals__.values()) for module in (tl, tl.core))

    def patch_once(function):
        if languages_of(function) not in patched:
            patched.add(languages_of(function))
            return patch(function)

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
