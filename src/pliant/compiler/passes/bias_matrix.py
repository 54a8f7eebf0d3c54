"""Finds the matrix that a score reads, such as `bias[h, q, kv]`, so that a kernel can fetch it a tile at a time."""

import functools

import torch

from ..ir.graph import KEY, Axis, Node, const, walk
from ..ir.program import Program

_DTYPES = torch.float32, torch.bfloat16, torch.float16


@functools.lru_cache(maxsize=1024)
def bias_matrix_of(program: Program) -> Node | None:
    """Returns the first load whose row depends on the query and whose elements are contiguous along the keys."""
    for node in walk(program.score):
        if node.op == "load" and node.args and _uncast(node.args[-1]) is KEY:
            layout, row = program.layouts[node.value[0]], start_of_row(node)
            is_by_query = row.reads & (Axis.POSITION | Axis.SCORE) == Axis.QUERY
            if is_by_query and layout.unit_stride and layout.dtype in _DTYPES:
                return node
    return None


def start_of_row(bias: Node) -> Node:
    return bias.with_args((*bias.args[:-1], const(0, bias.args[-1].dtype)))


def _uncast(index: Node) -> Node:
    """Strips integer casts. Only `narrow` adds them to an index, and they keep its value."""
    while index.op == "cast" and index.dtype in (torch.int32, torch.int64):
        index = index.args[0]
    return index
