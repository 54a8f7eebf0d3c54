"""Range analysis: bounds every integer and bool in a graph by Python numbers."""

import weakref
from collections.abc import Mapping, Sequence

import torch

from ..ir import intervals
from ..ir.graph import BATCH, DIAGONAL, HEAD, KEY, QUERY, Node, walk
from ..ir.intervals import Interval, everything
from ..ir.ops import OPS
from ..limits import MAX_LENGTH

_STRUCTURAL_RULES: dict[str, intervals.Rule] = {"cast": intervals.converted, "fit": intervals.fitted}
_universal: weakref.WeakKeyDictionary[Node, Interval] = weakref.WeakKeyDictionary()


def propagate(node: Node, operands: Sequence[Interval]) -> Interval:
    """Returns the interval of an inner node, given those of its operands."""
    if node.op == "load":
        return everything(node.value[1])
    rule = _STRUCTURAL_RULES.get(node.op) or OPS[node.op].bounds
    return rule(node, *operands)


def index_ranges(batch: int, heads: int, q_len: int, kv_len: int) -> dict[Node, Interval]:
    sizes = {BATCH: batch, HEAD: heads, QUERY: q_len, KEY: kv_len}
    known = {axis: Interval(0, max(size, 1) - 1) for axis, size in sizes.items()}
    return known | {DIAGONAL: Interval(-known[KEY].high, known[QUERY].high)}


_ANY_CALL = index_ranges(MAX_LENGTH, MAX_LENGTH, MAX_LENGTH, MAX_LENGTH)


def _range(node: Node, operands: Sequence[Interval], leaves: Mapping[Node, Interval]) -> Interval:
    if node.op == "const":
        return Interval(node.value, node.value)
    if node.op != "load" and any(x.dtype.is_floating_point for x in (node, *node.args)):
        return everything(node.dtype)  # Python's floats do not round as the graph's do
    if node.args or node.op == "load":
        return propagate(node, operands)
    return leaves.get(node) or (
        Interval(1, everything(torch.int64).high) if node.op == "size" else everything(node.dtype)
    )


def ranges(order: Sequence[Node], leaves: Mapping[Node, Interval]) -> dict[Node, Interval]:
    """Returns the range of each node of a `walk`, given those of some leaves."""
    known: dict[Node, Interval] = {}
    for node in order:
        known[node] = _range(node, [known[arg] for arg in node.args], leaves)
    return known


def universal_range(root: Node) -> Interval:
    """Returns the range of a node over every possible call."""
    if root not in _universal:
        for node in [root] if all(arg in _universal for arg in root.args) else walk(root):
            _universal[node] = _range(node, [_universal[arg] for arg in node.args], _ANY_CALL)
    return _universal[root]
