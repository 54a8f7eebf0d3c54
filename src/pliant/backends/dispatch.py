"""Chooses a back end for a problem, and runs it."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..compiler.dense import raises_on
from ..errors import BackendError, ToolchainError, warn_once
from . import reference
from .problem import Backend, Gradients, Outputs, Problem, Upstream
from .reference.diagnosis import raise_for_poisoned_rows

Result = TypeVar("Result")

_MODULES = {  # by the value of `kernel_options["BACKEND"]`
    "FLASH": "hopper",
    "TRITON": "triton",
    "TRITON_DECODE": "triton.decode",
    "CPU": "cpu",
    "REFERENCE": "reference",
}
_PREFERRED = {  # by device type, best first
    "cuda": ("FLASH", "TRITON"),
    "xpu": ("TRITON",),
    "cpu": ("CPU",),
}
BACKEND_NAMES = ("AUTO", *_MODULES)


@functools.cache
def _load(name: str) -> Any:
    """A back end is imported when it is first considered, and its compiler only when it first runs."""
    return importlib.import_module(f"{__package__}.{_MODULES[name]}")


def _preferred(problem: Problem, is_forward: bool) -> tuple[str, ...]:
    names = _PREFERRED.get(problem.query.device.type, ())
    is_decoding = is_forward and "TRITON" in names and _load("TRITON").is_decoding(problem)
    return ("TRITON_DECODE", *names) if is_decoding else names


def candidates(problem: Problem, declined: dict[str, str], is_forward: bool = True) -> Iterator[Backend]:
    """The back ends that accept a problem, best first. Those passed over go into `declined`, with their reasons."""
    forced = problem.options.get("BACKEND", "AUTO")
    if problem.query.numel() and problem.value.numel():
        for name in _preferred(problem, is_forward) if forced == "AUTO" else (forced,):
            backend = _load(name)
            reason = backend.unsupported(problem)
            if reason is None:
                yield backend
            else:
                declined[backend.NAME] = reason
        if forced != "AUTO":
            raise BackendError(f"BACKEND={forced!r} cannot run this call: {'; '.join(declined.values())}")
    yield reference


def _run(problem: Problem, step: Callable[[Backend], Result], is_forward: bool) -> Result:
    declined: dict[str, str] = {}
    for backend in candidates(problem, declined, is_forward):
        if backend is reference:
            break
        try:
            return step(backend)
        except ToolchainError as error:
            declined[backend.NAME] = str(error)
    if declined:
        reasons = "; ".join(f"{name} declined: {reason}" for name, reason in declined.items())
        warn_once(f"pliant is using its slow reference back end. {reasons}")
    return step(reference)


def forward(problem: Problem) -> Outputs:
    outputs = _run(problem, lambda backend: backend.forward(problem), is_forward=True)
    if problem.mods.program.can_fail and raises_on(outputs.lse.device):
        raise_for_poisoned_rows(problem, outputs.lse)
    return outputs


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    return _run(problem, lambda backend: backend.backward(problem, upstream), is_forward=False)
