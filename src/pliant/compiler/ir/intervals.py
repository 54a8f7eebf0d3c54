"""Interval arithmetic whose end points are either Python numbers or graph nodes.

On numbers it proves ranges at compile time. On nodes it builds the graph that classifies a mask's blocks. Every
interval contains the true result under wrapping integers and rounded floats. For a bool, `low` is "certainly true"
and `high` is "possibly true". A float interval with a NaN end is unknown, and may hold NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .graph import Node, apply, cast, const, is_integer, where


class Interval(NamedTuple):
    low: Any
    high: Any


Rule = Callable[..., Interval]  # takes the node, then an interval for each of its operands


def everything(dtype: torch.dtype) -> Interval:
    if dtype == torch.bool:
        return Interval(False, True)
    if dtype.is_floating_point:
        return Interval(math.nan, math.nan)
    return Interval(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def end_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the type of an interval's end points. Integers use int64, so that int32 overflow is detected."""
    return torch.int64 if is_integer(dtype) else dtype


def unknown(node: Node, *_: Interval) -> Interval:
    return everything(node.dtype)


def _on_nodes_or_numbers(op: str, on_numbers: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def combine(a: Any, b: Any) -> Any:
        return apply(op, a, b) if isinstance(a, Node) or isinstance(b, Node) else on_numbers(a, b)

    return lambda *ends: functools.reduce(combine, ends)


_least = _on_nodes_or_numbers("minimum", min)
_greatest = _on_nodes_or_numbers("maximum", max)


def _negated(truth: Any) -> Any:
    return ~truth if isinstance(truth, Node) else not truth


def _select(condition: Any, chosen: Any, other: Any, dtype: torch.dtype = torch.int64) -> Any:
    if not isinstance(condition, Node):
        return chosen if condition else other
    return where(condition, chosen if isinstance(chosen, Node) else const(chosen, end_type(dtype)), other)


def _either(condition: Any, chosen: Interval, other: Interval, dtype: torch.dtype) -> Interval:
    return Interval(*(_select(condition, *ends, dtype) for ends in zip(chosen, other, strict=True)))


def _provided(condition: Any, result: Interval, dtype: torch.dtype) -> Interval:
    return _either(condition, result, everything(dtype), dtype)


def _within(x: Interval, low: float, high: float) -> Any:
    return (x.low >= low) & (x.high <= high)


def _hull(*ends: Any) -> Interval:
    return Interval(_least(*ends), _greatest(*ends))


def _exact(node: Node, result: Interval, bits: int, *operands: Interval) -> Interval:
    """Returns `result`, or the full range on overflow. Integer operands within `bits` bits cannot overflow int64."""
    floating = node.dtype.is_floating_point
    limit = torch.finfo(node.dtype).max if floating else 2**bits - 1
    safe = True if floating else _within(result, *everything(node.dtype))
    for operand in operands:
        safe = safe & _within(operand, -limit, limit)
    return _provided(safe, result, node.dtype)


def add(node: Node, a: Interval, b: Interval) -> Interval:
    return _exact(node, Interval(a.low + b.low, a.high + b.high), 62, a, b)


def sub(node: Node, a: Interval, b: Interval) -> Interval:
    return _exact(node, Interval(a.low - b.high, a.high - b.low), 62, a, b)


def mul(node: Node, a: Interval, b: Interval) -> Interval:
    return _exact(node, _hull(*(x * y for x in a for y in b)), 31, a, b)


def neg(node: Node, a: Interval) -> Interval:
    return _exact(node, Interval(-a.high, -a.low), 63, a)


def absolute(node: Node, a: Interval) -> Interval:
    return _exact(node, Interval(_greatest(a.low, -a.high, 0), _greatest(a.high, -a.low)), 63, a)


def div(node: Node, a: Interval, b: Interval) -> Interval:
    quotient = _exact(node, _hull(*(x / y for x in a for y in b)), 0, a, b)
    return _provided((b.low > 0) | (b.high < 0), quotient, node.dtype)


def floordiv(node: Node, a: Interval, b: Interval) -> Interval:
    """Bounds a floor division. Lowering guarantees that the divisor is not zero."""
    return _provided(b.low >= 0, _hull(*(x // _greatest(y, 1) for x in a for y in b)), node.dtype)


def mod(node: Node, a: Interval, b: Interval) -> Interval:
    divisor = _greatest(b.high, 1)
    first, last = a.low // divisor, a.high // divisor
    in_one_period = (b.low >= b.high) & (first >= last)
    shifted = Interval(a.low - first * divisor, a.high - first * divisor)
    return _provided(b.low >= 0, _either(in_one_period, shifted, Interval(0, divisor - 1), node.dtype), node.dtype)


def truncated(rule: Rule) -> Rule:
    """Adapts a floor division rule to C's truncation. The two agree when the dividend is not negative."""

    def truncated_rule(node: Node, a: Interval, b: Interval) -> Interval:
        return _provided(a.low >= 0, rule(node, a, b), node.dtype) if is_integer(node.dtype) else unknown(node)

    return truncated_rule


def shift_right(node: Node, a: Interval, b: Interval) -> Interval:
    if node.args[1].op == "const" and 0 <= node.args[1].value < 63:
        return Interval(*(end // 2 ** node.args[1].value for end in a))
    return Interval(_least(a.low, 0), _greatest(a.high, 0))


def minimum(node: Node, a: Interval, b: Interval) -> Interval:
    return Interval(_least(a.low, b.low), _least(a.high, b.high))


def maximum(node: Node, a: Interval, b: Interval) -> Interval:
    return Interval(_greatest(a.low, b.low), _greatest(a.high, b.high))


def rising(node: Node, a: Interval) -> Interval:
    """Bounds a correctly rounded, non-decreasing float function. An end point outside its domain becomes NaN."""
    low, high = (node.with_args([end]) for end in a)
    return _provided(low <= high, Interval(low, high), node.dtype)


def less(node: Node, a: Interval, b: Interval) -> Interval:
    return Interval(a.high < b.low, _negated(a.low >= b.high))


def less_equal(node: Node, a: Interval, b: Interval) -> Interval:
    return Interval(a.high <= b.low, _negated(a.low > b.high))


def equal(node: Node, a: Interval, b: Interval) -> Interval:
    return Interval((a.high <= b.low) & (b.high <= a.low), _negated((a.low > b.high) | (b.low > a.high)))


def not_equal(node: Node, a: Interval, b: Interval) -> Interval:
    return invert(node, equal(node, a, b))


def invert(node: Node, a: Interval) -> Interval:
    if node.dtype == torch.bool:
        return Interval(_negated(a.high), _negated(a.low))
    return Interval(-1 - a.high, -1 - a.low)


def bitwise_and(node: Node, a: Interval, b: Interval) -> Interval:
    if node.dtype == torch.bool:
        return Interval(a.low & b.low, a.high & b.high)
    ceilings = (_select(x.low >= 0, x.high, everything(node.dtype).high) for x in (a, b))
    return _provided((a.low >= 0) | (b.low >= 0), Interval(0, _least(*ceilings)), node.dtype)


def bitwise_or(node: Node, a: Interval, b: Interval) -> Interval:
    if node.dtype == torch.bool:
        return Interval(a.low | b.low, a.high | b.high)
    return _provided((a.low >= 0) & (b.low >= 0), Interval(0, add(node, a, b).high), node.dtype)


def bitwise_xor(node: Node, a: Interval, b: Interval) -> Interval:
    either = bitwise_or(node, a, b)
    return bitwise_and(node, either, invert(node, bitwise_and(node, a, b))) if node.dtype == torch.bool else either


def choice(node: Node, condition: Interval, a: Interval, b: Interval) -> Interval:
    if node.dtype == torch.bool:
        both = Interval(a.low & b.low, a.high | b.high)
    else:
        both = Interval(_least(a.low, b.low), _greatest(a.high, b.high))
    return _either(condition.low, a, _either(condition.high, both, b, node.dtype), node.dtype)


def converted(node: Node, a: Interval) -> Interval:
    source = node.args[0].dtype
    if node.dtype.is_floating_point:
        return Interval(*(cast(end, node.dtype) for end in a))
    if source == torch.bool:
        return Interval(*(_select(end, 1, 0) for end in a))
    if source.is_floating_point:
        whole = Interval(*(cast(end, torch.int64) for end in a))
        return _provided(_within(a, -(2**30), 2**30), whole, node.dtype)
    return _provided(_within(a, *everything(node.dtype)), a, node.dtype)


def fitted(node: Node, a: Interval) -> Interval:
    if node.dtype.is_floating_point:
        return rising(node, a)
    return _provided(_within(a, *everything(node.value)), a, node.value)
