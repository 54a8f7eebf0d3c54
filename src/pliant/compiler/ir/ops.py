"""The primitive operations, one row each: type rule, derivative, bounds and code templates."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import intervals
from .graph import Node, apply, const, where
from .special import digamma


class Typing(enum.Enum):
    """The rule that gives an operation's compute type from its operands' promoted type."""

    SAME = enum.auto()
    FLOAT = enum.auto()  # integers and bools become the default float type
    BITS = enum.auto()  # floats are refused
    COMPARE = enum.auto()  # the result is a bool


@dataclass(frozen=True)
class Op:
    """A primitive operation.

    Attributes:
        c: C++ template over the operands `{0}`, `{1}`. `{math}` is a namespace of float functions, exact or fast.
        triton: Triton template over the same operands. It may use the names in `triton_support.py`.
        torch: the operation on tensors.
        derivative: maps (the result's gradient, the result, *operands) to the gradient of each operand.
        c_proven, triton_proven: cheaper templates for a node marked `PROVEN`.
        triton_fast: an approximation within a few ulps, for float32 values computed from the score.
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
    """Returns the row of a unary float function. `slope(x, y)` is its derivative at `x`, where its value is `y`."""
    spellings = f"{{math}}::{name}({{0}})", triton or f"libdevice.{name}({{0}})", getattr(torch, name)
    return Op(Typing.FLOAT, *spellings, bounds, lambda g, y, x: (g * slope(x, y),), triton_fast=triton_fast)


def _library(name: str, slope: Callable[[Node, Node], Node] | None, libdevice: str | None = None) -> Op:
    """Returns the row of a float function with no fast form. `slope` is None where PyTorch has no derivative."""
    spellings = f"exact::{name}({{0}})", f"libdevice.{libdevice or name}({{0}})", torch_function(name)
    return Op(Typing.FLOAT, *spellings, derivative=slope and (lambda g, y, x: (g * slope(x, y),)))


def _binary_library(name: str, derivative: Callable[..., tuple[Node | None, ...]]) -> Op:
    spellings = f"exact::{name}({{0}}, {{1}})", f"libdevice.{name}({{0}}, {{1}})", torch_function(name)
    return Op(Typing.FLOAT, *spellings, derivative=derivative)


def torch_function(name: str) -> Callable[..., torch.Tensor]:
    return getattr(torch, name, None) or getattr(torch.special, name)


def _rounding(name: str, triton: str) -> Op:
    return Op(Typing.SAME, f"exact::{name}({{0}})", triton, getattr(torch, name), intervals.rising)


def _operator(typing: Typing, symbol: str, function: Callable[..., torch.Tensor], bounds: intervals.Rule) -> Op:
    return Op(typing, f"{{0}} {symbol} {{1}}", f"{{0}} {symbol} {{1}}", function, bounds)


def _share(g: Node, winner: Node, loser: Node) -> Node:
    """Returns the gradient of `maximum(winner, loser)` for `winner`. PyTorch splits it evenly on a tie."""
    return where(winner < loser, 0, where(apply("eq", winner, loser), g * 0.5, g))


def _pow_derivative(g: Node, y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    by_base = where(apply("eq", exponent, 0), 0, g * exponent * apply("pow", base, exponent - 1))
    return by_base, where(apply("eq", base, 0) & (exponent >= 0), 0, g * y * apply("log", base))


def _abs_derivative(g: Node, y: Node, x: Node) -> tuple[Node]:
    return (where(x > 0, g, where(x < 0, -g, const(0, g.dtype))),)


def _atan2_derivative(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    square = a * a + b * b
    scaled = where(apply("eq", square, 0), 0, g / square)
    return scaled * b, -scaled * a


def _hypot_derivative(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    return g * a / y, g * b / y


def _i1_slope(x: Node, y: Node) -> Node:
    return where(apply("abs", x) > torch.finfo(x.dtype).eps, apply("i0", x) - y / x, 0.5)


def _divide(rounding: str) -> Callable[..., torch.Tensor]:
    """Returns an integer division that avoids dividing the most negative integer by -1, which traps on x86."""
    return lambda a, b: torch.where(b == -1, -a, torch.div(a, torch.where(b == -1, 1, b), rounding_mode=rounding))


def _remainder(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda a, b: function(a, torch.where(b == -1, 1, b))


SAME, FLOAT, BITS, COMPARE = Typing.SAME, Typing.FLOAT, Typing.BITS, Typing.COMPARE
LN2, ERF_GAIN = math.log(2), 2 / math.sqrt(math.pi)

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
    "erf": _function("erf", lambda x, y: apply("exp", -(x * x)) * ERF_GAIN),

    "asin": _library("asin", lambda x, y: apply("rsqrt", (1 - x) * (1 + x))),
    "acos": _library("acos", lambda x, y: -apply("rsqrt", (1 - x) * (1 + x))),
    "atan": _library("atan", lambda x, y: 1 / (x * x + 1)),
    "sinh": _library("sinh", lambda x, y: apply("cosh", x)),
    "cosh": _library("cosh", lambda x, y: apply("sinh", x)),
    "asinh": _library("asinh", lambda x, y: apply("rsqrt", x * x + 1)),
    "acosh": _library("acosh", lambda x, y: apply("rsqrt", (x - 1) * (x + 1))),
    "atanh": _library("atanh", lambda x, y: 1 / ((1 - x) * (1 + x))),
    "erfc": _library("erfc", lambda x, y: apply("exp", -(x * x)) * -ERF_GAIN),
    "erfcx": _library("erfcx", lambda x, y: x * y * 2 - ERF_GAIN),
    "erfinv": _library("erfinv", lambda x, y: apply("exp", y * y) * (1 / ERF_GAIN)),
    "lgamma": _library("lgamma", lambda x, y: digamma(x)),
    "i0": _library("i0", lambda x, y: apply("i1", x), "cyl_bessel_i0"),
    "i1": _library("i1", _i1_slope, "cyl_bessel_i1"),
    **{f"bessel_{name}": _library(f"bessel_{name}", None, name) for name in ("j0", "j1", "y0", "y1")},
    "atan2": _binary_library("atan2", _atan2_derivative),
    "hypot": _binary_library("hypot", _hypot_derivative),
    "copysign": _binary_library("copysign", lambda g, y, a, b: (where(apply("eq", a, 0), 0, g * (y / a)), None)),
    "nextafter": _binary_library("nextafter", lambda g, y, a, b: (where(apply("ne", a, b), g, 0), None)),
}
# fmt: on

# A tape may also hold the functions of `special.EXPANSIONS`. Besides the rows above, a graph has leaves and three
# structural nodes, which each pass handles itself:
#   const, input   `value` is the number, or the name
#   parameter      a Python number passed at run time; `value` is its index in the parameters
#   size, stride   of a capture; `value` is (slot, dimension)
#   load           one element of a capture, at indices that are in range; `value` is (slot, stored dtype)
#   cast           to the node's dtype
#   fit            wraps or rounds to the dtype in `value`, and keeps the node's dtype
