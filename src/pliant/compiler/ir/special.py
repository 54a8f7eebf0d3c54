"""Float functions that lowering expands into primitives, so that no renderer has to know them.

The expansions are differentiated like any other graph. A branch that uses a value twice gets a safe operand where it
is not taken. Otherwise its two zero gradients would be summed and multiplied by an infinite derivative.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from .graph import Node, apply, const, where

_HALF_LOG_TAU = math.log(math.tau) / 2
_DIGAMMA_SERIES = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12  # B(2k) / 2k


def _call(op: str) -> Callable[..., Node]:
    return functools.partial(apply, op)


_abs, _eq, _exp, _log, _log1p, _detach = map(_call, ("abs", "eq", "exp", "log", "log1p", "detach"))


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluates a polynomial by Horner's rule. The constant term comes first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], const(coefficients[-1], x.dtype))


def _is_double(x: Node) -> bool:
    return x.dtype == torch.float64


def digamma(x: Node) -> Node:
    """Computes digamma by reflection for negative `x`, the recurrence, and then the asymptotic series."""
    steps, terms = (10, 7) if _is_double(x) else (5, 3)
    y = where(x < 0, 1 - x, x)
    inverse = 1 / (y + steps)
    square = inverse * inverse
    value = _log(y + steps) - inverse * 0.5 - square * _polynomial(square, _DIGAMMA_SERIES[:terms])
    for step in reversed(range(steps)):
        value -= 1 / (y + step if step else y)
    rest = x - apply("round", x)
    return where(x < 0, where(_eq(rest, 0), math.nan, value - math.pi / apply("tan", rest * math.pi)), value)


def _log_ndtr(x: Node) -> Node:
    t = x * -math.sqrt(0.5)
    return where(x < -1, _log(apply("erfcx", t) * 0.5) - t * t, _log1p(apply("erfc", -t) * -0.5))


def _ndtri(p: Node) -> Node:
    """Inverts `ndtr`. The tails use Newton's method on `log_ndtr`, because `erfinv` loses them to rounding."""
    is_tail = (p > 0) & (p < 1) & (_abs(p - 0.5) > 0.48)
    log_tail = _log(where(is_tail, apply("minimum", p, 1 - p), 0.01))
    square = _detach(log_tail) * -2
    x = -apply("sqrt", square - _log(square) - 2 * _HALF_LOG_TAU)
    for _ in range(4 if _is_double(p) else 3):
        x = _detach(x)  # only the last step is differentiated
        scaled = apply("erfcx", x * -math.sqrt(0.5)) * 0.5
        x -= (_log(scaled) - x * x * 0.5 - log_tail) * scaled * math.sqrt(math.tau)
    middle = where(p < 0, math.nan, apply("erfinv", p * 2 - 1) * math.sqrt(2))
    return where(is_tail, where(p < 0.5, x, -x), middle)


def _scaled_bessel(order: int, x: Node) -> Node:
    """Computes `exp(-|x|) I(x)`. Large arguments, where `I` would overflow, use Hankel's asymptotic series."""
    series = [1.0]
    for k in range(1, 12 if _is_double(x) else 5):
        series.append(series[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    size = _abs(x)
    large = where(size > 40, size, 40)
    far = _polynomial(1 / large, series) * apply("rsqrt", large) * math.tau**-0.5
    return where(size > 40, where(x < 0, -far, far) if order else far, apply(f"i{order}", x) * _exp(-size))


def _log_add_exp(exp: str, scale: float, a: Node, b: Node) -> Node:
    gap = where(_eq(a, b), 0, _abs(a - b))  # inf - inf would be NaN
    return apply("maximum", a, b) + _log1p(apply(exp, -gap)) * scale


def _times_log(log: Node, x: Node, y: Node) -> Node:
    """Computes `x * log`, but gives 0 where `x` is 0 and `y` is not NaN."""
    return where(_eq(x, 0) & _eq(y, y) & ~(_abs(log) < math.inf), 0, x * log)


def _sine_ratio(x: Node) -> Node:
    """Computes `sin(x) / x`. Near zero it uses a series, because the quotient's derivative cancels there."""
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6 if _is_double(x) else 4)]
    return where(_abs(x) < 0.25, _polynomial(x * x, series), apply("sin", x) / x)


EXPANSIONS: dict[str, Callable[..., Node]] = {
    "digamma": digamma,
    "ndtr": lambda x: apply("erfc", x * -math.sqrt(0.5)) * 0.5,
    "log_ndtr": _log_ndtr,
    "ndtri": _ndtri,
    "i0e": functools.partial(_scaled_bessel, 0),
    "i1e": functools.partial(_scaled_bessel, 1),
    "logaddexp": functools.partial(_log_add_exp, "exp", 1),
    "logaddexp2": functools.partial(_log_add_exp, "exp2", math.log2(math.e)),
    "xlogy": lambda x, y: _times_log(_log(y), x, y),
    "xlog1py": lambda x, y: _times_log(_log1p(y), x, y),
    "entr": lambda x: where(x < 0, -math.inf, where(_eq(x, 0), 0, -x * _log(x))),
    "logit": lambda x: _log(x / (1 - x)),
    "sinc": lambda x: _sine_ratio(x * math.pi),
    "spherical_bessel_j0": lambda x: _detach(where(_eq(_abs(x), math.inf), 0, _sine_ratio(x))),
}
