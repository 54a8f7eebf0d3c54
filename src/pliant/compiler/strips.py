"""Finds the parts of a score that vary along one direction of a tile alone, so that a kernel can compute each once."""

import math
from collections.abc import Collection, Sequence

import torch

from .graph import Axis, Node, named_input, walk, where

_WORTH_SHARING = 8  # operations, if none is a load


def extract_strips(
    roots: Sequence[Node], directions: Collection[Axis], most: int
) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """Returns `roots` reading the inputs `strip[0]`, `strip[1]` and so on, and the float32 value of each."""
    strips: list[Node] = []
    replaced: dict[Node, Node] = {}

    def operand(node: Node, user: Node) -> Node:
        if _direction(node) in directions and _direction(node) != _direction(user) and _is_worth_sharing(node):
            if node not in strips and len(strips) < most:
                strips.append(node)
            if node in strips:
                return named_input(f"strip[{strips.index(node)}]", node.dtype)
        return replaced[node]

    for node in walk(*roots):
        replaced[node] = node.with_args(operand(arg, node) for arg in node.args)
    return tuple(replaced[root] for root in roots), tuple(strips)


def with_poison_as_terms(score: Node) -> Node:
    """`where(poison, NaN, x)` as `x + where(poison, NaN, 0)`, for each poison that can then be part of a strip.

    The gradients change only in rows that are NaN.
    """
    if score.op != "where" or score.args[1].op != "const" or not math.isnan(score.args[1].value):
        return score
    poison, nan, rest = score.args
    if _direction(poison) in (Axis.QUERY, Axis.KEY, Axis.DIAGONAL):
        return _plus(with_poison_as_terms(rest), where(poison, nan, 0))
    if poison.op != "or":
        return score
    inner = with_poison_as_terms(where(poison.args[0], nan, rest))
    return with_poison_as_terms(where(poison.args[1], nan, inner))


def _plus(total: Node, term: Node) -> Node:
    """The term joins one of its own direction, if the sum has one."""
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
