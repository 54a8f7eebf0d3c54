"""Narrows index arithmetic from int64 to int32 where its range allows, and marks safe operations as `PROVEN`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..ir.graph import DIVISIONS, PROVEN, Node, cast, is_integer, walk
from ..ir.intervals import Interval
from .simplify import simplified

_RING_OPS = frozenset({"add", "sub", "mul", "neg"})


class Widths(NamedTuple):
    """The range facts that narrowing uses. They change only when a value crosses 2**31 or zero."""

    small: frozenset[Node]
    unsigned_divisions: frozenset[Node]


def widths(ranges: Mapping[Node, Interval]) -> Widths:
    integers = [node for node in ranges if is_integer(node.dtype)]
    small = (n for n in integers if n.dtype == torch.int64 and -(2**31) < ranges[n].low <= ranges[n].high < 2**31)
    unsigned = (n for n in integers if n.op in DIVISIONS and all(ranges[arg].low >= 0 for arg in n.args))
    return Widths(frozenset(small), frozenset(unsigned))


def narrow(roots: Sequence[Node], known: Widths) -> tuple[Node, ...]:
    narrowed: dict[Node, Node] = {}
    for node in walk(*roots):
        narrowed[node] = _narrowed(node, [narrowed[arg] for arg in node.args], known)
    return tuple(narrowed[root] for root in roots)


def _narrowed(node: Node, args: list[Node], known: Widths) -> Node:
    """Returns a node of equal value, which may be int32 where `node` is int64."""
    if node.op == "load":
        return node.with_args(args)
    wide = [x for x in (node, *node.args) if x.dtype == torch.int64]
    is_narrow = bool(wide) and known.small.issuperset(wide)

    def width(x: Node) -> torch.dtype:
        return torch.int32 if is_narrow and x.dtype == torch.int64 else x.dtype

    if not args:
        return simplified(cast(node, width(node)))
    args = [simplified(cast(new, width(old))) for new, old in zip(args, node.args, strict=True)]
    if node.op == "cast":
        return simplified(cast(args[0], width(node)))
    proven = (is_narrow and node.op in _RING_OPS) or node in known.unsigned_divisions
    return Node(node.op, width(node), tuple(args), PROVEN if proven else node.value)
