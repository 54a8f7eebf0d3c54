"""The `backend` fixture, which runs a test on every back end that this machine has."""

import importlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from pliant import errors
from pliant.backends import plans

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))  # for `ampere`, which needs Triton

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
WANTS_STAND_IN = os.environ.get("PLIANT_STAND_IN") and not IS_INTERPRETED
if WANTS_STAND_IN:
    importlib.import_module("triton_stand_ins")  # which subclasses the `Gpu` that is about to be replaced
STAND_IN = importlib.import_module("ampere").install_if_asked() if WANTS_STAND_IN else None
HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and not STAND_IN and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
NEEDS_HOPPER = [pytest.mark.gpu, pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")]


def on_hopper(test):
    for mark in NEEDS_HOPPER:
        test = mark(test)
    return test


class Backend(NamedTuple):
    name: str
    device: str
    dtypes: tuple[torch.dtype, ...]  # the first is the default

    @property
    def options(self):
        return {"BACKEND": self.name}

    @property
    def decoder(self):
        return self._replace(name="TRITON_DECODE") if self.name == "TRITON" else self

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device, dtype=torch.float32).to(dtype or self.dtypes[0])

    def inputs(self, batch=2, heads=2, q_len=300, kv_len=None, width=64, *, kv_heads=None, dtype=None):
        kv_shape = batch, kv_heads or heads, q_len if kv_len is None else kv_len, width
        return [self.randn(*shape, dtype=dtype) for shape in ((batch, heads, q_len, width), kv_shape, kv_shape)]


HALF_DTYPES = (torch.bfloat16, torch.float16)
ALL_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)
BACKENDS = [
    pytest.param(Backend("REFERENCE", "cpu", ALL_DTYPES), id="reference"),
    pytest.param(Backend("REFERENCE", "cuda", ALL_DTYPES), id="reference_cuda", marks=NEEDS_GPU),
    pytest.param(Backend("FLASH", "cuda", HALF_DTYPES), id="hopper", marks=NEEDS_HOPPER),
    pytest.param(Backend("CPU", "cpu", ALL_DTYPES), id="cpu"),
    pytest.param(Backend("TRITON", "cuda", (*HALF_DTYPES, torch.float32)), id="triton", marks=NEEDS_GPU),
]
INTERPRETED = Backend("TRITON", "cpu", (torch.float16, torch.float32))  # it cannot multiply bfloat16


@pytest.fixture(params=[pytest.param(INTERPRETED, id="interpreted")] if IS_INTERPRETED else BACKENDS)
def backend(request):
    if not IS_INTERPRETED:
        yield request.param
        return
    from triton_stand_ins import Interpreter, complete_the_interpreter

    complete_the_interpreter()
    with Interpreter().installed():
        yield request.param


@pytest.fixture(params=[x for x in BACKENDS if x.values[0].device == "cuda"])
def gpu_backend(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture
def usual_backend(device):
    """For tests of what lies above the back ends."""
    return Backend("AUTO", device, HALF_DTYPES if device == "cuda" else ALL_DTYPES)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    errors._already_said.clear()
    plans.forget()
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:  # parallel workers share the card
        torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter):
    if STAND_IN:
        terminalreporter.write_line(f"The GPU stood in for {STAND_IN}.")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # parallel workers would fight over the cores
        torch.set_num_threads(1)
