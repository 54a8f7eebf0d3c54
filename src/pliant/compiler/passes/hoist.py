"""Hoists the subexpressions of a score that vary only by row, column or diagonal out of the per-score code."""

import math
from collections.abc import Collection, Sequence

import torch

from ..ir.graph import Axis, Node, named_input, walk, where

_LINES = Axis.QUERY, Axis.KEY, Axis.DIAGONAL
_WORTH_SHARING = 8  # operations, if none is a load


def hoist(roots: Sequence[Node], directions: Collection[Axis], most: int) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """Returns `roots` rewritten to read the inputs `hoisted[i]`, and the float32 graph of each such input."""
    hoisted: list[Node] = []
    replaced: dict[Node, Node] = {}

    def operand(node: Node, user: Node) -> Node:
        if _direction(node) in directions and _direction(node) != _direction(user) and _is_worth_sharing(node):
            if node not in hoisted and len(hoisted) < most:
                hoisted.append(node)
            if node in hoisted:
                return named_input(f"hoisted[{hoisted.index(node)}]", node.dtype)
        return replaced[node]

    for node in walk(*roots):
        replaced[node] = node.with_args(operand(arg, node) for arg in node.args)
    return tuple(replaced[root] for root in roots), tuple(hoisted)


def with_poison_as_terms(score: Node, directions: Collection[Axis] = _LINES) -> Node:
    """Rewrites `where(poison, NaN, x)` as `x + where(poison, NaN, 0)`, if the second term can be hoisted.

    The gradients change only in rows that are NaN.
    """
    if score.op != "where" or score.args[1].op != "const" or not math.isnan(score.args[1].value):
        return score
    poison, nan, rest = score.args
    if _direction(poison) in directions:
        return _plus(with_poison_as_terms(rest, directions), where(poison, nan, 0))
    if poison.op != "or":
        return score
    inner = with_poison_as_terms(where(poison.args[0], nan, rest), directions)
    return with_poison_as_terms(where(poison.args[1], nan, inner), directions)


def _plus(total: Node, term: Node) -> Node:
    """Adds `term` to `total`, next to an addend that varies along the same axis if there is one."""
    if total.op == "add":
        for alike, other in total.args, total.args[::-1]:
            if _direction(alike) == _direction(term):
                return other + (alike + term)
    return total + term


def _direction(node: Node) -> Axis:
    return node.reads & ~(Axis.BATCH | Axis.HEAD)


def _is_worth_sharing(node: Node) -> bool:
    varying = [part for part in walk(node) if part.args and part.reads & Axis.POSITION]
    return node.dtype == torch.float32 and (
        len(varying) >= _WORTH_SHARING or any(part.op == "load" for part in varying)
    )
