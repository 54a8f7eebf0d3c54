"""The primitive operations, one row each: type rule, derivative, bounds and spellings."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import intervals
from .graph import Node, apply, const, where


class Typing(enum.Enum):
    """Which type an operation computes in, given the type that its operands promote to."""

    SAME = enum.auto()
    FLOAT = enum.auto()  # integers and bools become the default float type
    BITS = enum.auto()  # floats are refused
    COMPARE = enum.auto()  # the result is a bool


@dataclass(frozen=True)
class Op:
    """
    Attributes:
        c: C++ over the operands `{0}`, `{1}`. `{math}` is a namespace of float functions, exact or fast.
        triton: Triton over the same operands, and the names in `triton_support.py`.
        torch: the operation on tensors.
        derivative: maps (the result's gradient, the result, *operands) to the gradient of each operand.
        c_proven, triton_proven: cheaper, for a node marked `PROVEN`.
        triton_fast: within a few roundings, for a float32 value that is computed from the score.
    """

    typing: Typing
    c: str
    triton: str
    torch: Callable[..., torch.Tensor]
    bounds: intervals.Rule = intervals.unknown
    derivative: Callable[..., tuple[Node | None, ...]] | None = None
    c_proven: str | None = None
    triton_proven: str | None = None
    triton_fast: str | None = None


def _function(
    name: str,
    slope: Callable[[Node, Node], Node],
    bounds: intervals.Rule = intervals.unknown,
    triton: str | None = None,
    triton_fast: str | None = None,
) -> Op:
    """A float function that has one name nearly everywhere. `slope` takes its argument and its result."""
    spellings = f"{{math}}::{name}({{0}})", triton or f"libdevice.{name}({{0}})", getattr(torch, name)
    return Op(Typing.FLOAT, *spellings, bounds, lambda g, y, x: (g * slope(x, y),), triton_fast=triton_fast)


def _rounding(name: str, triton: str) -> Op:
    return Op(Typing.SAME, f"exact::{name}({{0}})", triton, getattr(torch, name), intervals.rising)


def _operator(typing: Typing, symbol: str, function: Callable[..., torch.Tensor], bounds: intervals.Rule) -> Op:
    return Op(typing, f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}", function, bounds)


def _share(g: Node, winner: Node, loser: Node) -> Node:
    """The gradient of the larger of two operands. PyTorch splits it on a tie."""
    return where(winner < loser, 0, where(apply("eq", winner, loser), g * 0.5, g))


def _pow_derivative(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    by_base = where(apply("eq", exponent, 0), 0, g * exponent * apply("pow", base, exponent - 1))
    return by_base, where(apply("eq", base, 0) & (exponent >= 0), 0, g * y * apply("log", base))


def _abs_derivative(g: Node, y: Node, x: Node) -> tuple[Node]:
    return (where(x > 0, g, where(x < 0, -g, const(0, g.dtype))),)


def _divide(rounding: str) -> Callable[..., torch.Tensor]:
    """Dividing the most negative integer by -1 traps on x86."""
    return lambda a, b: torch.where(b == -1, -a, torch.div(a, torch.where(b == -1, 1, b), rounding_mode=rounding))


def _remainder(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda a, b: function(a, torch.where(b == -1, 1, b))


SAME, FLOAT, BITS, COMPARE = Typing.SAME, Typing.FLOAT, Typing.BITS, Typing.COMPARE
LN2 = math.log(2)

_UNSIGNED_DIVIDE: dict[str, Any] = dict.fromkeys(("c_proven", "triton_proven"), "unsigned_divide({0}, {1})")
_UNSIGNED_REMAINDER: dict[str, Any] = dict.fromkeys(("c_proven", "triton_proven"), "unsigned_remainder({0}, {1})")

# fmt: off
OPS: dict[str, Op] = {
    "add": Op(SAME, "add({0}, {1})", "{0} + {1}", torch.add, intervals.add, lambda g, y, a, b: (g, g), "{0} + {1}"),
    "sub": Op(SAME, "sub({0}, {1})", "{0} - {1}", torch.sub, intervals.sub, lambda g, y, a, b: (g, -g), "{0} - {1}"),
    "mul": Op(SAME, "mul({0}, {1})", "{0} * {1}", torch.mul, intervals.mul,
              lambda g, y, a, b: (g * b, g * a), "{0} * {1}"),
    "neg": Op(SAME, "neg({0})", "{0} * -1", torch.neg, intervals.neg, lambda g, y, a: (-g,), "-{0}"),
    "abs": Op(SAME, "absolute({0})", "tl.abs({0})", torch.abs, intervals.absolute, _abs_derivative),
    "div": Op(FLOAT, "{math}::divide({0}, {1})", "divide({0}, {1})", torch.div, intervals.div,
              lambda g, y, a, b: (g / b, -(g * y) / b), triton_fast="{0} / {1}"),
    "pow": Op(SAME, "exact::pow({0}, {1})", "power({0}, {1})", torch.pow, derivative=_pow_derivative),
    "minimum": Op(SAME, "minimum({0}, {1})", "tl.minimum({0}, {1}, tl.PropagateNan.ALL)", torch.minimum,
                  intervals.minimum, lambda g, y, a, b: (_share(g, b, a), _share(g, a, b))),
    "maximum": Op(SAME, "maximum({0}, {1})", "tl.maximum({0}, {1}, tl.PropagateNan.ALL)", torch.maximum,
                  intervals.maximum, lambda g, y, a, b: (_share(g, a, b), _share(g, b, a))),

    "floordiv": Op(BITS, "floor_divide({0}, {1})", "floor_divide({0}, {1})", _divide("floor"),
                   intervals.floordiv, **_UNSIGNED_DIVIDE),
    "mod": Op(BITS, "floor_remainder({0}, {1})", "floor_remainder({0}, {1})", _remainder(torch.remainder),
              intervals.mod, **_UNSIGNED_REMAINDER),
    "truncdiv": Op(BITS, "truncate_divide({0}, {1})", "truncate_divide({0}, {1})", _divide("trunc"),
                   intervals.truncated(intervals.floordiv), **_UNSIGNED_DIVIDE),
    "fmod": Op(SAME, "exact::fmod({0}, {1})", "truncate_remainder({0}, {1})", _remainder(torch.fmod),
               intervals.truncated(intervals.mod), lambda g, y, a, b: (g, -g * apply("trunc", a / b)),
               **_UNSIGNED_REMAINDER),

    "lt": _operator(COMPARE, "<", torch.lt, intervals.less),
    "le": _operator(COMPARE, "<=", torch.le, intervals.less_equal),
    "eq": _operator(COMPARE, "==", torch.eq, intervals.equal),
    "ne": _operator(COMPARE, "!=", torch.ne, intervals.not_equal),
    "and": _operator(BITS, "&", torch.bitwise_and, intervals.bitwise_and),
    "or": _operator(BITS, "|", torch.bitwise_or, intervals.bitwise_or),
    "xor": _operator(BITS, "^", torch.bitwise_xor, intervals.bitwise_xor),
    "not": Op(BITS, "invert({0})", "~{0}", torch.bitwise_not, intervals.invert),
    "shl": Op(BITS, "shift_left({0}, {1})", "shift_left({0}, {1})", torch.bitwise_left_shift),
    "shr": Op(BITS, "shift_right({0}, {1})", "shift_right({0}, {1})", torch.bitwise_right_shift,
              intervals.shift_right),
    "where": Op(SAME, "{0} ? {1} : {2}", "tl.where({0}, {1}, {2})", torch.where, intervals.choice,
                lambda g, y, c, a, b: (None, where(c, g, 0), where(~c, g, 0))),
    "detach": Op(SAME, "{0}", "{0}", torch.detach, lambda node, a: a),

    "floor": _rounding("floor", "tl.floor({0})"),
    "ceil": _rounding("ceil", "tl.ceil({0})"),
    "round": _rounding("round", "libdevice.nearbyint({0})"),
    "trunc": _rounding("trunc", "libdevice.trunc({0})"),
    "exp": _function("exp", lambda x, y: y, triton_fast="tl.exp({0})"),
    "exp2": _function("exp2", lambda x, y: y * LN2, triton_fast="tl.exp2({0})"),
    "expm1": _function("expm1", lambda x, y: y + 1),
    "log": _function("log", lambda x, y: 1 / x),
    "log2": _function("log2", lambda x, y: 1 / (x * LN2)),
    "log1p": _function("log1p", lambda x, y: 1 / (x + 1)),
    "sqrt": _function("sqrt", lambda x, y: 0.5 / y, intervals.rising, "square_root({0})", "tl.sqrt({0})"),
    "rsqrt": _function("rsqrt", lambda x, y: y * y * y * -0.5, triton_fast="tl.rsqrt({0})"),
    "sin": _function("sin", lambda x, y: apply("cos", x)),
    "cos": _function("cos", lambda x, y: -apply("sin", x)),
    "tan": _function("tan", lambda x, y: y * y + 1),
    "tanh": _function("tanh", lambda x, y: 1 - y * y, triton_fast="fast_tanh({0})"),
    "sigmoid": _function("sigmoid", lambda x, y: y * (1 - y), triton="sigmoid({0})", triton_fast="tl.sigmoid({0})"),
    "erf": _function("erf", lambda x, y: apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))),
}
# fmt: on

# Besides these, a graph has leaves and three structural nodes, which each pass handles itself:
#   const, input   `value` is the number, or the name
#   parameter      a Python number passed at run time; `value` is its place among the parameters
#   size, stride   of a capture; `value` is (slot, dimension)
#   load           one element of a capture, at indices that are in range; `value` is (slot, stored dtype)
#   cast           to the node's dtype
#   fit            wraps or rounds to the dtype in `value`, and keeps the node's own
