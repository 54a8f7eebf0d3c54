"""The part of a mask that positions alone decide, and mods that are given their positions in another order."""

import functools
from collections.abc import Sequence

import torch

from ..ir.graph import DIAGONAL, KEY, PROVEN, QUERY, TRUE, Axis, Node, apply, cast, substitute, walk
from .simplify import simplified

_OF_CAPTURES = "load", "size", "stride"


def reads_both_sides(node: Node) -> bool:
    return node.reads & Axis.POSITION not in (Axis.NONE, Axis.QUERY, Axis.KEY)


@functools.lru_cache(maxsize=1024)
def table_indices(visible: Node) -> tuple[Node, ...]:
    """Returns the indices by which a mask reads tables of both a query and a key, unless any reads a capture."""
    loads = [node for node in walk(visible) if node.op == "load" and reads_both_sides(node)]
    indices = tuple(index for load in loads for index in load.args if index.reads & Axis.POSITION)
    return () if any(node.op in _OF_CAPTURES for node in walk(*indices)) else indices


@functools.lru_cache(maxsize=1024)
def position_part(visible: Node) -> Node:
    """Returns a mask that shows all that `visible` does, and reads nothing but positions and numbers."""
    parts: dict[Node, Node | None] = {}  # None for a node that reads anything else
    for node in walk(visible):
        args = [parts[arg] for arg in node.args]
        if node.op in ("and", "or") and node.dtype == torch.bool and args != list(node.args):
            parts[node] = simplified(node.with_args(TRUE if arg is None else arg for arg in args))
        else:
            is_plain = node.op not in _OF_CAPTURES and not node.reads & (Axis.BATCH | Axis.HEAD)
            parts[node] = node if is_plain and args == list(node.args) else None
    part = parts[visible]
    return TRUE if part is None else part


def in_order(roots: Sequence[Node], slot: int) -> tuple[Node, tuple[Node, ...]]:
    """Rewrites `roots` for kernels whose `q` and `kv` index a table of tokens, which is the capture in `slot`.

    A negative entry is a gap. Returns whether both tokens exist, and the new roots.
    """
    entries = [Node("load", torch.int32, (cast(x, torch.int32),), (slot, torch.int32)) for x in (QUERY, KEY)]
    query, key = (apply("maximum", entry, 0) for entry in entries)
    tokens = {QUERY: query, KEY: key, DIAGONAL: Node("sub", torch.int32, (query, key), PROVEN)}
    exist = (entries[0] >= 0) & (entries[1] >= 0)
    return exist, substitute(roots, {position: cast(token, torch.int64) for position, token in tokens.items()})
