"""Finds the parts of mods that are the same in every batch entry, or in every head, so that each is evaluated once."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import torch

from ..ir.graph import INDEX_NAMES, Axis, Node, const, named_input, walk
from ..ir.program import Layout, Program
from .hoist import with_poison_as_terms

_MAX_INVARIANTS = 4  # each takes a kernel's registers for a whole tile
_MATRICES = Axis.QUERY | Axis.KEY, Axis.QUERY | Axis.DIAGONAL, Axis.KEY | Axis.DIAGONAL, Axis.POSITION


def is_invariant(node: Node, axis: Axis) -> bool:
    return not node.reads & (axis | Axis.SCORE | Axis.GRAD)


def is_matrix(node: Node) -> bool:
    """Whether it varies with the position in a way that no row, column or diagonal could hold."""
    return node.reads & Axis.POSITION in _MATRICES


def invariants(roots: Sequence[Node], axis: Axis) -> list[Node]:
    """Returns the largest parts that load by position and do not read `axis`."""
    operands = [x for node in walk(*roots) if not is_invariant(node, axis) for x in node.args]
    loads = lambda part: any(node.op == "load" and node.reads & Axis.POSITION for node in walk(part))
    return [x for x in dict.fromkeys([*roots, *operands]) if is_invariant(x, axis) and loads(x)][:_MAX_INVARIANTS]


@functools.lru_cache(maxsize=1024)
def with_bias_captured(program: Program, axis: Axis) -> tuple[Program, Node] | None:
    """Returns a program that reads its invariant bias from one more capture, and that bias, if it is a matrix.

    The capture is `[batch, heads, queries, keys]`, with size 1 where the bias does not read the batch or the heads.
    """
    terms = _terms(with_poison_as_terms(program.score, _MATRICES))
    shared = [x for x in terms if is_invariant(x, axis) and is_matrix(x) and any(y.op == "load" for y in walk(x))]
    if not shared or len(shared) == len(terms) or program.score.dtype != torch.float32:
        return None
    bias = functools.reduce(operator.add, shared)
    dtype = bias.value[1] if bias.op == "load" else torch.float32
    b, h, q, kv = map(named_input, INDEX_NAMES)
    indices = *[x if x.reads & bias.reads else const(0, x.dtype) for x in (b, h)], q, kv
    load = Node("load", torch.float32, indices, (len(program.layouts), dtype))
    score = functools.reduce(operator.add, [x for x in terms if x not in shared]) + load
    return dataclasses.replace(program, score=score, layouts=(*program.layouts, Layout(dtype, 4, True, False))), bias


def _terms(node: Node) -> list[Node]:
    terms: list[Node] = []
    left = [node]
    while left and len(terms) < 16:  # a sum whose operands are shared could have exponentially many
        node = left.pop()
        if node.op == "add" and node.reads & Axis.SCORE:
            left += node.args[::-1]
        else:
            terms.append(node)
    return terms + left
