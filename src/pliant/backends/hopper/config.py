"""The compile-time shape of each kernel, and the heuristics that rank the shapes."""

import functools
from typing import NamedTuple

import torch

from ...compiler.exponent import exponent_of
from ...compiler.graph import DIVISIONS, PROVEN, Axis, Node, walk
from ...compiler.program import Program
from ...compiler.sheets import sheet_of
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
    drops: bool = False
    sheet_itemsize: int = 0  # of the score's matrix, if shared memory is to hold a tile of it
    sums_queries: bool = True  # whether the backward kernel finds dQ too, in an order that does not repeat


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
        return _with_the_rest(self, operands, rows, warps * self.max_strips * (self.tile_keys + 32))


class BackwardConfig(NamedTuple):
    tile_queries: int
    tile_keys: int
    max_strips: int
    stages: int = 2

    def shared_bytes(self, operands: Operands) -> int:
        qk = 1 if self.tile_queries == 128 else 2 * ceil_div(operands.qk_width, 128)
        v = 2 * ceil_div(operands.v_width, 128) if self.tile_keys == 64 else ceil_div(operands.v_width, 64)
        exchanged_keys = self.tile_keys if operands.sums_queries or self.tile_keys == 64 else 8
        exchange, staging = 2 * exchanged_keys * self.tile_queries // 64, 2 * self.tile_keys
        rows = (self.tile_keys + self.stages * self.tile_queries) * (qk + v) + exchange + staging
        floats = self.stages * 2 * self.tile_queries + 8 * self.max_strips * (self.tile_queries + 32)
        return _with_the_rest(self, operands, rows, floats)


class QueryConfig(NamedTuple):
    tile_keys: int
    max_strips: int
    value_stages: int = 2
    stages: int = 2
    tile_queries: int = 128

    def shared_bytes(self, operands: Operands) -> int:
        qk, v = ceil_div(operands.qk_width, 64), ceil_div(operands.v_width, 64)
        rows = self.tile_queries * (qk + v) + self.tile_keys * (self.stages * qk + self.value_stages * v)
        return _with_the_rest(self, operands, rows, 8 * self.max_strips * (self.tile_keys + 32))


Config = ForwardConfig | BackwardConfig | QueryConfig


def _with_the_rest(config: Config, operands: Operands, tile_rows: int, floats: int) -> int:
    """The size of a kernel's `Shared`, which asserts that this is enough."""
    sheet = config.tile_queries * config.tile_keys * operands.sheet_itemsize
    return ceil_div(tile_rows * _ROW_BYTES + sheet + 4 * floats + _SMALL_BYTES, 1024) * 1024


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
    strips = _count_strips(program, Axis.QUERY)
    width = max(operands.qk_width, operands.v_width)
    if width > 128:
        return [BackwardConfig(64, 64, max_strips=0)]
    depths = (2, 3) if operands.sums_queries else (3, 2)  # see `finish_without_queries`
    heights = (128, 64) if width <= 64 else (64,)
    configs = [BackwardConfig(height, 128, strips, stages) for height in heights for stages in depths]
    return [*configs, BackwardConfig(64, 128, max_strips=0)] if strips and operands.sheet_itemsize else configs


def query_configs(operands: Operands, program: Program) -> list[QueryConfig]:
    strips = _count_strips(program, Axis.KEY)
    narrow = [QueryConfig(64, strips), QueryConfig(64, max_strips=0, value_stages=1)]
    return [QueryConfig(128, strips), *narrow] if operands.qk_width <= 128 else narrow


def _count_strips(program: Program, columns: Axis) -> int:
    return len(extract_strips([program.score], (columns, Axis.DIAGONAL), _MAX_STRIPS)[1])


def sheet_itemsize(program: Program, width: int) -> int:
    """Wider heads leave no room for a sheet."""
    sheet = sheet_of(program)
    return 0 if sheet is None or width > 128 else program.layouts[sheet.value[0]].dtype.itemsize


@functools.lru_cache(maxsize=1024)
def size_of(program: Program) -> int:
    """Of both mods, in simple operations. A kernel unrolls them for 64 scores, several times over."""
    operations = varying_operations(program.score, program.visible, program.poisoned)
    return sum(8 if node.op in _LONG_OPS and node.value != PROVEN else 1 for node in operations)


def varying_operations(*roots: Node) -> list[Node]:
    """Those that are done again from one score to another."""
    return [x for x in walk(*roots) if x.args and x.op != "cast" and x.reads & (Axis.POSITION | Axis.SCORE)]


def loads_by_position(root: Node) -> bool:
    return any(node.op == "load" and node.reads & (Axis.POSITION | Axis.SCORE) for node in walk(root))
