"""The compile-time shape of each kernel, and the heuristics that choose it."""

import functools
from typing import NamedTuple

import torch

from ...compiler.exponent import exponent_of
from ...compiler.graph import Axis, Node, walk
from ...compiler.program import Program
from ...compiler.strips import extract_strips
from ..problem import Problem

SHARED_BYTES = 227 * 1024  # all that a block may have; one block fills a multiprocessor's registers anyway
MAX_WIDTH = 256


class Operands(NamedTuple):
    """What a kernel is compiled for, besides the mods."""

    dtype: torch.dtype
    qk_width: int  # head sizes, rounded up to the tensor cores' 16
    v_width: int
    masked: bool
    positive_scale: bool


class ForwardConfig(NamedTuple):
    tile_queries: int
    tile_keys: int
    overlaps_values: bool  # whether a warpgroup's softmax runs beside its own previous product
    stages: int = 2
    query_stages: int = 2
    staging_width: int = 64
    max_strips: int = 3


class BackwardConfig(NamedTuple):
    tile_queries: int
    tile_keys: int = 128
    stages: int = 2
    direct_add: bool = False
    turns: int = 1
    late_fence: bool = True
    max_strips: int = 3


def operands_of(problem: Problem) -> Operands:
    qk_width, v_width = ((x.shape[3] + 15) // 16 * 16 for x in (problem.query, problem.value))
    return Operands(problem.query.dtype, qk_width, v_width, problem.tiles is not None, problem.scale > 0)


@functools.lru_cache(maxsize=1024)
def forward_config(operands: Operands, program: Program) -> ForwardConfig:
    if operands.v_width > 128:
        return ForwardConfig(128, 64, overlaps_values=True, query_stages=1)
    if operands.qk_width > 128:
        return ForwardConfig(128, 128 if operands.qk_width <= 192 else 64, True, query_stages=1, max_strips=0)
    (logit,), _ = extract_strips([exponent_of(program.score, True).logit], (Axis.KEY, Axis.DIAGONAL), 3)
    if max(operands.qk_width, operands.v_width) <= 64 and not any(map(loads_by_position, (logit, program.visible))):
        # Exponentials take as long as products here. A third warpgroup hides them, at 160 registers a thread.
        return ForwardConfig(192, 128, overlaps_values=False)
    return ForwardConfig(128, 128, overlaps_values=True)


def backward_config(operands: Operands) -> BackwardConfig:
    width = max(operands.qk_width, operands.v_width)
    if width > 128:
        return BackwardConfig(64, 64, direct_add=True, turns=0)
    return BackwardConfig(128 if width <= 64 else 64)


def loads_by_position(root: Node) -> bool:
    return any(node.op == "load" and node.reads & (Axis.POSITION | Axis.SCORE) for node in walk(root))


def is_costly(mask: Node) -> bool:
    """Whether a mask takes much longer to evaluate than to read as bits."""
    varying = [node for node in walk(mask) if node.args and node.op != "cast" and node.reads & Axis.POSITION]
    return len(varying) > 8 or any(node.op == "load" and (Axis.QUERY | Axis.KEY) in node.reads for node in varying)
