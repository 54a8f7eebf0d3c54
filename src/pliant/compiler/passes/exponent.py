"""Folds the softmax's scale and its change of base into a score graph, for kernels that call `exp2` on raw products.

These rewrites round differently from the mod as written, so they touch only values computed from the score or its
gradient. Arithmetic on positions, which may produce an index, stays exact.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..ir.graph import Axis, Node, const, named_input, rewrite, substitute, where
from ..ir.program import Program
from .simplify import simplified

_APPROXIMATE = Axis.SCORE | Axis.GRAD


class Exponent(NamedTuple):
    """A position's weight is `exp2(logit * factor)`. `factor` is positive, and constant throughout a call."""

    logit: Node
    factor: Node


def on_raw_scores(roots: Sequence[Node]) -> tuple[Node, ...]:
    """Rewrites `roots` so that `score` is the unscaled `q . k`, and `scale` an input. `roots[0]` gives the dtype."""
    score, scale = named_input("score", roots[0].dtype), named_input("scale", roots[0].dtype)
    return rewrite(substitute(roots, {score: score * scale}), _gather_factors)


def on_raw_tangents(tangent: Node) -> Node:
    """As `on_raw_scores`, for the score's tangent. `grad` becomes the tangent of the unscaled `q . k`."""
    grad, scale = named_input("grad", tangent.dtype), named_input("scale", tangent.dtype)
    return on_raw_scores(substitute([tangent], {grad: grad * scale}))[0]


def exponent_of(program: Program, scale_is_positive: bool) -> Exponent:
    """The change of base stays out of the logit, where it would make the lowest finite scores overflow."""
    (logit,), factor = on_raw_scores([program.score]), const(math.log2(math.e), program.score.dtype)
    if program.folds_base:
        logit, factor = _times(logit, factor), const(1, logit.dtype)
    if logit.op == "mul" and _is_positive(logit.args[1], scale_is_positive):
        return Exponent(logit.args[0], simplified(logit.args[1] * factor))
    return Exponent(logit, factor)


def _is_invariant(node: Node) -> bool:
    return not node.reads


def _split(node: Node) -> tuple[Node, Node]:
    """Splits a node into a varying value and a loop-invariant factor."""
    if node.op == "mul" and node.reads & _APPROXIMATE and _is_invariant(node.args[1]):
        return node.args[0], node.args[1]
    return node, const(1, node.dtype)


def _gather_factors(node: Node) -> Node:
    """Groups the invariant factors of a product, so that each score needs only one multiplication."""
    if node.op not in ("mul", "div") or not node.dtype.is_floating_point or not node.reads & _APPROXIMATE:
        return node
    a, b = node.args
    if node.op == "div":
        return _gather_factors(a * simplified(1 / b)) if _is_invariant(b) else node
    if _is_invariant(a):
        a, b = b, a
    a, factor = _split(a)
    if not _is_invariant(b):
        varying, b = _split(b)
        a = a * varying
    return simplified(a * simplified(factor * b))


def _times(node: Node, factor: Node, depth: int = 4) -> Node:
    """Distributes `factor` over sums and `where`, whose terms usually have a constant factor to fold it into."""
    if depth and node.reads & Axis.SCORE and node.op in ("add", "sub"):
        return node.with_args(_times(arg, factor, depth - 1) for arg in node.args)
    if depth and node.reads & Axis.SCORE and node.op == "where":
        return where(node.args[0], *(_times(arg, factor, depth - 1) for arg in node.args[1:]))
    if node.op == "mul":
        varying, steady = sorted(node.args, key=lambda arg: -(arg.reads & (Axis.POSITION | Axis.SCORE)).value)
        return varying * simplified(steady * factor)
    return simplified(node * factor)


def _is_positive(node: Node, scale_is_positive: bool) -> bool:
    if node.op == "mul":
        return all(_is_positive(arg, scale_is_positive) for arg in node.args)
    return 0 < node.value < math.inf if node.op == "const" else node.value == "scale" and scale_is_positive
