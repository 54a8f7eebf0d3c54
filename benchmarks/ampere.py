"""Lets a Hopper card stand in for an Ampere one, in the GPU tests and the benchmarks.

`PLIANT_STAND_IN=sm_80` or `sm_86` turns it on. Triton then emits Ampere's `mma.sync`, plans get that card's tilings and
shared memory, and the Hopper back end declines. The clock, the bandwidth and the multiprocessors are still Hopper's.
"""

import contextlib
import os
from pathlib import Path
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget

from pliant.backends import hopper, plans
from pliant.runtime import triton_launcher
from pliant.runtime.tuner import DoesNotFitError

SHARED_KIB = {"sm_80": 163, "sm_86": 99}  # that one block may use
CACHES = {"PLIANT_CACHE_DIR": "pliant", "TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
CACHE_ROOT = Path(__file__).resolve().parents[1] / "build" / "stand-in"

_for_this_process = contextlib.ExitStack()


def install_if_asked() -> str | None:
    """Returns the architecture that this process stands in for from now on, if any."""
    name = os.environ.get("PLIANT_STAND_IN")
    if not name:
        return None
    if name not in SHARED_KIB:
        raise ValueError(f"PLIANT_STAND_IN must be one of {', '.join(SHARED_KIB)}, and is {name!r}")
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        raise RuntimeError("PLIANT_STAND_IN needs a Hopper GPU")
    _for_this_process.enter_context(standing_in_for(name))
    return name


@contextlib.contextmanager
def standing_in_for(name: str):
    """Everything that is compiled or tuned inside goes to caches of its own, in child processes too.

    Inductor's keys need not tell the two kinds of kernel apart, so a shared cache could hand one to the other.
    """
    caches, make_card = {variable: str(CACHE_ROOT / name / x) for variable, x in CACHES.items()}, triton_launcher.Gpu
    with (
        mock.patch.dict(os.environ, caches, DISABLE_MMA_V3="1"),
        mock.patch.object(hopper, "unsupported", lambda spec: f"this card stands in for {name}"),
        mock.patch.object(triton_launcher, "Gpu", lambda index: _Disguised(make_card(index), name)),
    ):
        _forget_cards_and_plans()
        try:
            yield
        finally:
            _forget_cards_and_plans()


def _forget_cards_and_plans() -> None:
    triton_launcher.gpu_of.cache_clear()
    plans.forget()


class _Disguised(triton_launcher.Gpu):
    """What plans see as an Ampere card, while the real one compiles, loads and launches their kernels."""

    def __init__(self, card: triton_launcher.Gpu, name: str) -> None:
        super().__init__(card.index)
        self.card, self.launch = card, card.launch
        self.chip = card.chip._replace(
            name=f"{card.chip.name} as {name}",  # tuning results are stored under it
            target=GPUTarget("cuda", int(name.removeprefix("sm_")), 32),
            shared_bytes=SHARED_KIB[name] * 1024,
        )

    def load(self, function, arguments, options):
        kernel = self.card.load(function, arguments, options)
        if kernel.metadata.shared > self.chip.shared_bytes:
            raise DoesNotFitError(f"it needs {kernel.metadata.shared} of shared memory, not {self.chip.shared_bytes}")
        return kernel
