"""Chooses a back end for a problem, and runs it."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ..compiler.tape import raises_on
from ..errors import BackendError, ToolchainError, warn_once
from ..runtime import tuner
from . import reference
from .problem import Backend, Forward, Gradients, Outputs, Problem, Upstream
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
ALIGNMENT = 16  # bytes
_MAX_PLANS = 1024

_plans: dict[tuple[Any, ...], Forward] = {}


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
    failure = None
    for backend in candidates(problem, declined, is_forward):
        if backend is reference:
            break
        try:
            result = step(backend)
        except ToolchainError as error:
            declined[backend.NAME], failure = str(error), f"{backend.NAME} failed: {error}"
            continue
        if failure:
            warn_once(f"pliant is using its slower {backend.NAME} back end, because {failure}")
        return result
    if declined:
        reasons = "; ".join(f"{name} declined: {reason}" for name, reason in declined.items())
        warn_once(f"pliant is using its slow reference back end. {reasons}")
    return step(reference)


def form_of(problem: Problem) -> tuple[Any, ...]:
    """All that the choice of a back end, and its plan, may depend on."""
    query, key, value, scale, mods, _, tiles, wants_max, options, dropout, sinks, _ = problem
    return (
        (query.shape, query.stride(), key.stride(), value.shape, value.stride(), query.dtype, query.device),
        (query.data_ptr() | key.data_ptr() | value.data_ptr()) % ALIGNMENT,
        (mods.program, scale > 0, wants_max, dropout is None, sinks is None),
        tiles and (tiles.block_size, tiles.planes.shape),
        (options.get("BACKEND"), tuner.is_requested(options)),
        query.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision,
    )


def _plan_and_run(problem: Problem, form: tuple[Any, ...], backend: Any) -> Outputs:
    if not hasattr(backend, "plan_forward"):
        return backend.forward(problem)
    plan = backend.plan_forward(problem)
    outputs = plan(problem)
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    if not (tuner.is_requested(problem.options) and tuner.is_capturing(problem.query.device)):  # it is yet to be timed
        _plans[form] = plan
    return outputs


def forward(problem: Problem) -> Outputs:
    """A small call takes the card less time than it takes Python to choose, so a choice is made once for each form."""
    form = form_of(problem)
    plan = _plans.get(form)
    outputs = plan(problem) if plan else _run(problem, functools.partial(_plan_and_run, problem, form), is_forward=True)
    if problem.mods.program.can_fail and raises_on(outputs.lse.device):
        raise_for_poisoned_rows(problem, outputs.lse)
    return outputs


def planned(problem: Problem) -> Forward:
    """What runs the problems of this form under any settings of torch and of the environment, as briefly as can be."""
    has_settings = problem.mods.program.can_fail or problem.query.itemsize == 4 or tuner.is_requested(problem.options)
    return forward if has_settings else _plans.get(form_of(problem), forward)


def backward(problem: Problem, upstream: Upstream) -> Gradients:
    return _run(problem, lambda backend: backend.backward(problem, upstream), is_forward=False)
