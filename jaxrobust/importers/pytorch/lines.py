"""The line of PyTorch code that an operation came from, and how JAX's equations come to name it."""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import torch
from jax.extend import source_info_util

_OURS, _TORCH = (f"{path}{os.sep}" for path in (Path(__file__).parents[2], *torch.__path__))
_LAYERS = str(Path(torch.nn.modules.__file__).parent)
_BOUNDARY = str(Path(__file__).with_name("classifier.py"))
_SOUND = """_log_softmax _prelu_kernel clamp clamp_max clamp_min elu gelu leaky_relu
linalg_vector_norm logsumexp max_pool2d_with_indices mish silu softplus std"""
_SOFTMAXES = ("_softmax", "_safe_softmax", "_scaled_dot_product_flash_attention_for_cpu")
_ACTIVATIONS = {name: name for name in _SOUND.split()} | dict.fromkeys(_SOFTMAXES, "softmax")
"""These count as functions of `jax.nn`, whose inner parts are not suspected of masking."""


class Line(NamedTuple):
    """A place in the source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def as_source(self, operation: str) -> contextlib.AbstractContextManager[Any]:
        """Make an operation on this line the source of the equations that JAX traces meanwhile."""
        return source_info_util.user_context(_traceback(self, _ACTIVATIONS.get(operation)))


class UntranslatableError(Exception):
    """Says, as a clause, what keeps some code from being translated."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        self.line = line or current_line()
        super().__init__(f"{reason}, at {self.line}")


class TooLongError(UntranslatableError):
    """The code runs more operations than are worth recording."""


def current_line() -> Line:
    """The innermost call in the user's code or, failing that, in one of PyTorch's layers."""
    frames: list[Line] = []
    frame = sys._getframe(1)
    while frame.f_back and not (frames and frames[-1].file == _BOUNDARY):
        frames.append(Line(frame.f_code.co_filename, frame.f_lineno))
        if not frames[-1].file.startswith((_OURS, _TORCH, contextlib.__file__)):
            return frames[-1]
        frame = frame.f_back
    return next((line for line in frames if line.file.startswith(_LAYERS)), frames[-1])


def line_of_error(error: BaseException) -> Line:
    """The innermost of the user's lines that an exception passed."""
    line, step = current_line(), error.__traceback__
    while step is not None:
        if not (file := step.tb_frame.f_code.co_filename).startswith((_OURS, _TORCH)):
            line = Line(file, step.tb_lineno)
        step = step.tb_next
    return line


def line_of_definition(function: Any) -> Line:
    """Where a function or a module's `forward` begins."""
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return current_line() if code is None else Line(code.co_filename, code.co_firstlineno)


@functools.lru_cache(maxsize=4096)
def _traceback(line: Line, activation: str | None) -> Any:
    """JAX reads tracebacks off the stack, so ask for one through functions that claim the lines."""
    ask = source_info_util.current
    if activation is not None:
        ask = _caller(ask, line_of_definition(jax.nn.softmax), activation)
    return _caller(ask, line, "forward")().traceback


def _caller(function: Callable[[], Any], line: Line, name: str) -> Callable[[], Any]:
    code = (lambda function: function()).__code__
    code = code.replace(co_filename=line.file, co_firstlineno=line.number, co_name=name)
    return functools.partial(types.FunctionType(code, {}), function)
