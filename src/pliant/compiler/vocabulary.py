"""The mod language: each of PyTorch's spellings, in terms of the primitives of `ops`.

A function here takes the tape and then the arguments of its namesake in PyTorch. It serves as `torch.name(x, ...)`,
as `x.name(...)` and as `x.name_(...)`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .graph import COMPARISONS
from .ops import OPS, Typing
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


def _spelled(*names: str) -> Callable[[Function], Function]:
    def define(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return define


def _pointwise(*names: str) -> Callable[[Function], Function]:
    """Defines a function of symbols, whose arguments are all operands. Returns it as it is."""

    def define(function: Function) -> Function:
        def call(tape: Tape, *operands: Any, **named: Any) -> Value:
            if named:
                operands += tuple(
                    named.pop(name) for name in ("condition", "input", "other", "exponent") if name in named
                )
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
_pointwise("positive", "pos", "clone", "contiguous")(Symbol.snapshot)
_pointwise("logical_not")(lambda x: primitive("not", truth(x)))
_pointwise("reciprocal")(lambda x: 1 / x)
_pointwise("square")(lambda x: x * x)
_pointwise("log10")(lambda x: x.log() / math.log(10))
_pointwise("isnan")(lambda x: x != x)
_pointwise("isinf")(lambda x: abs(x) == math.inf)
_pointwise("isfinite")(lambda x: abs(x) < math.inf)
_pointwise("sign", "sgn")(lambda x: convert((x > 0).int() - (x < 0).int(), x.dtype))
_pointwise("masked_fill")(lambda x, mask, value: choose(mask, convert(value, x.dtype), x))
_pointwise("expit")(_op("sigmoid"))

for _name, _row in OPS.items():
    if _row.typing is Typing.FLOAT and _name != "div":
        _pointwise(_name)(_op(_name))
for _name in ("floor", "ceil", "round", "trunc"):
    _pointwise(_name)(lambda x, op=_name: primitive(op, x) if _floats(x) else x.snapshot())
for _name in ("and", "or", "xor"):
    _pointwise(f"bitwise_{_name}", _name)(_op(_name))
    _pointwise(f"logical_{_name}")(lambda a, b, op=_name: primitive(op, truth(a), truth(b)))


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
    """On a tie, PyTorch's `clamp` shares the gradient with a bound that is a tensor, and passes none at a number."""
    return x.dtype.is_floating_point and type(bound.dtype) is type


@_spelled("clamp", "clip", "clamp_min")
def _clamp(tape: Tape, input: Any, min: Any = None, max: Any = None) -> Value:
    x = input if min is None else elementwise(_at_least, tape, (input, min))
    return x if max is None else elementwise(_at_most, tape, (x, max))


_spelled("clamp_max")(lambda tape, input, max: _clamp(tape, input, max=max))


def _activation(name: str) -> Callable[[Function], Function]:
    def define(function: Function) -> Function:
        def call(tape: Tape, input: Any, *args: Any, inplace: bool = False, **kwargs: Any) -> Value:
            result = function(lift(tape, input), *args, **kwargs)
            return _assign(input, result) if inplace else result

        return _spelled(name)(call)

    return define


_activation("relu")(lambda x: _where(x <= 0, 0, x))
_activation("silu")(lambda x: x * x.sigmoid())
_activation("leaky_relu")(lambda x, negative_slope=0.01: _where(x > 0, x, x * negative_slope))
_activation("log_sigmoid")(lambda x: -_softplus(x.tape, -x))


@_activation("softplus")
def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return _where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@_activation("gelu")
def _gelu(x: Any, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


# ---- Conversions and constants


@_spelled("to", "type", "type_as", "as_tensor")
def _to(tape: Tape, input: Any, *targets: Any, **named: Any) -> Value:
    """Devices are ignored: a mod runs where its call does."""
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
    """Completes an in-place operation. A real tensor is left alone: `total += x` rebinds the name to the result."""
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
    """A bare `total.add_(x)` cannot change a real tensor, or a vector through its element, and must not be silent."""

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
    """The commonest case of a binary operator, without the layers that vectors need: mods are traced at every call."""

    compares = op in COMPARISONS

    def operator(self: Symbol, other: Any) -> Value:
        tape = self.tape
        if type(other) is not Symbol:
            other = lift(tape, other)
            if type(other) is Vector:
                return general(tape, self, other)
        dtype = operand_type(op, tape.default_float, self.dtype, other.dtype)
        tape.entries.append((op, dtype, other.place, self.place) if swap else (op, dtype, self.place, other.place))
        return Symbol(tape, len(tape.entries) - 1, torch.bool if compares else dtype)

    return operator


def _define_methods() -> None:
    for name, function in list(FUNCTIONS.items()):
        if hasattr(Tensor, f"{name}_"):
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
        if hasattr(Tensor, name):
            setattr(Traced, name, _method(function))
    Traced.where = lambda self, condition, other: _where(lift(self.tape, condition), self, other)  # type: ignore[attr-defined]
    direct = {name: (name, False) for name in ("add", "sub", "mul", "and", "or", "lt", "le", "eq", "ne")}
    direct |= {f"r{name}": (name, False) for name in ("add", "mul", "and", "or")}
    direct |= {"gt": ("lt", True), "ge": ("le", True), "rsub": ("sub", True), "truediv": ("div", False)}
    for name, (op, swap) in direct.items():
        setattr(Symbol, f"__{name}__", _operator(op, swap, FUNCTIONS[f"__{name}__"]))


_define_methods()
