"""The compile-time shape of each kernel, and the heuristics that rank the shapes."""

import functools
from typing import NamedTuple

import torch

from ...compiler.exponent import exponent_of
from ...compiler.graph import DIVISIONS, FALSE, PROVEN, Axis, Node, walk
from ...compiler.program import Program
from ...compiler.strips import extract_strips
from ...sparsity.tile_map import ceil_div

MAX_WIDTH = 256
MAX_MOD_SIZE = 128  # by `size_of`; three times as much takes minutes to compile
MAX_SHARED_BYTES = 227 * 1024
_ROW_BYTES = 128  # of 64 columns of a tile
_SMALL_BYTES = 384  # steps and barriers
_MAX_STRIPS = 3
_LONG_OPS = DIVISIONS | {"pow", "sin", "cos", "tan"}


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
    max_strips: int
    stages: int = 2
    query_stages: int = 2

    def shared_bytes(self, operands: Operands) -> int:
        qk, v, warps = ceil_div(operands.qk_width, 64), ceil_div(operands.v_width, 64), self.tile_queries // 16
        rows = (self.query_stages * qk + 1) * self.tile_queries + self.stages * self.tile_keys * (qk + v)
        return _with_the_rest(rows, warps * self.max_strips * (self.tile_keys + 32))


class BackwardConfig(NamedTuple):
    tile_queries: int
    tile_keys: int
    max_strips: int
    stages: int = 2

    def shared_bytes(self, operands: Operands) -> int:
        qk = 1 if self.tile_queries == 128 else 2 * ceil_div(operands.qk_width, 128)
        v = 2 * ceil_div(operands.v_width, 128) if self.tile_keys == 64 else ceil_div(operands.v_width, 64)
        exchange, staging = 2 * self.tile_keys * self.tile_queries // 64, 2 * self.tile_keys
        rows = (self.tile_keys + self.stages * self.tile_queries) * (qk + v) + exchange + staging
        floats = self.stages * 2 * self.tile_queries + 8 * self.max_strips * (self.tile_queries + 32)
        return _with_the_rest(rows, floats)


def _with_the_rest(tile_rows: int, floats: int) -> int:
    """The size of a kernel's `Shared`, which asserts that this is enough."""
    return ceil_div(tile_rows * _ROW_BYTES + 4 * floats + _SMALL_BYTES, 1024) * 1024


def forward_configs(operands: Operands, program: Program) -> list[ForwardConfig]:
    """Likeliest first. Some may not fit."""
    logit = exponent_of(program.score, operands.positive_scale).logit
    (logit,), found = extract_strips([logit], (Axis.KEY, Axis.DIAGONAL), _MAX_STRIPS)
    strips = len(found)
    narrow = [
        ForwardConfig(128, 64, True, strips, query_stages=1),
        ForwardConfig(128, 64, False, strips, query_stages=1),
    ]
    if operands.v_width > 128:  # the output takes half of the registers
        return narrow
    usual = [ForwardConfig(128, 128, True, strips, query_stages=stages) for stages in (2, 1)]
    usual += [ForwardConfig(128, 128, False, strips), *narrow]
    if max(operands.qk_width, operands.v_width) > 64:
        return usual
    # Exponentials take as long as products here. A third warpgroup hides them, but leaves no registers for loads.
    tall = ForwardConfig(192, 128, False, strips)
    return [*usual, tall] if any(map(loads_by_position, (logit, program.visible))) else [tall, *usual]


def backward_configs(operands: Operands, program: Program) -> list[BackwardConfig]:
    strips = len(extract_strips([program.score], (Axis.QUERY, Axis.DIAGONAL), _MAX_STRIPS)[1])
    width = max(operands.qk_width, operands.v_width)
    if width > 128:
        return [BackwardConfig(64, 64, max_strips=0)]
    short = [BackwardConfig(64, 128, strips, stages) for stages in (2, 3)]
    return [BackwardConfig(128, 128, strips), *short] if width <= 64 else short


@functools.lru_cache(maxsize=1024)
def size_of(program: Program) -> int:
    """Of both mods, in simple operations. A kernel unrolls them for 64 scores, several times over."""
    operations = _operations(program.score, program.visible, program.poisoned)
    return sum(8 if node.op in _LONG_OPS and node.value != PROVEN else 1 for node in operations)


def _operations(*roots: Node) -> list[Node]:
    """Those that are done again from one score to another."""
    return [x for x in walk(*roots) if x.args and x.op != "cast" and x.reads & (Axis.POSITION | Axis.SCORE)]


def loads_by_position(root: Node) -> bool:
    return any(node.op == "load" and node.reads & (Axis.POSITION | Axis.SCORE) for node in walk(root))


def uses_stencils(program: Program) -> bool:
    """Whether the mask takes much longer to evaluate than to read as bits. A stencil has no bits for poison."""
    varying = _operations(program.visible)
    gathers = any(node.op == "load" and (Axis.QUERY | Axis.KEY) in node.reads for node in varying)
    return (gathers or len(varying) > 8) and program.poisoned is FALSE
