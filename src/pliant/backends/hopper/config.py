"""The compile-time shape of each kernel, and the heuristics that rank the shapes."""

import functools
from typing import NamedTuple

import torch

from ...compiler.ir.graph import DIVISIONS, PROVEN, Axis, Node, walk
from ...compiler.ir.program import Program
from ...compiler.passes.bias_matrix import bias_matrix_of
from ...compiler.passes.exponent import exponent_of
from ...compiler.passes.hoist import hoist
from ...sparsity.tile_map import ceil_div
from ..packed_heads import LATENT_HEADS, WIDEST_PLAIN_HEAD

MAX_WIDTH = WIDEST_PLAIN_HEAD
QUANTIZED_VALUES = 128  # the widest that the 8-bit kernel takes
MAX_MOD_SIZE = 128  # by `size_of`; three times as much takes minutes to compile
MAX_SHARED_BYTES = 227 * 1024
_ROW_BYTES = 128  # of 64 columns of a tile
_SMALL_BYTES = 384  # steps and barriers
_MAX_HOISTED = 3
_COSTS = dict.fromkeys(DIVISIONS | {"pow", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot"}, 8)
_COSTS |= dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "erfcx", "erfinv"), 8)
_COSTS |= dict.fromkeys(("lgamma", "i0", "i1"), 32)


class Operands(NamedTuple):
    """What a kernel is compiled for, besides the mods."""

    dtype: torch.dtype
    qk_width: int  # head sizes, rounded up to the tensor cores' 16
    v_width: int
    masked: bool
    positive_scale: bool
    drops: bool = False
    bias_itemsize: int = 0  # of the score's matrix, if shared memory is to hold a tile of it
    sums_queries: bool = True  # whether the backward kernel finds dQ too, in an order that does not repeat
    is_ordered: bool = False  # whether it takes the tokens in another order
    softmax: bool = True
    page_size: int = 0  # if the keys are found through a page table
    entry_size: int = 0  # the keys that an entry shows, under an index mask


class ForwardConfig(NamedTuple):
    tile_queries: int
    tile_keys: int
    overlaps_values: bool  # whether a warpgroup's softmax runs beside its own previous product
    max_hoisted: int
    stages: int = 2
    query_stages: int = 2
    tile_heads: int = 1  # that share keys and a mask, and have the same queries in a tile
    blocks: int = 1  # of threads, that share a multiprocessor's registers

    def shared_bytes(self, operands: Operands) -> int:
        qk, v, warps = ceil_div(operands.qk_width, 64), ceil_div(operands.v_width, 64), warps_of(self)
        rows = (self.query_stages * qk + 1) * 16 * warps + self.stages * self.tile_keys * (qk + v)
        return _with_the_rest(self, operands, rows, warps * self.max_hoisted * _hoisted_length(self.tile_keys))


class ResidentBiasConfig(NamedTuple):
    """The forward kernel, with the bias of a whole row of tiles kept in shared memory for many batch entries."""

    tile_queries: int
    tile_keys: int
    overlaps_values: bool
    max_hoisted: int
    stages: int
    query_stages: int
    bias_slots: int

    def shared_bytes(self, operands: Operands) -> int:
        all_slots = operands._replace(bias_itemsize=self.bias_slots * operands.bias_itemsize)
        return ForwardConfig(*self[:-1]).shared_bytes(all_slots)


class QuantizedConfig(NamedTuple):
    """The forward kernel in 8 bits, which keeps each tile of values transposed too."""

    max_hoisted: int
    stages: int
    query_stages: int
    tile_queries: int = 128
    tile_keys: int = 128
    overlaps_values: bool = False

    def shared_bytes(self, operands: Operands) -> int:
        qk = ceil_div(operands.qk_width, 128)
        rows = (self.query_stages * qk + 1) * 128 + self.stages * (128 * (qk + 1) + operands.v_width + 8)
        return _with_the_rest(
            self, operands, rows, 8 * self.max_hoisted * _hoisted_length(128) + 256 * self.query_stages + 48
        )


class LatentConfig(NamedTuple):
    """The forward kernel for values that are part of their keys. `Operands.v_width` is a warpgroup's half of them."""

    tile_queries: int = 1
    tile_heads: int = LATENT_HEADS
    tile_keys: int = 64
    overlaps_values: bool = False
    max_hoisted: int = 0
    stages: int = 2
    query_stages: int = 1

    def shared_bytes(self, operands: Operands) -> int:
        rows = (self.tile_heads + self.stages * self.tile_keys) * ceil_div(operands.qk_width, 64)
        return _with_the_rest(self, operands, rows + 80, 0)  # for the weights that the warpgroups share


class BackwardConfig(NamedTuple):
    tile_queries: int
    tile_keys: int
    max_hoisted: int
    stages: int = 2
    blocks: int = 1  # if several, each has one consumer warpgroup

    def sum_width(self, qk_width: int) -> int:
        """Returns the columns of a tile of queries, and of a sum of dQ. Warpgroups that halve those need them even."""
        is_halved = self.tile_queries == 64 and self.blocks == 1
        return 128 * ceil_div(qk_width, 128) if is_halved else 64 * ceil_div(qk_width, 64)

    def shared_bytes(self, operands: Operands) -> int:
        warps, qk = warps_of(self), self.sum_width(operands.qk_width) // 64
        shares_rows = 16 * warps > self.tile_keys
        v = 2 * ceil_div(operands.v_width, 128) if shares_rows else ceil_div(operands.v_width, 64)
        exchange = 2 * (self.tile_keys if operands.sums_queries or shares_rows else 8) * ceil_div(self.tile_queries, 64)
        is_cramped = qk > 2 if shares_rows else warps == 4 and not operands.sums_queries
        staging = 16 * warps * (1 if is_cramped else max(qk, 2))
        rows = (self.tile_keys + self.stages * self.tile_queries) * (qk + v) + exchange + staging
        floats = self.stages * 2 * max(self.tile_queries, 64)
        return _with_the_rest(
            self, operands, rows, floats + warps * self.max_hoisted * _hoisted_length(self.tile_queries)
        )


CROWDED = BackwardConfig(48, 128, max_hoisted=0)  # the tallest tile beside which dK and dV of 192 and 128 fit


class HeadsConfig(NamedTuple):
    """The backward kernel, with blocks that own whole heads."""

    tile_queries: int
    max_hoisted: int
    stages: int = 2
    tile_keys: int = 128

    def shared_bytes(self, operands: Operands) -> int:
        qk, v, groups = (
            1 if self.tile_queries > 64 else 2,
            ceil_div(operands.v_width, 64),
            ceil_div(self.tile_queries, 64),
        )
        rows = (self.tile_keys + self.stages * self.tile_queries) * (qk + v)
        floats = self.stages * 128 * groups + 8 * self.max_hoisted * _hoisted_length(self.tile_queries)
        return _with_the_rest(self, operands, rows + (2 * groups + 1) * self.tile_keys, floats)


class QueryConfig(NamedTuple):
    tile_keys: int
    max_hoisted: int
    value_stages: int = 2
    stages: int = 2
    tile_queries: int = 128
    blocks: int = 1

    def shared_bytes(self, operands: Operands) -> int:
        qk, v = ceil_div(operands.qk_width, 64), ceil_div(operands.v_width, 64)
        rows = self.tile_queries * (qk + v) + self.tile_keys * (self.stages * qk + self.value_stages * v)
        return _with_the_rest(self, operands, rows, 8 * self.max_hoisted * _hoisted_length(self.tile_keys))


Config = (
    ForwardConfig | ResidentBiasConfig | QuantizedConfig | LatentConfig | BackwardConfig | HeadsConfig | QueryConfig
)


def heads_of(config: Config) -> int:
    return getattr(config, "tile_heads", 1)


def blocks_of(config: Config) -> int:
    return getattr(config, "blocks", 1)


def warps_of(config: Config) -> int:
    """Returns the number of warps that compute, which are all but the first four."""
    if keys_are_outer(config) or isinstance(config, LatentConfig):
        return 8 if blocks_of(config) == 1 else 4
    return config.tile_queries * heads_of(config) // 16


def consumers_of(config: Config) -> int:
    return 32 * warps_of(config)


def resident_blocks(config: Config, operands: Operands) -> int:
    """Returns how many blocks a multiprocessor holds. It takes 1 KiB of shared memory for each."""
    return min(blocks_of(config), (MAX_SHARED_BYTES + 1024) // (config.shared_bytes(operands) + 1024))


def keys_are_outer(config: Config) -> bool:
    return isinstance(config, BackwardConfig | HeadsConfig)


def _hoisted_length(columns: int) -> int:
    return ceil_div(columns + 15, 32) * 32


def _with_the_rest(config: Config, operands: Operands, tile_rows: int, floats: int) -> int:
    """Returns the size of a kernel's `Shared`, which asserts that this is enough."""
    bias = config.tile_queries * heads_of(config) * config.tile_keys * operands.bias_itemsize
    return ceil_div(tile_rows * _ROW_BYTES + bias + 4 * floats + _SMALL_BYTES, 1024) * 1024


@functools.lru_cache(maxsize=1024)
def forward_configs(operands: Operands, program: Program) -> list[ForwardConfig]:
    """Returns the forward kernel's configurations, likeliest first. Some may not fit."""
    logit = exponent_of(program, operands.positive_scale).logit
    (logit,), found = hoist([logit], (Axis.KEY, Axis.DIAGONAL), _MAX_HOISTED)
    hoisted = len(found)
    narrow = [
        ForwardConfig(128, 64, True, hoisted, query_stages=1),
        ForwardConfig(128, 64, False, hoisted, query_stages=1),
    ]
    if operands.v_width > 128:  # the output takes half of the registers
        return narrow
    usual = [ForwardConfig(128, 128, True, hoisted, query_stages=stages) for stages in (2, 1)]
    usual += [ForwardConfig(128, 128, False, hoisted), *narrow]
    if max(operands.qk_width, operands.v_width) > 64:
        return usual
    # Exponentials take as long as products here. A third warpgroup hides them, but leaves no registers for loads.
    tall = ForwardConfig(192, 128, False, hoisted)
    return [*usual, tall] if any(map(loads_by_position, (logit, program.visible))) else [tall, *usual]


def quantized_configs(operands: Operands, program: Program) -> list[QuantizedConfig]:
    hoisted = forward_configs(operands, program)[0].max_hoisted
    return [QuantizedConfig(hoisted, *stages) for stages in ((3, 2), (2, 2), (2, 1))]


@functools.lru_cache(maxsize=1024)
def backward_configs(operands: Operands, program: Program) -> list[BackwardConfig]:
    hoisted = _count_hoisted(program, Axis.QUERY)
    width = max(operands.qk_width, operands.v_width)
    if width > 128:
        return [BackwardConfig(64, 64, max_hoisted=0)]
    depths = (2, 3) if operands.sums_queries else (3, 2)  # see `finish_without_queries`
    heights = (128, 64) if width <= 64 else (64,)
    configs = [BackwardConfig(height, 128, hoisted, stages) for height in heights for stages in depths]
    return [*configs, BackwardConfig(64, 128, max_hoisted=0)] if hoisted and operands.bias_itemsize else configs


def query_configs(operands: Operands, program: Program) -> list[QueryConfig]:
    hoisted = _count_hoisted(program, Axis.KEY)
    narrow = [QueryConfig(64, hoisted), QueryConfig(64, max_hoisted=0, value_stages=1)]
    return [QueryConfig(128, hoisted), *narrow] if operands.qk_width <= 128 else narrow


def _count_hoisted(program: Program, columns: Axis) -> int:
    return len(hoist([program.score], (columns, Axis.DIAGONAL), _MAX_HOISTED)[1])


def bias_itemsize(program: Program, width: int) -> int:
    """Returns the element size of a staged bias matrix, or 0. Wider heads leave no room for a bias."""
    bias = bias_matrix_of(program)
    return 0 if bias is None or width > 128 else program.layouts[bias.value[0]].dtype.itemsize


@functools.lru_cache(maxsize=1024)
def size_of(program: Program) -> int:
    """Returns the size of both mods, in simple operations. A kernel unrolls them for 64 scores, several times over."""
    operations = varying_operations(program.score, program.visible, program.poisoned)
    return sum(1 if node.value == PROVEN else _COSTS.get(node.op, 1) for node in operations)


def varying_operations(*roots: Node) -> list[Node]:
    """Returns the operations that are done again for each score."""
    return [x for x in walk(*roots) if x.args and x.op != "cast" and x.reads & (Axis.POSITION | Axis.SCORE)]


def loads_by_position(root: Node) -> bool:
    return any(node.op == "load" and node.reads & (Axis.POSITION | Axis.SCORE) for node in walk(root))
