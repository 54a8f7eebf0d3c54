"""The libraries that a call needs: a pass, built once for each dtype and variation, and a small one for each mod."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from ...compiler.ir.graph import BATCH, HEAD, KEY, QUERY, Axis, Node, cast, named_input
from ...compiler.ir.program import Program
from ...compiler.passes.derivative import Scatter, differentiate
from ...compiler.passes.exponent import on_raw_scores, on_raw_tangents
from ...compiler.render.c import C_TYPES, HOST_HEADERS, POSITION_ARGUMENTS, render_constants, render_function
from ...compiler.render.offsets import dense_offset
from ...runtime import host
from ...runtime.files import read_files
from ...runtime.structs import Declarations, Layout
from ...runtime.threads import QUEUE_HEADER
from ..spec import Listing, Spec, score_type
from . import partition
from .staging import render_mod, stage_of

_FOLDER = Path(__file__).parent
_HEADERS = *HOST_HEADERS, QUEUE_HEADER, *sorted(_FOLDER.glob("*.hpp"))
_SIZES = {name: getattr(partition, name) for name in ("QUERIES", "KEYS", "PITCH", "MAX_PANEL", "PADDING")}
_SCATTERS = {"steady": "by_lane", "lane": "by_lane", "key": "by_key", "diagonal": "by_diagonal"}
_WORKERS = {
    "forward.cpp": ("attend", "merge"),
    "backward.cpp": ("differentiate", "merge"),
    "tangents.cpp": ("attend", "merge"),
    "weights.cpp": ("find_weights",),
}


class CaptureSum(NamedTuple):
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
    sums: tuple[CaptureSum, ...]


class Library(NamedTuple):
    """The addresses of a pass's workers, and the layout of its `Job` from `problem` on."""

    workers: tuple[int, ...]
    job: Layout


def load_pass(name: str, spec: Spec) -> Library:
    return _load_pass(name, spec.dtype, spec.settings.is_indexed, spec.settings.softmax)


@functools.cache
def _load_pass(name: str, dtype: torch.dtype, is_indexed: bool, softmax: bool) -> Library:
    source = pass_source(name, dtype, is_indexed, softmax)
    job = Declarations(source.files).members_of("Job", skipped=2 if name == "backward.cpp" else 1)
    return Library(host.load(source, *_WORKERS[name]), job)


@functools.lru_cache(maxsize=1024)
def mask_function(program: Program, is_indexed: bool) -> int:
    """Returns its address, or 0 for an index mask that hides nothing more."""
    if is_indexed and program.visible.is_const(True) and program.poisoned.is_const(False):
        return 0
    mod = render_mod([program.visible, program.poisoned], program, is_indexed)
    source = _source("mask.cpp", program.score.dtype, is_indexed, {"mod.h": mod})
    return host.load(source._replace(fuses=False), "mask")[0]


@functools.lru_cache(maxsize=1024)
def score_function(program: Program, scale_is_ordinary: bool, is_indexed: bool) -> int:
    """Returns its address, or 0 where there is no score mod and the normaliser can take the scale over."""
    if program.score.op == "input" and scale_is_ordinary:
        return 0
    return _load_score(on_raw_scores([program.score])[0], program, is_indexed)


@functools.lru_cache(maxsize=1024)
def tangent_function(program: Program, tangent: Node, is_indexed: bool) -> int:
    """Returns its address, or 0 where the score's tangent passes unchanged."""
    if tangent is named_input("grad", program.score.dtype):
        return 0
    return _load_score(on_raw_tangents(tangent), program, is_indexed)


def _load_score(score: Node, program: Program, is_indexed: bool) -> int:
    mod = render_mod([score], program, is_indexed)
    return host.load(_source("score.cpp", program.score.dtype, is_indexed, {"mod.h": mod}), "score")[0]


@functools.lru_cache(maxsize=1024)
def derivative(program: Program, slots: tuple[int, ...], is_indexed: bool) -> Derivative:
    real = program.score.dtype
    by_score, scatters = differentiate(program.score, slots)
    trained = tuple(_sum_for([x.load for x in scatters if x.slot == slot], real) for slot in slots)
    if by_score.op == "input" and not scatters:
        return Derivative(0, 0, trained)
    results = on_raw_scores([by_score, *(cast(x.amount, real) for x in scatters)])
    generated = {
        "mod.h": render_mod(results, program, is_indexed),
        "scatters.h": _render_scatters(scatters, dict(zip(slots, trained, strict=True)), program, is_indexed),
    }
    (function,) = host.load(_source("derivative.cpp", real, is_indexed, generated), "derivative")
    return Derivative(function, len(scatters), trained)


def _sum_for(loads: list[Node], real: torch.dtype) -> CaptureSum:
    own_axes = Axis.NONE
    for indices in zip(*(load.args for load in loads), strict=True):
        index = indices[0].args[0] if indices[0].op == "cast" else indices[0]
        if len(set(indices)) == 1 and index in (BATCH, HEAD, QUERY, KEY):
            own_axes |= index.reads
    is_matrix = Axis.QUERY | Axis.KEY in own_axes
    return CaptureSum(own_axes, is_matrix, real if is_matrix else torch.float64)


def _render_scatters(
    scatters: tuple[Scatter, ...], trained: dict[int, CaptureSum], program: Program, is_indexed: bool
) -> str:
    functions, calls = [], []
    for n, scatter in enumerate(scatters):
        _, offset = on_raw_scores([program.score, dense_offset(scatter.load, program.layouts[scatter.slot])])
        arguments = f"{POSITION_ARGUMENTS}, Real scale, Real score"
        functions.append(render_function(f"offset{n}", arguments, offset, program.layouts))
        stage = stage_of(offset, is_indexed)
        method = _SCATTERS[stage.name] if stage else "by_position"
        sums = f"scatter.sums<{C_TYPES[trained[scatter.slot].dtype]}>({list(trained).index(scatter.slot)})"
        calls.append(f"  scatter.{method}<offset{n}>({sums}, amounts[{n}]);\n")
    head = "INLINE void scatter_all(const Scatter& scatter, const Tile* amounts)"
    return f"{''.join(functions)}{head} {{\n{''.join(calls)}}}\n"


def pass_source(name: str, dtype: torch.dtype, is_indexed: bool = False, softmax: bool = True) -> host.Source:
    is_bfloat16 = dtype == torch.bfloat16
    has_amx = is_bfloat16 and host.may_use_amx(host.compiler())
    constants = render_constants({"IS_BFLOAT16": is_bfloat16, "HAS_AMX": has_amx, "SOFTMAX": softmax})
    return _source(name, score_type(dtype), is_indexed, {"pass.h": f"typedef {C_TYPES[dtype]} Stored;\n{constants}"})


def _source(name: str, real: torch.dtype, is_indexed: bool, generated: dict[str, str]) -> host.Source:
    config = f"#pragma once\ntypedef {C_TYPES[real]} Real;\n{render_constants(_SIZES | {'INDEXED': is_indexed})}"
    return host.Source(name, read_files(*_HEADERS, _FOLDER / name) | {"config.h": config} | generated)


def listing(spec: Spec) -> Listing:
    program, is_indexed = spec.program, spec.settings.is_indexed
    mods = {"mask.cpp": [program.visible, program.poisoned], "score.cpp": on_raw_scores([program.score])}
    texts = [f"// mod.h, for {name}\n{render_mod(roots, program, is_indexed)}" for name, roots in mods.items()]
    return Listing("\n".join(texts), ".hpp")
