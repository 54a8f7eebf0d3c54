"""Reverse-mode differentiation of a score mod, with respect to the raw score and to each load from a capture."""

from collections.abc import Collection
from typing import NamedTuple

from ..ir.graph import Node, cast, const, named_input, walk, where
from ..ir.ops import OPS
from .simplify import simplify


class Scatter(NamedTuple):
    """Each visible position adds `amount` to the gradient of the element that `load` reads there."""

    load: Node
    amount: Node

    @property
    def slot(self) -> int:
        return self.load.value[0]


class Derivative(NamedTuple):
    """The gradients of the raw score and of captures, as graphs over `grad`, the modified score's gradient."""

    score: Node
    scatters: tuple[Scatter, ...]


def differentiate(score: Node, trained: Collection[int]) -> Derivative:
    order = walk(score)
    adjoints = {score: named_input("grad", score.dtype)}
    for node in reversed(order):
        if node in adjoints:
            for arg, share in zip(node.args, _shares(node, adjoints[node]), strict=False):
                if share is not None and arg.dtype.is_floating_point:
                    adjoints[arg] = adjoints[arg] + share if arg in adjoints else share
    loads = [node for node in order if node.op == "load" and node.value[0] in trained and node in adjoints]
    by_score = adjoints.get(named_input("score", score.dtype), const(0, score.dtype))
    by_score, *amounts = simplify([by_score, *(adjoints[load] for load in loads)])
    return Derivative(by_score, tuple(map(Scatter, loads, amounts)))


def _is_selected(node: Node) -> bool:
    return node.op == "where" and node.args[2].is_const(0)


def _only_if(taken: Node, share: Node) -> Node:
    """Zeroes `share` where `taken` is false. Nested conditions are merged into one `where`."""
    return where(taken & share.args[0], share.args[1], 0) if _is_selected(share) else where(taken, share, 0)


def _shares(node: Node, adjoint: Node) -> tuple[Node | None, ...]:
    if _is_selected(adjoint):
        # The `where` stays outermost, so that a NaN or an infinity in a branch not taken is never multiplied by zero.
        taken, inner, _ = adjoint.args
        return tuple(None if share is None else _only_if(taken, share) for share in _shares(node, inner))
    if node.op in ("cast", "fit"):
        return (cast(adjoint, node.args[0].dtype),)
    rule = OPS[node.op].derivative if node.op in OPS else None
    return () if rule is None else rule(adjoint, node, *node.args)
