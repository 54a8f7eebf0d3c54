"""Bounds a mask over whole blocks of positions, so that most blocks are decided without being evaluated.

A term is a subexpression that depends on the query index or on the key index, not both. Its minimum and maximum in
each block are found exactly, in time linear in the length. Interval arithmetic combines those for each pair of blocks.
"""

import functools
import operator
from typing import NamedTuple

import torch

from ..ir.graph import BATCH, DIAGONAL, HEAD, KEY, QUERY, Axis, Node, apply, cast, const, named_input, walk, where
from ..ir.intervals import Interval, end_type
from ..ir.program import Program
from .bounds import propagate
from .positions import reads_both_sides
from .simplify import simplify

SPANS = ("q_first", "q_last", "kv_first", "kv_last")


class BlockBounds(NamedTuple):
    """Graphs that classify a block. `q` and `kv` are block indices, and `SPANS` are its first and last positions.

    They read two more captures for each term, after the program's own: its minima, then its maxima, `[B, H, blocks]`.
    """

    terms: tuple[Node, ...]
    always: Node  # every position is visible and not poisoned
    ever: Node  # some position may be visible


@functools.lru_cache(maxsize=256)
def block_bounds(program: Program) -> BlockBounds:
    terms: list[Node] = []
    q_first, q_last, kv_first, kv_last = map(named_input, SPANS)
    known = {
        QUERY: Interval(q_first, q_last),
        KEY: Interval(kv_first, kv_last),
        DIAGONAL: Interval(q_first - kv_last, q_last - kv_first),
    }

    def bounds(node: Node) -> Interval:
        if node.op == "cast" and node.args[0] in (QUERY, KEY) and node.dtype == torch.int32:
            return known[node.args[0]]
        if node not in known:
            known[node] = _term_bounds(node, terms, len(program.layouts))
        return known[node]

    for node in walk(program.visible, program.poisoned):
        if node not in known and reads_both_sides(node):
            ends = propagate(node, [] if node.op == "load" else [bounds(arg) for arg in node.args])
            known[node] = Interval(*(x if isinstance(x, Node) else const(x, end_type(node.dtype)) for x in ends))
            if node.op == "load":
                known[node] = _load_bounds(node, [bounds(index) for index in node.args], known[node])
    visible, poisoned = bounds(program.visible), bounds(program.poisoned)
    always, ever = simplify([visible.low & ~poisoned.high, visible.high])
    return BlockBounds(tuple(terms), always, ever)


def _load_bounds(load: Node, indices: list[Interval], unknown: Interval) -> Interval:
    """A block that reads one element of a table, as in `chosen[q // 64, kv // 64]`, has that element as its bounds."""
    is_one = functools.reduce(operator.and_, (apply("eq", x.low, x.high) for x in indices))
    safe = (cast(where(is_one, x.low, 0), index.dtype) for x, index in zip(indices, load.args, strict=True))
    element = cast(load.with_args(safe), end_type(load.dtype))
    return Interval(where(is_one, element, unknown.low), where(is_one, element, unknown.high))


def _term_bounds(node: Node, terms: list[Node], first_slot: int) -> Interval:
    if not node.reads & Axis.POSITION:
        point = cast(node, end_type(node.dtype))
        return Interval(point, point)
    slot, block = first_slot + 2 * len(terms), QUERY if node.reads & Axis.QUERY else KEY
    terms.append(node)
    loads = (Node("load", node.dtype, (BATCH, HEAD, block), (slot + end, node.dtype)) for end in range(2))
    return Interval(*(cast(load, end_type(node.dtype)) for load in loads))
