"""Estimates on the host how much of a mask is live, under other tiles and other orders of the tokens.

The blocks lie on the device, and to count them there would take a synchronisation. So this asks the mod about a few
queries, as far as positions decide it, and about how it indexes its tables. An estimate only chooses kernels, and
never changes a result.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.ir.evaluator import Evaluator
from ..compiler.ir.graph import FALSE, Axis, Node, Number, walk
from ..compiler.ir.program import Program
from ..compiler.passes.positions import position_part, table_indices
from .tile_map import Pair
from .token_order import PATCH, TokenOrder, candidate_orders

USUAL_TILE = 2 * PATCH, 2 * PATCH
MAX_LENGTH = 2**18  # beyond which the planes of small tiles would take megabytes

_TILES = USUAL_TILE, (2 * PATCH, PATCH), (PATCH, 2 * PATCH), (PATCH, PATCH)
_SAMPLES = 0.29, 0.53, 0.82  # where the queries lie that stand for all, as shares of the length
_LEAST_GAIN = 0.85  # of the live scores, for anything but the usual tiles to be worth a thought
_LONG_ROW = 2048  # keys, beside which the edges of a row are too little to matter
_CPU = torch.device("cpu")


class TileCount(NamedTuple):
    order: TokenOrder | None
    tile: Pair
    live: float  # the scores in live tiles, as a share of all in the matrix
    reads_tables: bool = False  # whether what the tiles skip depends on the mask's captures


def count_tiles(program: Program, parameters: Sequence[Number], lengths: Pair) -> tuple[TileCount, ...]:
    """Returns counts for the given order, usual tiles first, and for the best other order.

    If nothing would gain, there are none.
    """
    if program.poisoned is not FALSE or max(lengths) > MAX_LENGTH:
        return ()
    visible, indices = position_part(program.visible), table_indices(program.visible)
    if indices and (counts := _table_counts(indices, _only_those_read(parameters, *indices))):
        return counts
    return _counts(visible, _only_those_read(parameters, visible), lengths) if visible.reads & Axis.POSITION else ()


def _only_those_read(parameters: Sequence[Number], *roots: Node) -> tuple[Number, ...]:
    read = _parameters_of(roots)
    return tuple([x if i in read else 0 for i, x in enumerate(parameters)])


@functools.lru_cache(maxsize=1024)
def _parameters_of(roots: tuple[Node, ...]) -> frozenset[int]:
    return frozenset(node.value for node in walk(*roots) if node.op == "parameter")


@functools.lru_cache(maxsize=1024)
def _table_counts(indices: tuple[Node, ...], parameters: tuple[Number, ...]) -> tuple[TileCount, ...]:
    """Returns counts if the tables have an element for each small tile, but not for each usual one.

    They are taken to be sparse, so that half of a tile that spans two elements is hidden.
    """
    with _CPU:
        places, zero = torch.arange(4 * PATCH), torch.tensor(0)
        evaluate = Evaluator({"b": zero, "h": zero, "q": places[:, None], "kv": places}, (), parameters, _CPU)
        grid = torch.stack([evaluate(index).long().expand(4 * PATCH, 4 * PATCH) for index in indices])

    def is_constant(tile: Pair) -> bool:
        tiles = grid.unflatten(2, (-1, tile[1])).unflatten(1, (-1, tile[0]))
        return bool((tiles == tiles[:, :, :1, :, :1]).all())

    if not is_constant((PATCH, PATCH)) or is_constant(USUAL_TILE):
        return ()
    halves = [1 if is_constant(tile) else 0.5 for tile in _TILES[1:3]]
    shares = 1, halves[1], halves[0], halves[0] * halves[1]
    return tuple(TileCount(None, tile, share, reads_tables=True) for tile, share in zip(_TILES, shares, strict=True))


@functools.lru_cache(maxsize=1024)
def _counts(visible: Node, parameters: tuple[Number, ...], lengths: Pair) -> tuple[TileCount, ...]:
    with _CPU:
        orders = list(candidate_orders(visible, parameters, lengths[0])) if lengths[0] == lengths[1] else []
        middle = torch.tensor(lengths[0] // 2)
        if not orders and _seen(visible, parameters, middle, torch.arange(lengths[1])).sum() > _LONG_ROW:
            return ()
        given, *others = (_counts_under(order, visible, parameters, lengths) for order in (None, *orders))
    counts = *given, *min(others, key=lambda counts: sum(x.live for x in counts), default=())
    return counts if min(x.live for x in counts) < _LEAST_GAIN * given[0].live else ()


def _counts_under(
    order: TokenOrder | None, visible: Node, parameters: Sequence[Number], lengths: Pair
) -> list[TileCount]:
    queries, keys = [_in_pairs(order, length) for length in lengths]
    samples = [int((queries == int(share * lengths[0])).nonzero()[0, 0]) for share in _SAMPLES]
    width = 8 if order is None else order.grid.patch_width
    corners = queries[samples][:, :, [0, width - 1, PATCH - width, PATCH - 1]]
    seen = _seen(visible, parameters, corners.view(-1, 1), keys.view(-1))
    live = seen.view(len(samples), 2, 4, -1, 2, PATCH).any(5).any(2)
    padding = queries.numel() * keys.numel() / (lengths[0] * lengths[1])

    def share_of(tile: Pair) -> float:
        joined = [dimension for dimension, side in zip((1, 3), tile, strict=True) if side > PATCH]
        return float((live.any(joined) if joined else live).float().mean()) * padding

    return [TileCount(order, tile, float(f"{share_of(tile):.2g}")) for tile in _TILES]


def _in_pairs(order: TokenOrder | None, length: int) -> Tensor:
    """Returns the tokens as `[pairs, 2, PATCH]`, with -1 in the gaps."""
    if order is not None:
        return order.tokens(_CPU)[: order.padded_length].view(-1, 2, PATCH)
    return torch.nn.functional.pad(torch.arange(length), (0, -length % (2 * PATCH)), value=-1).view(-1, 2, PATCH)


def _seen(visible: Node, parameters: Sequence[Number], queries: Tensor, keys: Tensor) -> Tensor:
    positions = {"q": queries.clamp(min=0).long(), "kv": keys.clamp(min=0).long()}
    return Evaluator(positions, (), parameters, _CPU)(visible) & (queries >= 0) & (keys >= 0)
