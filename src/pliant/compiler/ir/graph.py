"""The expression graph: one immutable, interned node type, and its traversals.

Nodes have one of five types: bool, int32, int64, float32 and float64. Narrower types exist only in memory, and as
the target of a `fit`. The operands of a node already have the type that it computes in.
"""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

Number = bool | int | float


class Axis(enum.Flag):
    """The inputs that a value depends on. A value with none is constant throughout a call."""

    NONE = 0
    BATCH = enum.auto()
    HEAD = enum.auto()
    QUERY = enum.auto()
    KEY = enum.auto()
    DIAGONAL = enum.auto()  # the query and the key, but only through their difference
    SCORE = enum.auto()
    GRAD = enum.auto()
    POSITION = QUERY | KEY | DIAGONAL


class Node:
    """`op` applied to `args`. Equal expressions are one object, so identity is structural equality.

    `value` is the op's attribute: a constant's number, an input's name, a load's capture.
    """

    __slots__ = ("__weakref__", "args", "dtype", "op", "reads", "value")
    op: str
    dtype: torch.dtype
    args: tuple[Node, ...]
    value: Any
    reads: Axis

    def __new__(cls, op: str, dtype: torch.dtype, args: tuple[Node, ...] = (), value: Any = None) -> Node:
        # The key uses repr because 0.0 == -0.0 and nan != nan, and id so that it keeps no operand alive.
        key = op, dtype, tuple(map(id, args)), repr(value)
        with _interning:
            node = _interned.get(key)
            if node is None:
                node = _interned[key] = super().__new__(cls)
                node.op, node.dtype, node.args, node.value = op, dtype, args, value
                node.reads = _INPUT_AXES.get(value, Axis.NONE) if op == "input" else Axis.NONE
                for arg in args:
                    node.reads |= arg.reads
            return node

    def __repr__(self) -> str:
        if self.op in ("const", "input"):
            return str(self.value)
        parts = [*map(repr, self.args), *([] if self.value is None else [repr(self.value)])]
        return f"{self.op}({', '.join(parts)})"

    def __bool__(self) -> bool:
        raise TypeError("a graph node has no truth value while it is being compiled")

    def with_args(self, args: Iterable[Node]) -> Node:
        return Node(self.op, self.dtype, tuple(args), self.value)

    def is_const(self, value: Number) -> bool:
        return self.op == "const" and self.value == value

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Node:
        return apply("floordiv", self, other)

    def __rfloordiv__(self, other: Operand) -> Node:
        return apply("floordiv", other, self)

    def __and__(self, other: Operand) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply("or", self, other)

    __rand__, __ror__ = __and__, __or__

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __invert__(self) -> Node:
        return apply("not", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)


Operand = Node | Number
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
DIVISIONS = frozenset({"floordiv", "mod", "truncdiv", "fmod"})
INDEX_NAMES = ("b", "h", "q", "kv")
PROVEN = "proven"  # the `value` of integer arithmetic that cannot overflow, or of a division of non-negative numbers

_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_INPUT_AXES = {
    "b": Axis.BATCH,
    "h": Axis.HEAD,
    "q": Axis.QUERY,
    "kv": Axis.KEY,
    "diagonal": Axis.DIAGONAL,
    "score": Axis.SCORE,
    "grad": Axis.GRAD,
}


def register_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which a graph holds a value of `dtype`."""
    if dtype == torch.bool or dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def is_integer(dtype: torch.dtype) -> bool:
    return dtype != torch.bool and not dtype.is_floating_point


def named_input(name: str, dtype: torch.dtype = torch.int64) -> Node:
    return Node("input", dtype, value=name)


def const(value: Number, dtype: torch.dtype) -> Node:
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return Node("const", dtype, value=kind(value))


def cast(node: Node, dtype: torch.dtype) -> Node:
    return node if node.dtype == dtype else Node("cast", dtype, (node,))


def apply(op: str, *operands: Operand) -> Node:
    """Applies `op` to operands of one type. Python numbers take the type of the first node."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Node))
    args = tuple(operand if isinstance(operand, Node) else const(operand, dtype) for operand in operands)
    return Node(op, torch.bool if op in COMPARISONS else dtype, args)


def where(condition: Node, chosen: Operand, other: Operand) -> Node:
    branches = apply("where", chosen, other)
    return branches.with_args((condition, *branches.args))


def walk(*roots: Node) -> list[Node]:
    """Returns the nodes under `roots` in topological order. It is iterative because graphs can be very deep."""
    order: dict[Node, None] = {}
    stack = list(reversed(roots))
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in order]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            order[stack.pop()] = None
    return list(order)


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Rebuilds `roots` from the leaves up. `rule` sees each node with its operands already rewritten."""
    rewritten: dict[Node, Node] = {}
    for node in walk(*roots):
        rewritten[node] = rule(node.with_args(rewritten[arg] for arg in node.args))
    return tuple(rewritten[root] for root in roots)


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    """Returns `roots` with the given nodes replaced."""
    return rewrite(roots, lambda node: replacements.get(node, node))


BATCH, HEAD, QUERY, KEY = (named_input(name) for name in INDEX_NAMES)
DIAGONAL = named_input("diagonal")  # q - kv
TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)
