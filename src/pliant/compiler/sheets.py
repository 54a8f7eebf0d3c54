"""Finds the matrix that a score reads, such as `bias[h, q, kv]`, so that a kernel can fetch it a tile at a time."""

import functools

import torch

from .graph import KEY, Axis, Node, const, walk
from .program import Program

_DTYPES = torch.float32, torch.bfloat16, torch.float16


@functools.lru_cache(maxsize=1024)
def sheet_of(program: Program) -> Node | None:
    """The first load whose row depends on the query, and in which consecutive keys read consecutive elements."""
    for node in walk(program.score):
        if node.op == "load" and node.args and _uncast(node.args[-1]) is KEY:
            layout, row = program.layouts[node.value[0]], start_of_row(node)
            is_by_query = row.reads & (Axis.POSITION | Axis.SCORE) == Axis.QUERY
            if is_by_query and layout.unit_stride and layout.dtype in _DTYPES:
                return node
    return None


def start_of_row(sheet: Node) -> Node:
    return sheet.with_args((*sheet.args[:-1], const(0, sheet.args[-1].dtype)))


def _uncast(index: Node) -> Node:
    """Only narrowing casts an index, and that keeps its value."""
    while index.op == "cast" and index.dtype in (torch.int32, torch.int64):
        index = index.args[0]
    return index
