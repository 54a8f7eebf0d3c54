"""The libraries that a call needs: a pass, built once for each dtype, and a small one for each mod."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from ...compiler.derivative import Scatter, differentiate
from ...compiler.exponent import on_raw_scores
from ...compiler.graph import BATCH, HEAD, KEY, QUERY, Axis, Node, cast
from ...compiler.offsets import dense_offset
from ...compiler.program import Program
from ...compiler.render_c import (
    C_TYPES,
    HOST_HEADERS,
    POSITION_ARGUMENTS,
    render_constants,
    render_function,
)
from ...runtime import host
from ...runtime.files import read_files
from ...runtime.threads import QUEUE_HEADER
from ..problem import Listing, Problem, score_type
from . import plan
from .staging import render_mod

_FOLDER = Path(__file__).parent
_HEADERS = *HOST_HEADERS, QUEUE_HEADER, *sorted(_FOLDER.glob("*.hpp"))
_SIZES = {name: getattr(plan, name) for name in ("QUERIES", "KEYS", "PITCH", "MAX_STRIPS", "PADDING")}
_SCATTERS = {Axis.NONE: "by_query", Axis.QUERY: "by_query", Axis.KEY: "by_key", Axis.DIAGONAL: "by_diagonal"}


class Trained(NamedTuple):
    """How a capture's gradient is summed.

    Attributes:
        own_axes: those whose plain index picks a dimension in every load, so that its values never share an element.
        is_matrix: it has an element for each pair of positions. That is too large to copy for each thread, but the
            rounds of the backward pass already keep threads that work on one head apart.
    """

    own_axes: Axis
    is_matrix: bool
    dtype: torch.dtype


class Derivative(NamedTuple):
    function: int  # 0 where the gradient passes unchanged
    scatters: int
    trained: tuple[Trained, ...]


@functools.cache
def forward_pass(dtype: torch.dtype) -> tuple[int, ...]:
    return host.load(pass_source("forward.cpp", dtype), "attend", "merge")


@functools.cache
def backward_pass(dtype: torch.dtype) -> tuple[int, ...]:
    return host.load(pass_source("backward.cpp", dtype), "differentiate", "merge")


@functools.lru_cache(maxsize=1024)
def mask_function(program: Program) -> int:
    mod = render_mod([program.visible, program.poisoned], program)
    return host.load(_source("mask.cpp", program.score.dtype, {"mod.h": mod})._replace(fuses=False), "mask")[0]


@functools.lru_cache(maxsize=1024)
def score_function(program: Program, scale_is_ordinary: bool) -> int:
    """0 where there is no score mod, and the scale is one that the exponential can take over."""
    if program.score.op == "input" and scale_is_ordinary:
        return 0
    mod = render_mod(on_raw_scores([program.score]), program)
    return host.load(_source("score.cpp", program.score.dtype, {"mod.h": mod}), "score")[0]


@functools.lru_cache(maxsize=1024)
def derivative(program: Program, slots: tuple[int, ...]) -> Derivative:
    real = program.score.dtype
    by_score, scatters = differentiate(program.score, slots)
    trained = tuple(_trained([x.load for x in scatters if x.slot == slot], real) for slot in slots)
    if by_score.op == "input" and not scatters:
        return Derivative(0, 0, trained)
    generated = {
        "mod.h": render_mod(on_raw_scores([by_score, *(cast(x.amount, real) for x in scatters)]), program),
        "scatters.h": _render_scatters(scatters, dict(zip(slots, trained, strict=True)), program),
    }
    return Derivative(host.load(_source("derivative.cpp", real, generated), "derivative")[0], len(scatters), trained)


def _trained(loads: list[Node], real: torch.dtype) -> Trained:
    own_axes = Axis.NONE
    for indices in zip(*(load.args for load in loads), strict=True):
        index = indices[0].args[0] if indices[0].op == "cast" else indices[0]
        if len(set(indices)) == 1 and index in (BATCH, HEAD, QUERY, KEY):
            own_axes |= index.reads
    is_matrix = Axis.QUERY | Axis.KEY in own_axes
    return Trained(own_axes, is_matrix, real if is_matrix else torch.float64)


def _render_scatters(scatters: tuple[Scatter, ...], trained: dict[int, Trained], program: Program) -> str:
    functions, calls = [], []
    for n, scatter in enumerate(scatters):
        _, offset = on_raw_scores([program.score, dense_offset(scatter.load, program.layouts[scatter.slot])])
        arguments = f"{POSITION_ARGUMENTS}, Real scale, Real score"
        functions.append(render_function(f"offset{n}", arguments, offset, program.layouts))
        method = _SCATTERS.get(offset.reads & ~(Axis.BATCH | Axis.HEAD), "by_position")
        sums = f"scatter.sums<{C_TYPES[trained[scatter.slot].dtype]}>({list(trained).index(scatter.slot)})"
        calls.append(f"  scatter.{method}<offset{n}>({sums}, amounts[{n}]);\n")
    head = "INLINE void scatter_all(const Scatter& scatter, const Tile* amounts)"
    return f"{''.join(functions)}{head} {{\n{''.join(calls)}}}\n"


def pass_source(name: str, dtype: torch.dtype) -> host.Source:
    is_bfloat16 = dtype == torch.bfloat16
    constants = {"IS_BFLOAT16": is_bfloat16, "HAS_AMX": is_bfloat16 and host.may_use_amx(host.compiler())}
    stored = f"typedef {C_TYPES[dtype]} Stored;\n{render_constants(constants)}"
    return _source(name, score_type(dtype), {"stored.h": stored})


def _source(name: str, real: torch.dtype, generated: dict[str, str]) -> host.Source:
    config = f"#pragma once\ntypedef {C_TYPES[real]} Real;\n{render_constants(_SIZES)}"
    return host.Source(name, read_files(*_HEADERS, _FOLDER / name) | {"config.h": config} | generated)


def listing(problem: Problem) -> Listing:
    program = problem.mods.program
    mods = {"mask.cpp": [program.visible, program.poisoned], "score.cpp": on_raw_scores([program.score])}
    texts = [f"// mod.h, for {name}\n{render_mod(roots, program)}" for name, roots in mods.items()]
    return Listing("\n".join(texts), ".hpp")
