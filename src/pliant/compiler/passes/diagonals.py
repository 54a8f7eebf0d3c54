"""Finds `q - kv` in any algebraic form, and replaces it by the leaf `diagonal`.

A tile of 128 by 128 scores has only 255 diagonals, so whatever depends on positions through that leaf alone is
loaded, computed and differentiated once per diagonal. Reassociating wrapping int64 arithmetic is exact.
"""

from collections import Counter
from collections.abc import Sequence

import torch

from ..ir.graph import COMPARISONS, DIAGONAL, KEY, QUERY, Node, const, rewrite
from .bounds import universal_range
from .simplify import simplified

_ONE = const(1, torch.int64)
_SMALL = 2**31  # coefficients under this cannot overflow a sum of positions

Terms = Counter[Node]  # a linear combination of nodes with integer coefficients


def extract_diagonals(roots: Sequence[Node]) -> tuple[Node, ...]:
    sums: dict[Node, Terms] = {DIAGONAL: Counter({QUERY: 1, KEY: -1})}

    def terms_of(node: Node) -> Terms:
        return Counter({_ONE: node.value}) if node.op == "const" else sums.get(node) or Counter({node: 1})

    def rule(node: Node) -> Node:
        if node.op in COMPARISONS and node.args[0].dtype == torch.int64:
            return _compare_with_zero(node, _combine(*zip(map(terms_of, node.args), (1, -1), strict=True)))
        weights = _weights(node)
        if weights is not None:
            terms = _combine(*((terms_of(arg), weight) for arg, weight in weights))
            if all(abs(weight) < _SMALL for weight in terms.values()):
                node = _assemble(terms) if _is_diagonal(terms) else node
                sums[node] = terms
        return node

    return rewrite(roots, rule)


def _weights(node: Node) -> list[tuple[Node, int]] | None:
    """Returns the node as a weighted sum of its operands, or None if it is not one."""
    if node.dtype != torch.int64:
        return None
    if node.op == "mul" and node.args[1].op == "const":
        return [(node.args[0], node.args[1].value)]
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(node.op)
    return None if signs is None else list(zip(node.args, signs, strict=True))


def _combine(*weighted: tuple[Terms, int]) -> Terms:
    total: Terms = Counter()
    for terms, weight in weighted:
        total.update({node: weight * coefficient for node, coefficient in terms.items()})
    return Counter({node: coefficient for node, coefficient in total.items() if coefficient})


def _is_diagonal(terms: Terms) -> bool:
    return terms[QUERY] == -terms[KEY] != 0


def _assemble(terms: Terms) -> Node:
    rest = const(0, torch.int64)
    for node, coefficient in terms.items():
        if node is not QUERY and node is not KEY:
            rest = simplified(rest + simplified(node * coefficient))
    return simplified(simplified(DIAGONAL * terms[QUERY]) + rest)


def _compare_with_zero(comparison: Node, difference: Terms) -> Node:
    """Rewrites `a < b` as `a - b < 0`, if the difference is a function of the diagonal and cannot overflow."""
    largest = max(abs(end) for side in comparison.args for end in universal_range(side))
    if _is_diagonal(difference) and set(difference) <= {QUERY, KEY, _ONE} and largest < 2**62:
        return comparison.with_args((_assemble(difference), const(0, torch.int64)))
    return comparison
