"""Constant folding and algebraic rewrites that preserve every value exactly, including NaN and integer overflow."""

from collections.abc import Callable, Sequence

import torch

from ..ir.evaluator import fold
from ..ir.graph import COMPARISONS, FALSE, TRUE, Node, apply, cast, const, is_integer, rewrite
from .bounds import universal_range

_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor", "eq", "ne", "minimum", "maximum"})
_MAX_UNROLLED_POWER = 3  # PyTorch multiplies these out too


def simplify(roots: Sequence[Node]) -> tuple[Node, ...]:
    return rewrite(roots, simplified)


def simplified(node: Node) -> Node:
    """Simplifies one node whose operands are already simplified."""
    if not node.args or node.op == "load":
        return node
    if all(arg.op == "const" for arg in node.args):
        return fold(node)
    if not node.dtype.is_floating_point:
        low, high = universal_range(node)
        if low == high:
            return const(low, node.dtype)
    if node.op in _COMMUTATIVE and node.args[0].op == "const":
        node = node.with_args(reversed(node.args))
    result = _RULES[node.op](node, *node.args) if node.op in _RULES else None
    return node if result is None else result


def _add(node: Node, a: Node, b: Node) -> Node | None:
    return a if b.is_const(0) and is_integer(node.dtype) else None  # -0.0 + 0.0 is 0.0


def _sub(node: Node, a: Node, b: Node) -> Node | None:
    return const(0, node.dtype) if a is b and is_integer(node.dtype) else _add(node, a, b)


def _by_one(node: Node, a: Node, b: Node) -> Node | None:
    return a if b.is_const(1) else None


def _pow(node: Node, base: Node, exponent: Node) -> Node | None:
    if exponent.op != "const" or exponent.value not in range(_MAX_UNROLLED_POWER + 1):
        return None
    product = const(1, node.dtype)
    for _ in range(int(exponent.value)):
        product = simplified(product * base)
    return product


def _and_or(node: Node, a: Node, b: Node) -> Node | None:
    return a if a is b or b is (TRUE if node.op == "and" else FALSE) else None


def _involution(node: Node, a: Node) -> Node | None:
    return a.args[0] if a.op == node.op else None


def _not(node: Node, a: Node) -> Node | None:
    if a.op in ("lt", "le") and is_integer(a.args[0].dtype):
        return apply("le" if a.op == "lt" else "lt", *reversed(a.args))
    return _involution(node, a)


def _compare(node: Node, a: Node, b: Node) -> Node | None:
    return const(node.op in ("le", "eq"), torch.bool) if a is b and is_integer(a.dtype) else None


def _extremum(node: Node, a: Node, b: Node) -> Node | None:
    if is_integer(node.dtype):
        for smaller, larger in ((a, b), (b, a)):
            if a is b or universal_range(smaller).high <= universal_range(larger).low:
                return smaller if node.op == "minimum" else larger
    return None


def _where(node: Node, condition: Node, a: Node, b: Node) -> Node | None:
    if condition.op == "const" or a is b:
        return b if condition is FALSE else a
    if node.dtype == torch.bool:  # Python's `and`, `or` and `not` are traced as `where`
        if b is condition or b is FALSE:
            return simplified(condition & a)
        if a is condition or a is TRUE:
            return simplified(condition | b)
        if a is FALSE:
            return simplified(simplified(~condition) & b)
    if is_integer(node.dtype) and condition.op in ("lt", "le") and set(condition.args) == {a, b}:
        return simplified(apply("minimum" if a is condition.args[0] else "maximum", a, b))
    return None


def _cast(node: Node, a: Node) -> Node | None:
    if a.op == "cast" and (a.args[0].dtype, a.dtype) in ((torch.int32, torch.int64), (torch.float32, torch.float64)):
        return cast(a.args[0], node.dtype)
    return None


_RULES: dict[str, Callable[..., Node | None]] = {
    "add": _add,
    "sub": _sub,
    "pow": _pow,
    "neg": _involution,
    "not": _not,
    "where": _where,
    "cast": _cast,
    **dict.fromkeys(("mul", "div", "floordiv", "truncdiv"), _by_one),
    **dict.fromkeys(("and", "or"), _and_or),
    **dict.fromkeys(("minimum", "maximum"), _extremum),
    **dict.fromkeys(COMPARISONS, _compare),
}
