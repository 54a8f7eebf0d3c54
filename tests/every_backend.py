"""A `backend` fixture that adds Triton's interpreter, in a process that starts with TRITON_INTERPRET=1."""

import functools
import os

import pytest
import torch
from conftest import BACKENDS, Backend

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
INTERPRETED = Backend("TRITON", "cpu", (torch.float16, torch.float32))  # it cannot multiply bfloat16


@functools.cache
def interpreter():
    from triton_stand_ins import Interpreter, complete_the_interpreter

    complete_the_interpreter()
    return Interpreter()


@pytest.fixture(params=[pytest.param(INTERPRETED, id="interpreted")] if IS_INTERPRETED else BACKENDS)
def backend(request):
    if IS_INTERPRETED:
        with interpreter().installed():
            yield request.param
    else:
        yield request.param
