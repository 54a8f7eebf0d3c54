"""The proxy values that a mod is traced with. `vocabulary` gives these classes their operators and methods."""

from __future__ import annotations

import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...errors import ModError
from ...torch_internals import check_has_memory, is_zero, values_are_unknown
from ..ir.graph import COMPARISONS, DIVISIONS, is_integer
from ..limits import MAX_OPERATIONS, MAX_PATHS, MAX_UNROLLED
from .tape import (
    NUMBER_TYPES,
    STORED_TYPES,
    Tape,
    current_site,
    operand_type,
    refuse_kept_value,
    refuse_long_mod,
    untraceable,
)


class Traced:
    """Base class of symbols and vectors, with the tensor attributes that both support."""

    __slots__ = ("tape",)
    tape: Tape
    shape: torch.Size
    dtype: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """Makes torch accept these as tensors. The tracer's mode takes priority, so this runs only after tracing."""
        refuse_kept_value()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            raise untraceable(f"`.{name}`")
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    @property
    def device(self) -> torch.device:
        return self.tape.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def item(self) -> NoReturn:
        raise ModError(
            f"a mod asks for an index or a score as a Python number at {current_site()}. It stands for every position "
            "at once: use tensor operations on it, index a tensor with it, or choose with torch.where."
        )

    def __hash__(self) -> int:
        """Hashes by identity, as a tensor does, and warns because `h in {0, 1}` is then always false."""
        warnings.warn(
            f"a mod looks an index or a score up in a set or a dict at {current_site()}, where it equals no number. "
            "Test `in` on a tuple, or index a tensor.",
            stacklevel=2,
        )
        return id(self)

    tolist = __int__ = __float__ = __index__ = item


class Symbol(Traced):
    """A traced scalar: the result of the tape entry at index `place`."""

    __slots__ = ("dtype", "place")
    shape = torch.Size()

    def __init__(self, tape: Tape, place: int, dtype: Any) -> None:
        self.tape, self.place, self.dtype = tape, place, dtype
        if place >= MAX_OPERATIONS:
            refuse_long_mod(MAX_OPERATIONS)

    def __bool__(self) -> bool:
        tape = self.tape
        if tape.is_closed():
            refuse_kept_value()
        asked = len(tape.conditions)
        tape.conditions += (truth(self).place,)
        if asked < len(tape.script):
            return tape.script[asked]
        tape.paths += 1
        if tape.paths > MAX_PATHS:
            raise ModError(
                f"a mod branches on indices or scores along more than {MAX_PATHS} paths at {current_site()}. "
                "Choose with torch.where, and give loops a fixed count."
            )
        return True

    def at(self, index: Sequence[Any]) -> Symbol:
        return self

    def snapshot(self) -> Symbol:
        """Returns a copy that a later `+=` will not change."""
        return Symbol(self.tape, self.place, self.dtype)


class Vector(Traced):
    """A small traced tensor. Its elements are recorded lazily, when they are used."""

    __slots__ = ("at", "shape")

    def __init__(self, tape: Tape, shape: Sequence[int], at: Callable[[Sequence[Any]], Symbol]) -> None:
        self.tape, self.shape, self.at = tape, torch.Size(shape), at
        tape.count_step()

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.at([0] * self.ndim).dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        return (subscript(self, i) for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(only_element(self))

    def snapshot(self) -> Vector:
        return Vector(self.tape, self.shape, self.at)


Value = Symbol | Vector


def shaped(tape: Tape, shape: Sequence[int], at: Callable[[Sequence[Any]], Symbol]) -> Value:
    return Vector(tape, shape, at) if shape else at(())


def only_element(value: Value) -> Symbol:
    if type(value) is Symbol:
        return value
    if value.numel() != 1:
        raise ModError(f"a mod gives a tensor of shape {tuple(value.shape)} where one value is needed")
    return value.at([0] * value.ndim)


def lift(tape: Tape, value: Any) -> Value:
    """Converts a number, a tensor or any other operand to a traced value."""
    kind = type(value)
    if kind is Symbol or kind is Vector:
        return value if value.tape is tape else refuse_kept_value()
    if (kind is int and -(2**63) <= value < 2**63) or (kind is float and value):
        tape.entries.append(("number", NUMBER_TYPES[kind], len(tape.numbers)))
        tape.numbers.append(value)
        return Symbol(tape, len(tape.entries) - 1, kind)
    if kind is int or kind is bool or kind is float:
        return _lift_rare_number(tape, value)
    if isinstance(value, Tensor):
        return _lift_tensor(tape, value)
    if kind is torch.SymInt or kind is torch.SymFloat:
        kind = int if kind is torch.SymInt else float
        return Symbol(tape, tape.number(value, kind), kind)
    if kind is torch.SymBool:
        return lift(tape, bool(value))
    if isinstance(value, numbers.Real):
        return lift(tape, int(value) if isinstance(value, numbers.Integral) else float(value))
    raise untraceable(f"a {kind.__name__} as an operand")


def _lift_rare_number(tape: Tape, value: Any) -> Symbol:
    kind = type(value)
    if kind is float and math.copysign(1, value) < 0:  # -0.0 would equal 0.0 in a cache key
        return Symbol(tape, tape.record("neg", torch.float64, tape.number(0.0, float)), float)
    if kind is int:
        raise ModError(f"a mod uses {value}, which does not fit in int64, at {current_site()}")
    return Symbol(tape, tape.number(value, kind), kind)


def _lift_tensor(tape: Tape, tensor: Tensor) -> Value:
    if tape.writes and (value := assigned_value(tape, tensor)) is not None:
        return value
    shape, operands, place = tensor.shape, tape.operands, len(tape.operands)
    operands.append(tensor)  # replaced by a copy if the mod later writes to it
    if not shape and tensor.is_cpu and tape.device.type != "cpu" and not tensor.requires_grad:
        return convert(_lift_host_scalar(tape, tensor), tensor.dtype)
    return shaped(tape, shape, lambda index: load(tape, operands[place], index))


def assigned_value(tape: Tape, tensor: Tensor) -> Value | None:
    """Returns the traced value that an in-place operation has put in a real tensor, or None if its memory is valid."""
    writes = tape.watch_writes()
    value = writes.value_of(tensor)
    if value is None and writes.is_unreadable(tensor):
        raise ModError(
            f"a mod reads a tensor at {current_site()} that was changed in place, through another view of it or in "
            "another run of a mod. Write `x = x + y`."
        )
    return value


def _lift_host_scalar(tape: Tape, tensor: Tensor) -> Symbol:
    """Records a 0-d CPU tensor as a number, as PyTorch's own GPU kernels treat it."""
    if not values_are_unknown():
        check_has_memory(tensor)
        return only_element(lift(tape, tensor.item()))
    kind = float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int
    return Symbol(tape, tape.number(tensor.to(NUMBER_TYPES[kind], copy=True), kind), kind)


def load(tape: Tape, tensor: Tensor, index: Sequence[Any]) -> Symbol:
    places = [i.place if type(i) is Symbol else tape.number(i) for i in index]
    count, dtype = tensor.numel(), tensor.dtype
    op = "load" if (count if type(count) is int else not is_zero(count)) else "load_empty"
    tape.note_site()
    return Symbol(tape, tape.record(op, dtype, tape.slot(tensor), *places), dtype)


def is_element(tape: Tape, tensor: Tensor, key: Any) -> bool:
    """Whether `tensor[key]` is one element at int64 indices. This common case needs no `Vector`."""
    for part in key:
        if not (part.dtype is torch.int64 and part.tape is tape if type(part) is Symbol else type(part) is int):
            return False
    return len(key) == tensor.dim() and Symbol in map(type, key)


def convert(x: Symbol, dtype: torch.dtype) -> Symbol:
    if dtype not in STORED_TYPES:
        raise untraceable(f"a conversion to {dtype}")
    return Symbol(x.tape, x.place if x.dtype == dtype else x.tape.record("cast", dtype, x.place), dtype)


def truth(x: Symbol) -> Symbol:
    return x if x.dtype is torch.bool else convert(x, torch.bool)


def primitive(op: str, a: Symbol, b: Symbol | None = None) -> Symbol:
    tape = a.tape
    place = len(tape.entries)
    if b is None:
        dtype = operand_type(op, tape.default_float, a.dtype)
        tape.entries.append((op, dtype, a.place))
        return Symbol(tape, place, dtype)
    dtype = operand_type(op, tape.default_float, a.dtype, b.dtype)
    if op in DIVISIONS:
        tape.note_site()
    tape.entries.append((op, dtype, a.place, b.place))
    return Symbol(tape, place, torch.bool if op in COMPARISONS else dtype)


def choose(condition: Symbol, a: Symbol, b: Symbol) -> Symbol:
    tape = condition.tape
    dtype = operand_type("where", tape.default_float, a.dtype, b.dtype)
    return Symbol(tape, tape.record("where", dtype, truth(condition).place, a.place, b.place), dtype)


def elementwise(function: Callable[..., Symbol], tape: Tape, operands: Sequence[Any]) -> Value:
    """Broadcasts a function of symbols over operands of any kind."""
    values, has_vector = [], False
    tape.count_step()
    for operand in operands:
        if type(operand) is not Symbol or operand.tape is not tape:
            operand = lift(tape, operand)
            has_vector |= type(operand) is Vector
        values.append(operand)
    return _broadcast(function, tape, values) if has_vector else function(*values)


def _broadcast(function: Callable[..., Symbol], tape: Tape, values: list[Value]) -> Vector:
    values = [value.snapshot() for value in values]
    rank = max(value.ndim for value in values)
    padded = [(1,) * (rank - value.ndim) + tuple(value.shape) for value in values]
    shape = [next((size for size in sizes if size != 1), 1) for sizes in zip(*padded, strict=True)]
    if any(size not in (1, full) for sizes in padded for size, full in zip(sizes, shape, strict=True)):
        raise ModError(f"a mod combines shapes {padded}, which do not broadcast, at {current_site()}")

    def element(value: Value, index: Sequence[Any]) -> Symbol:
        trailing = zip(index[rank - value.ndim :], value.shape, shape[rank - value.ndim :], strict=True)
        return value.at([i if size == full else 0 for i, size, full in trailing])

    return Vector(tape, shape, _recorded_once(lambda index: function(*(element(value, index) for value in values))))


def _recorded_once(at: Callable[[Sequence[Any]], Symbol]) -> Callable[[Sequence[Any]], Symbol]:
    """Memoises a vector's elements. Otherwise a loop that uses a vector twice would grow the tape exponentially."""
    known: dict[tuple[Any, ...], Symbol] = {}

    def recall(index: Sequence[Any]) -> Symbol:
        key = tuple([(i.place,) if type(i) is Symbol else i for i in index])
        if key not in known:
            known[key] = at(index)
        return known[key].snapshot()

    return recall


def subscript(table: Value, key: Any) -> Value:
    """Traces `table[key]`, for integers, integer symbols, slices, `None` and `...`."""
    table, parts = table.snapshot(), spelled_out(key, table.ndim)
    shape: list[int] = []
    sources: list[Any] = []  # for each dimension of the table: its index, or (dimension of the result, its range)
    for part in parts:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            kept = range(table.shape[len(sources)])[part]
            sources.append((len(shape), kept))
            shape.append(len(kept))
        else:
            sources.append(_as_index(table.tape, part))

    def at(index: Sequence[Any]) -> Symbol:
        pairs = zip(sources, table.shape, strict=True)
        return table.at([_through(index[x[0]], x[1], size) if type(x) is tuple else x for x, size in pairs])

    return shaped(table.tape, shape, at)


def spelled_out(key: Any, rank: int) -> list[Any]:
    parts = list(key) if isinstance(key, tuple) else [key]
    missing = rank - sum(part is not None and part is not ... for part in parts)
    if missing < 0:
        raise IndexError(f"too many indices for a tensor of {rank} dimensions at {current_site()}")
    gap = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    return parts[:gap] + [slice(None)] * missing + parts[gap + 1 :]


def _as_index(tape: Tape, part: Any) -> Symbol | int:
    if type(part) is int:
        return part
    index = lift(tape, part)
    if type(index) is not Symbol or index.dtype in (torch.bool, bool):
        raise untraceable("indexing by a vector or a bool")
    if index.dtype is not int and (index.dtype is float or not is_integer(index.dtype)):
        raise IndexError(f"a mod indexes a tensor by a float at {current_site()}. Convert it with .long().")
    return index.snapshot()


def _through(index: Any, kept: range, size: int) -> Any:
    """Converts an index into a slice to an index into the whole dimension."""
    if kept == range(size):
        return index
    if type(index) is int:
        return kept[index]
    index, count = convert(index, torch.int64), len(kept)
    inside = kept.start + kept.step * index.where(index >= 0, index + count)
    return inside.where((index >= -count) & (index < count), size)  # out of range stays out of range


def reduce(value: Value, dim: Any, keepdim: bool, combine: Callable[[list[Symbol]], Symbol]) -> Value:
    value, rank = value.snapshot(), value.ndim
    dims = range(rank) if dim is None or not rank else [d % rank for d in ([dim] if isinstance(dim, int) else dim)]
    if not 0 < math.prod(value.shape[d] for d in dims) <= MAX_UNROLLED:
        raise untraceable(f"a reduction over no elements or more than {MAX_UNROLLED}")
    kept = [d for d in range(rank) if keepdim or d not in dims]

    def at(index: Sequence[Any]) -> Symbol:
        choices = [range(value.shape[d]) if d in dims else [index[kept.index(d)]] for d in range(rank)]
        return combine([value.at(element) for element in itertools.product(*choices)])

    return shaped(value.tape, [1 if d in dims else value.shape[d] for d in kept], at)
