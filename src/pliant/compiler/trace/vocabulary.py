"""The mod language: PyTorch's functions and methods, defined by the primitives of `ops`.

Each function takes the tape and then the arguments of the PyTorch function of that name. It implements
`torch.name(x, ...)`, `x.name(...)` and `x.name_(...)`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.graph import COMPARISONS
from ..ir.ops import OPS, Typing
from ..ir.special import EXPANSIONS
from .symbols import (
    Symbol,
    Traced,
    Value,
    Vector,
    choose,
    convert,
    elementwise,
    lift,
    primitive,
    reduce,
    shaped,
    subscript,
    truth,
)
from .tape import NUMBER_TYPES, Tape, operand_type, untraceable

Function = Callable[..., Any]
FUNCTIONS: dict[str, Function] = {}
_OPERAND_NAMES = "condition", "input", "x", "other", "exponent", "values", "end", "weight"  # in order of position


def _spelled(*names: str) -> Callable[[Function], Function]:
    def define(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return define


def _pointwise(*names: str) -> Callable[[Function], Function]:
    """Returns a decorator that registers an element-wise function of symbols under `names`."""

    def define(function: Function) -> Function:
        def call(tape: Tape, *operands: Any, **named: Any) -> Value:
            if named:
                operands += tuple(named.pop(name) for name in _OPERAND_NAMES if name in named)
            if named:
                raise untraceable(f"`{names[0]}` with `{next(iter(named))}=`")
            return elementwise(function, tape, operands)

        _spelled(*names)(call)
        return function

    return define


def _floats(a: Symbol, b: Symbol | None = None) -> bool:
    return operand_type("add", torch.float32, a.dtype, (a if b is None else b).dtype).is_floating_point


def _where(condition: Any, a: Any, b: Any) -> Any:
    return elementwise(choose, condition.tape, (condition, a, b))


def _op(name: str) -> Function:
    return functools.partial(primitive, name)


def _swapped(function: Function) -> Function:
    return lambda a, b: function(b, a)


_pointwise("where")(choose)
_pointwise("mul", "multiply")(_op("mul"))
_pointwise("true_divide", "truediv")(_op("div"))
_pointwise("pow")(_op("pow"))
_pointwise("fmod")(_op("fmod"))
_pointwise("neg", "negative")(_op("neg"))
_pointwise("abs", "absolute")(_op("abs"))
_pointwise("minimum")(_op("minimum"))
_pointwise("maximum")(_op("maximum"))
_pointwise("lt", "less")(_op("lt"))
_pointwise("le", "less_equal")(_op("le"))
_pointwise("gt", "greater")(_swapped(_op("lt")))
_pointwise("ge", "greater_equal")(_swapped(_op("le")))
_pointwise("eq")(_op("eq"))
_pointwise("ne", "not_equal")(_op("ne"))
_pointwise("bitwise_not", "invert")(_op("not"))
_pointwise("bitwise_left_shift", "lshift")(_op("shl"))
_pointwise("bitwise_right_shift", "rshift")(_op("shr"))
_pointwise("detach")(_op("detach"))
_pointwise("positive", "pos", "clone", "contiguous", "conj", "conj_physical", "resolve_conj", "real")(Symbol.snapshot)
_pointwise("logical_not")(lambda x: primitive("not", truth(x)))
_pointwise("reciprocal")(lambda x: 1 / x)
_pointwise("square")(lambda x: x * x)
_pointwise("log10")(lambda x: x.log() / math.log(10))
_pointwise("isnan")(lambda x: x != x)
_pointwise("isinf")(lambda x: abs(x) == math.inf)
_pointwise("isfinite")(lambda x: abs(x) < math.inf)
_pointwise("sign", "sgn")(lambda x: convert((x > 0).int() - (x < 0).int(), x.dtype))
_pointwise("masked_fill")(lambda x, mask, value: choose(mask, convert(value, x.dtype), x))
_pointwise("isposinf")(lambda x: x == math.inf)
_pointwise("isneginf")(lambda x: x == -math.inf)
_pointwise("isreal")(lambda x: x.new_ones((), dtype=torch.bool))
_pointwise("signbit")(lambda x: x.new_ones(()).copysign(x) < 0)
_pointwise("frac")(lambda x: x - x.trunc())
_pointwise("deg2rad")(lambda x: x * (math.pi / 180))
_pointwise("rad2deg")(lambda x: x * (180 / math.pi))
_pointwise("angle")(lambda x: _where(x != x, x.detach(), (x < 0).to((x * 1.0).dtype) * math.pi))
_pointwise("heaviside")(lambda x, values: _where(x == 0, values, x > 0))
_pointwise("fmax")(lambda a, b: _where(b != b, a, _where(a != a, b, a.maximum(b))))
_pointwise("fmin")(lambda a, b: _where(b != b, a, _where(a != a, b, a.minimum(b))))
_pointwise("float_power")(lambda a, b: a.double() ** b.double())
_pointwise("prelu")(lambda x, weight: _where(x > 0, x, x * weight))

for _name in *EXPANSIONS, *(name for name, row in OPS.items() if row.typing is Typing.FLOAT and name != "div"):
    _pointwise(_name)(_op(_name))
for _name in ("i0", "i1", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1"):  # PyTorch's are NaN at either infinity
    _pointwise(_name)(lambda x, op=_name: _where(x.isinf(), math.nan, primitive(op, x)))
for _name in ("i0", "i1"):
    _pointwise(f"modified_bessel_{_name}")(lambda x, op=_name: FUNCTIONS[op](x.tape, x).detach())
for _name in ("floor", "ceil", "trunc"):
    _pointwise(_name)(lambda x, op=_name: primitive(op, x) if _floats(x) else x.snapshot())
for _name in ("and", "or", "xor"):
    _pointwise(f"bitwise_{_name}", _name)(_op(_name))
    _pointwise(f"logical_{_name}")(lambda a, b, op=_name: primitive(op, truth(a), truth(b)))


_ALIASES = {"expit": "sigmoid", "gammaln": "lgamma", "psi": "digamma", "fix": "trunc"}
_ALIASES |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")}
FUNCTIONS.update({alias: FUNCTIONS[name] for alias, name in _ALIASES.items()})


def _additive(op: str) -> Function:
    function = _op(op)

    def call(tape: Tape, input: Any, other: Any, *, alpha: Any = 1) -> Value:
        return elementwise(function, tape, (input, other if alpha == 1 else other * alpha))

    return call


_spelled("add")(_additive("add"))
_spelled("sub", "subtract")(_additive("sub"))
_spelled("rsub")(lambda tape, input, other, alpha=1: FUNCTIONS["sub"](tape, other, input, alpha=alpha))


@_pointwise("remainder", "mod")
def _remainder(a: Any, b: Any) -> Symbol:
    if not _floats(a, b):
        return primitive("mod", a, b)
    rest = a.fmod(b)
    return _where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@_pointwise("floor_divide", "floordiv")
def _floor_divide(a: Any, b: Any) -> Symbol:
    if not _floats(a, b):
        return primitive("floordiv", a, b)
    return _where(b == 0, a / b, ((a - _remainder(a, b)) / b).round()).detach()  # a / b may round up to a whole number


def _truncate_divide(a: Any, b: Any) -> Symbol:
    return (a / b).trunc() if _floats(a, b) else primitive("truncdiv", a, b)


@_spelled("div", "divide")
def _divide(tape: Tape, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    function = {None: _op("div"), "floor": _floor_divide, "trunc": _truncate_divide}[rounding_mode]
    return elementwise(function, tape, (input, other))


def _at_least(x: Any, low: Symbol) -> Symbol:
    return choose(x <= low, low, x) if _stops_gradient(x, low) else primitive("maximum", x, low)


def _at_most(x: Any, high: Symbol) -> Symbol:
    return choose(x >= high, high, x) if _stops_gradient(x, high) else primitive("minimum", x, high)


def _stops_gradient(x: Symbol, bound: Symbol) -> bool:
    """Whether `clamp` passes no gradient on a tie. PyTorch passes none at a number, and half at a tensor bound."""
    return x.dtype.is_floating_point and type(bound.dtype) is type


@_spelled("clamp", "clip", "clamp_min")
def _clamp(tape: Tape, input: Any, min: Any = None, max: Any = None) -> Value:
    x = input if min is None else elementwise(_at_least, tape, (input, min))
    return x if max is None else elementwise(_at_most, tape, (x, max))


_spelled("clamp_max")(lambda tape, input, max: _clamp(tape, input, max=max))


def _with_options(*names: str) -> Callable[[Function], Function]:
    """Returns a decorator that registers a function of one traced value and of plain Python options."""

    def define(function: Function) -> Function:
        def call(tape: Tape, input: Any, *args: Any, inplace: bool = False, **kwargs: Any) -> Value:
            result = function(lift(tape, input), *args, **kwargs)
            return _assign(input, result) if inplace else result

        return _spelled(*names)(call)

    return define


_with_options("relu")(lambda x: _where(x <= 0, 0, x))
_with_options("silu")(lambda x: x * x.sigmoid())
_with_options("leaky_relu")(lambda x, negative_slope=0.01: _where(x > 0, x, x * negative_slope))
_with_options("log_sigmoid")(lambda x: -_softplus(x.tape, -x))


@_with_options("softplus")
def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return _where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@_with_options("gelu")
def _gelu(x: Any, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def _elu(x: Any, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    return _where(x <= 0, (x * input_scale).expm1() * (alpha * scale), x * scale)


def _hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return x.masked_fill(x <= min_val, min_val).masked_fill(x >= max_val, max_val)


def _rrelu(x: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Value:
    if training:
        raise untraceable("`rrelu` with random slopes")
    return _where(x > 0, x, x * ((lower + upper) / 2))


_with_options("elu")(_elu)
_with_options("celu")(lambda x, alpha=1.0: _elu(x, alpha, 1.0, 1 / alpha))
_with_options("selu")(lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805))
_with_options("rrelu")(_rrelu)
_with_options("hardtanh")(_hardtanh)
_with_options("relu6")(lambda x: _hardtanh(x, 0, 6))
_with_options("hardsigmoid")(lambda x: _hardtanh(x + 3, 0, 6) / 6)
_with_options("hardswish")(lambda x: x * _hardtanh(x + 3, 0, 6) / 6)
_with_options("hardshrink")(lambda x, lambd=0.5: _where(abs(x) <= lambd, 0, x))
_with_options("softshrink")(lambda x, lambd=0.5: _where(abs(x) <= lambd, 0, _where(x > 0, x - lambd, x + lambd)))
_with_options("softsign")(lambda x: x / (abs(x) + 1))
_with_options("tanhshrink")(lambda x: x - x.tanh())
_with_options("mish")(lambda x: x * _softplus(x.tape, x).tanh())
_with_options("threshold", "_threshold")(lambda x, threshold, value: x.masked_fill(x <= threshold, value))


# ---- Functions with options


@_with_options("round")
def _round(x: Any, decimals: int = 0) -> Value:
    if not _floats(x):
        return x.snapshot()
    whole: Function = functools.partial(elementwise, _op("round"), x.tape)
    power = 10.0 ** abs(decimals)
    return whole([x]) if not decimals else whole([x * power]) / power if decimals > 0 else whole([x / power]) * power


@_with_options("logit")
def _logit(x: Any, eps: float | None = None) -> Value:
    inside = x if eps is None else _where(x < eps, eps, _where(x > 1 - eps, 1 - eps, x))
    return elementwise(_op("logit"), x.tape, [inside])


@_with_options("nan_to_num")
def _nan_to_num(x: Any, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Value:
    if not _floats(x):
        return x.snapshot()
    largest = torch.finfo(x.dtype).max
    infinite = _where(
        x > 0, x.new_full((), largest if posinf is None else posinf), -largest if neginf is None else neginf
    )
    return _where(x.isfinite(), x, _where(x.isnan(), nan or 0.0, infinite))


@_with_options("isclose")
def _isclose(x: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Value:
    gap = abs(x - other)
    is_close = (x == other) | (gap.isfinite() & (gap <= atol + abs(rtol * other)))
    return is_close | (x.isnan() & other.isnan()) if equal_nan else is_close


@_with_options("mvlgamma", "multigammaln")
def _mvlgamma(x: Any, p: int) -> Value:
    return sum(((x - i / 2).lgamma() for i in range(1, p)), x.lgamma()) + p * (p - 1) / 4 * math.log(math.pi)


_with_options("addcmul")(lambda x, tensor1, tensor2, value=1: x + value * tensor1 * tensor2)
_with_options("addcdiv")(lambda x, tensor1, tensor2, value=1: x + value * tensor1 / tensor2)


@_pointwise("lerp")
def _lerp(start: Any, end: Any, weight: Any) -> Symbol:
    """Interpolates from the nearer end, so that both ends are exact."""
    weight = weight.to(start.dtype)
    return _where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@_pointwise("ldexp")
def _ldexp(x: Any, exponent: Any) -> Symbol:
    """Multiplies by two half powers, since `2 ** exponent` may overflow where the product does not."""
    if _floats(exponent):
        return x * 2.0**exponent
    two = (x * 1.0).new_full((), 2)
    return x * two ** (exponent >> 1) * two ** (exponent - (exponent >> 1))


@_with_options("frexp")
def _frexp(x: Any) -> Any:
    is_ordinary = x.isfinite() & (x != 0)
    guess = _where(is_ordinary, abs(x).log2().round(), 0).int()
    exponent = guess + (is_ordinary & (abs(x.ldexp(-guess)) >= 1))
    return torch.return_types.frexp((x.ldexp(-exponent), exponent))


@_pointwise("nextafter")
def _nextafter(a: Symbol, b: Symbol) -> Symbol:
    result = primitive("nextafter", a, b)
    if result.dtype.itemsize < 4:  # kernels hold 16-bit floats as float32, whose spacing is finer
        raise untraceable("`nextafter` in 16 bits")
    return result


# ---- Conversions and constants


@_spelled("to", "type", "type_as", "as_tensor")
def _to(tape: Tape, input: Any, *targets: Any, **named: Any) -> Value:
    """Converts the dtype. Devices are ignored, since a mod runs on its call's device."""
    dtypes = map(_dtype_of, (named.get("dtype"), named.get("other"), named.get("tensor"), *targets))
    dtype = next(filter(None, dtypes), None)
    return elementwise(lambda x: convert(x, dtype or x.dtype), tape, (input,))


def _dtype_of(target: Any) -> torch.dtype | None:
    if isinstance(target, Tensor | Traced):
        return target.dtype
    if isinstance(target, type) and target in NUMBER_TYPES:
        return NUMBER_TYPES[target]
    if isinstance(target, type) or (isinstance(target, str) and target.endswith("Tensor")):
        raise untraceable(f"a conversion to {target}")
    return target if type(target) is torch.dtype else None


for _name in ("bool", "short", "int", "long", "half", "bfloat16", "float", "double"):
    _spelled(_name)(functools.partial(_to, dtype=getattr(torch, _name)))


@_spelled("new_full")
def _new_full(tape: Tape, like: Any, size: Sequence[int], fill_value: Any, dtype: Any = None, **_: Any) -> Value:
    element = _to(tape, fill_value, dtype or like.dtype)
    return shaped(tape, size, lambda index: element.at(()).snapshot())


@_spelled("full_like")
def _full_like(tape: Tape, input: Any, fill_value: Any, **options: Any) -> Value:
    return _new_full(tape, input, input.shape, fill_value, **options)


for _name, _fill in (("zeros", 0), ("ones", 1)):
    _spelled(f"new_{_name}")(functools.partial(_new_full, fill_value=_fill))
    _spelled(f"{_name}_like")(functools.partial(_full_like, fill_value=_fill))
_spelled("new_tensor")(lambda tape, like, data, **options: _new_full(tape, like, (), data, **options))


# ---- Indexing and short vectors

_spelled("getitem")(lambda tape, table, key: subscript(lift(tape, table), key))


@_spelled("select")
def _select(tape: Tape, input: Any, dim: int, index: Any) -> Value:
    return subscript(lift(tape, input), (*[slice(None)] * (dim % input.ndim), index))


@_spelled("unbind")
def _unbind(tape: Tape, input: Any, dim: int = 0) -> tuple[Value, ...]:
    return tuple(_select(tape, input, dim, i) for i in range(input.shape[dim]))


@_spelled("embedding")
def _embedding(tape: Tape, input: Any, weight: Any, norm_type: float = 2.0, **options: Any) -> Value:
    if any(option is not None and option is not False for option in options.values()):
        raise untraceable("`embedding` with options")
    return subscript(lift(tape, weight), input)


@_spelled("unsqueeze")
def _unsqueeze(tape: Tape, input: Any, dim: int) -> Value:
    return subscript(input, (*[slice(None)] * (dim % (input.ndim + 1)), None))


@_spelled("squeeze")
def _squeeze(tape: Tape, input: Any, dim: int | None = None) -> Value:
    dropped = [size == 1 and (dim is None or d == dim % input.ndim) for d, size in enumerate(input.shape)]
    return subscript(input, tuple(0 if drop else slice(None) for drop in dropped))


def _reduction(name: str, op: str, prepare: Callable[[Symbol], Symbol]) -> Function:
    def call(tape: Tape, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
        return reduce(lift(tape, input), dim, keepdim, lambda xs: functools.reduce(_op(op), map(prepare, xs)))

    return _spelled(name)(call)


def _widened(x: Symbol) -> Symbol:
    return x if _floats(x) else convert(x, torch.int64)


_reduction("any", "or", truth)
_reduction("all", "and", truth)
_reduction("prod", "mul", _widened)
_sum = _reduction("sum", "add", _widened)


@_spelled("dot", "matmul")
def _dot(tape: Tape, input: Any, tensor: Any) -> Value:
    if input.ndim != 1 or input.shape != tensor.shape:
        raise untraceable(f"a product of shapes {tuple(input.shape)} and {tuple(tensor.shape)}")
    return _sum(tape, lift(tape, input) * tensor)


def _min_or_max(op: str) -> Function:
    def call(tape: Tape, input: Any, other: Any) -> Value:
        if not isinstance(other, Tensor | Traced):
            raise untraceable(f"`{op[:3]}` over a dimension")
        return FUNCTIONS[op](tape, input, other)

    return call


_spelled("min")(_min_or_max("minimum"))
_spelled("max")(_min_or_max("maximum"))


# ---- Operators and methods


def _assign(target: Any, result: Value) -> Value:
    """Stores the result of an in-place operation. A real tensor is not written, but later reads give the result."""
    if isinstance(target, Tensor):
        writes = result.tape.watch_writes()
        if writes.value_of(target) is None:
            writes.assigned.append((target, result))
            return result
        target = writes.value_of(target)
    if type(target) is not type(result):
        return result
    if torch.can_cast(result.dtype, target.dtype):
        result = _to(result.tape, result, target.dtype)
    for name in type(result).__slots__:
        setattr(target, name, getattr(result, name))
    return target


def _in_place(function: Function) -> Function:
    return lambda tape, target, *args, **kwargs: _assign(target, function(tape, target, *args, **kwargs))


def _watched(function: Function) -> Function:
    """Records an in-place method's result, to warn if it is unused: `vector[0].add_(x)` cannot change the vector."""

    def watched(tape: Tape, *args: Any, **kwargs: Any) -> Value:
        result = function(tape, *args, **kwargs)
        if type(result) is Symbol:
            tape.note_update(result.place)
        return result

    return watched


def _reflected(function: Function) -> Function:
    return lambda tape, a, b: function(tape, b, a)


def _method(function: Function) -> Function:
    return lambda self, *args, **kwargs: function(self.tape, self, *args, **kwargs)


def _operator(op: str, swap: bool, general: Function) -> Function:
    """Returns a binary operator with a fast path for scalars, since mods are traced at every call."""

    compares = op in COMPARISONS

    def operator(self: Symbol, other: Any) -> Value:
        tape = self.tape
        if type(other) is not Symbol or other.tape is not tape:
            other = lift(tape, other)
            if type(other) is Vector:
                return general(tape, self, other)
        dtype = operand_type(op, tape.default_float, self.dtype, other.dtype)
        tape.entries.append((op, dtype, other.place, self.place) if swap else (op, dtype, self.place, other.place))
        return Symbol(tape, len(tape.entries) - 1, torch.bool if compares else dtype)

    return operator


def _define_methods() -> None:
    for name, function in list(FUNCTIONS.items()):
        if hasattr(Tensor, f"{name}_") or hasattr(torch.nn.functional, f"{name}_"):
            FUNCTIONS[f"{name}_"] = _watched(_in_place(function))
        reflected = function if name in ("add", "mul", "and", "or", "xor") else _reflected(function)  # as Dynamo has it
        for method, form in (
            (f"__{name}__", function),
            (f"__r{name}__", reflected),
            (f"__i{name}__", _in_place(function)),
        ):
            if hasattr(Tensor, method) and name not in ("bool", "int", "long", "float"):
                FUNCTIONS[method] = form
    for name, function in FUNCTIONS.items():
        if callable(getattr(Tensor, name, None)):
            setattr(Traced, name, _method(function))
    Traced.where = lambda self, condition, other: _where(lift(self.tape, condition), self, other)  # type: ignore[attr-defined]
    direct = {name: (name, False) for name in ("add", "sub", "mul", "and", "or", "lt", "le", "eq", "ne")}
    direct |= {f"r{name}": (name, False) for name in ("add", "mul", "and", "or")}
    direct |= {"gt": ("lt", True), "ge": ("le", True), "rsub": ("sub", True), "truediv": ("div", False)}
    for name, (op, swap) in direct.items():
        setattr(Symbol, f"__{name}__", _operator(op, swap, FUNCTIONS[f"__{name}__"]))


_define_methods()
