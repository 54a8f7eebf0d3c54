"""Turns a tape into graphs that cannot fail.

An index out of range or a zero divisor gives a poison value, as in LLVM. Lowering replaces the operand by a safe one,
and builds a second, bool graph that says where a value is poisoned. Later passes and renderers can ignore poison.
"""

import enum
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..ir.graph import (
    COMPARISONS,
    DIVISIONS,
    FALSE,
    Node,
    apply,
    cast,
    const,
    is_integer,
    named_input,
    register_type,
    where,
)
from ..ir.intervals import Interval
from ..ir.special import EXPANSIONS
from ..trace.tape import Entry, mask_places, operands_of
from .diagonals import extract_diagonals
from .simplify import simplify

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


class Safety(enum.Enum):
    UNKNOWN = enum.auto()
    WRAPS = enum.auto()  # an index that is in range, and may count from the end
    SAFE = enum.auto()


class Check(NamedTuple):
    """An index that must lie within `size`, or, without a size, a divisor that must not be zero."""

    place: int  # of the entry on the tape
    operand: Node
    size: Node | None

    def safety(self, ranges: Mapping[Node, Interval]) -> Safety:
        low, high = ranges[self.operand]
        if self.size is None:
            return Safety.SAFE if low > 0 or high < 0 else Safety.UNKNOWN
        size = ranges[self.size].low
        return Safety.UNKNOWN if low < -size or high >= size else Safety.WRAPS if low < 0 else Safety.SAFE


class Lowered(NamedTuple):
    score: Node  # NaN where it is poisoned
    score_poisoned: Node
    visible: Node  # true where it is poisoned, so that the NaN reaches the output
    mask_poisoned: Node
    checks: tuple[Check, ...]


class _Value(NamedTuple):
    node: Node
    poisoned: Node = FALSE


def lower(
    entries: Sequence[Entry], numbers: Sequence[Node], safety: Sequence[Safety] = (), last_blamed: float = math.inf
) -> Lowered:
    """Returns the graphs of both mods, and the checks that guard their loads and divisions.

    Args:
        numbers: a constant or a parameter for each of the tape's numbers.
        safety: what is proved about each check, in the order of an earlier lowering's `checks`.
        last_blamed: checks after this one produce no poison.
    """
    lowering = _Lowering(numbers, safety, last_blamed)
    in_mask = mask_places(entries)
    for place, entry in enumerate(entries):
        lowering.add(entry, exact=place in in_mask)
    score, mask = lowering.values[-2:]
    roots = [where(score.poisoned, math.nan, score.node), score.poisoned, mask.node | mask.poisoned, mask.poisoned]
    roots += [check.operand for check in lowering.checks]
    roots = list(simplify(extract_diagonals(simplify(roots))))
    checks = (check._replace(operand=operand) for check, operand in zip(lowering.checks, roots[4:], strict=True))
    return Lowered(roots[0], roots[1], roots[2], roots[3], tuple(checks))


def _any(flags: Sequence[Node]) -> Node:
    return functools.reduce(operator.or_, flags, FALSE)


def _converted(node: Node, dtype: torch.dtype, rounds: bool) -> Node:
    if dtype == torch.bool:
        return node if node.dtype == dtype else apply("ne", node, 0)
    return _fitted(cast(node, register_type(dtype)), dtype, rounds)


def _fitted(node: Node, dtype: torch.dtype, rounds: bool) -> Node:
    needed = rounds if dtype.is_floating_point else dtype != node.dtype
    return Node("fit", node.dtype, (node,), dtype) if needed else node


class _Lowering:
    def __init__(self, numbers: Sequence[Node], safety: Sequence[Safety], last_blamed: float) -> None:
        self.numbers, self.safety, self.last_blamed = numbers, safety, last_blamed
        self.values: list[_Value] = []
        self.checks: list[Check] = []

    def add(self, entry: Entry, exact: bool) -> None:
        """Lowers one entry. With `exact`, as in masks, each float operation rounds as in PyTorch, not to float32."""
        op, dtype = entry[:2]
        operands = [self.values[place] for place in operands_of(entry)]
        if op == "input":
            value = _Value(named_input(entry[2], dtype))
        elif op == "number":
            value = _Value(self.numbers[entry[2]])
        elif op.startswith("load"):
            value = self._load(entry[2], dtype, operands, is_empty=op == "load_empty")
        elif op == "cast":
            value = _Value(_converted(operands[0].node, dtype, rounds=dtype.itemsize < 4), operands[0].poisoned)
        else:
            value = self._compute(op, dtype, operands, exact)
        self.values.append(value)

    def _check(self, operand: Node, size: Node | None, failed: Node) -> tuple[Safety, Node]:
        number = len(self.checks)
        self.checks.append(Check(len(self.values), operand, size))
        safety = self.safety[number] if self.safety else Safety.UNKNOWN
        return safety, failed if safety is Safety.UNKNOWN and number <= self.last_blamed else FALSE

    def _load(self, slot: int, dtype: torch.dtype, indices: list[_Value], is_empty: bool) -> _Value:
        safe, poison = [], [index.poisoned for index in indices]
        for dimension, value in enumerate(indices):
            index, size = cast(value.node, torch.int64), Node("size", torch.int64, value=(slot, dimension))
            safety, failed = self._check(index, size, (index < -size) | (index >= size))
            if safety is not Safety.SAFE:
                index = where(index < 0, index + size, index)
            safe.append(apply("maximum", apply("minimum", index, size - 1), 0) if safety is Safety.UNKNOWN else index)
            poison.append(failed)
        held = register_type(dtype)
        return _Value(const(0, held) if is_empty else Node("load", held, tuple(safe), (slot, dtype)), _any(poison))

    def _compute(self, op: str, dtype: torch.dtype, operands: list[_Value], exact: bool) -> _Value:
        if op == "where":
            condition, a, b = operands
            node = where(condition.node, *(_converted(x.node, dtype, exact) for x in (a, b)))
            return _Value(node, condition.poisoned | where(condition.node, a.poisoned, b.poisoned))
        if dtype == torch.bool:
            return _logic(_ON_BOOLS.get(op, op), operands)
        # PyTorch multiplies and divides 16-bit floats by a Python number without rounding the number first.
        keeps = [op in ("mul", "div", "pow") and x.node.op in ("const", "parameter") for x in operands]
        args = [_converted(x.node, dtype, exact and not keep) for x, keep in zip(operands, keeps, strict=True)]
        poison = [x.poisoned for x in operands]
        if op in DIVISIONS and is_integer(dtype):
            is_zero = apply("eq", args[1], 0)
            safety, failed = self._check(args[1], None, is_zero)
            args[1] = args[1] if safety is Safety.SAFE else where(is_zero, 1, args[1])
            poison.append(failed)
        node = EXPANSIONS[op](*args) if op in EXPANSIONS else apply(op, *args)
        return _Value(node if op in COMPARISONS else _fitted(node, dtype, exact), _any(poison))


def _logic(op: str, operands: list[_Value]) -> _Value:
    if op in ("detach", "abs"):
        return operands[0]
    if op not in ("and", "or", "xor", "not"):
        raise TypeError(f"a mod applies `{op}` to bools; use `^` or `~`, or convert them with .int()")
    node, poisoned = apply(op, *(x.node for x in operands)), _any([x.poisoned for x in operands])
    if op in ("and", "or"):  # an unpoisoned False decides `&`, and an unpoisoned True decides `|`
        for x in operands:
            poisoned &= x.poisoned | (x.node if op == "and" else ~x.node)
    return _Value(node, poisoned)
