"""Spares Triton's interpreter the work that has no effect, which is about half of its time."""

import dataclasses
import functools
import inspect

from triton.language.core import is_builtin
from triton.runtime import interpreter


@functools.cache
def _first_builtin(holder):
    return next((name for name, _ in inspect.getmembers(holder, is_builtin)), None)


def skip_idle_work(patch):
    builder, patch_builtins = interpreter.interpreter_builder, interpreter._patch_builtin

    # It tests each integer operation for overflow, but reads the answer only in debug mode.
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    patch.setattr(builder, "options", options)

    # Each call within a kernel searches again for the builtins that the launch has replaced.
    def patch_unless_done(holder, *arguments):
        name = _first_builtin(holder)
        if name is None or is_builtin(getattr(holder, name)):
            patch_builtins(holder, *arguments)

    patch.setattr(interpreter, "_patch_builtin", patch_unless_done)
