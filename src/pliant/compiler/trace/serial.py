"""Serialises a trace as JSON, for exported programs and stored masks. Later releases must read this format.

    {"version": 1, "entries": [["input", "int64", "q"], ["lt", "int64", 3, 5], ...], "numbers": [128, {"integer": 0}]}

The entries are the tape's. A symbolic number is an index into the integers or scalars that are passed with the
text. The text may come from a file, so parsing accepts only what the tracer could have written.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...torch_internals import inductor_makes_cuda_graphs
from ..ir.graph import INDEX_NAMES
from ..ir.ops import OPS
from ..ir.special import EXPANSIONS
from .tape import NUMBER_TYPES, STORED_TYPES, Entry, Trace

VERSION = 1

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in STORED_TYPES}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LOADS = ("load", "load_empty")


class Serial(NamedTuple):
    """A trace as the arguments of an operator."""

    program: str
    captures: Sequence[Tensor]
    integers: Sequence[int] = ()  # symbolic while they are traced
    scalars: Sequence[Tensor] = ()  # 0-d tensors, since Dynamo would specialise on a symbolic float


def dump(trace: Trace, device: torch.device | str = "cpu") -> Serial:
    """Serialises a trace. Scalars stay on the host, except under CUDA graphs, which need them on `device`."""
    home = device if inductor_makes_cuda_graphs() and torch.device(device).type != "mps" else "cpu"
    integers: list[Any] = []
    scalars: list[Tensor] = []

    def spell(number: Any) -> Any:
        if isinstance(number, torch.SymInt):
            integers.append(number)
            return {"integer": len(integers) - 1}
        if isinstance(number, torch.SymFloat):
            number = torch.ones((), dtype=torch.float64, device=home) * number
        if isinstance(number, Tensor):
            scalars.append(number.to(home))
            return {"scalar": len(scalars) - 1}
        return number

    entries = [(op, _DTYPE_NAMES[dtype], *operands) for op, dtype, *operands in trace.entries]
    document = {"version": VERSION, "entries": entries, "numbers": list(map(spell, trace.numbers))}
    return Serial(json.dumps(document, separators=(",", ":")), list(trace.captures), integers, scalars)


def load(serial: Serial) -> Trace:
    entries, spelled, loads = parse(serial.program)
    captures, numbers = list(serial.captures), list(spelled)
    _check_captures(loads, captures)
    for place, number in enumerate(spelled):
        if type(number) is not dict:
            continue
        if "integer" in number:
            numbers[place] = serial.integers[number["integer"]]
        elif (scalar := serial.scalars[number["scalar"]]).is_cpu:
            numbers[place] = scalar.item()
        else:  # becomes a capture, so that each replay of a CUDA graph reads the current value
            read = "load", scalar.dtype, len(captures)
            entries = tuple(read if entry == ("number", scalar.dtype, place) else entry for entry in entries)
            numbers[place] = 0
            captures.append(scalar)
    return Trace(entries, tuple(numbers), tuple(captures), {})


def _check_captures(loads: Sequence[Entry], captures: Sequence[Tensor]) -> None:
    """Checks each capture's dtype and rank against the program. A mismatch would make kernels read out of bounds."""
    for op, dtype, slot, *indices in loads:
        found = captures[slot] if slot < len(captures) else None
        if found is None or (found.dtype, found.dim(), not found.numel()) != (dtype, len(indices), op == "load_empty"):
            raise ValueError(
                f"a stored mod reads capture {slot} as {'an empty' if op == 'load_empty' else 'a'} tensor of {dtype} "
                f"with {len(indices)} dimensions, and was given {None if found is None else (found.dtype, found.shape)}"
            )


@functools.lru_cache(maxsize=1024)
def parse(program: str) -> tuple[tuple[Entry, ...], tuple[Any, ...], tuple[Entry, ...]]:
    """Returns the entries, the numbers in their JSON form, and the entries that are loads."""
    try:
        document = json.loads(program)
        if document["version"] != VERSION:
            raise ValueError(f"its version is {document['version']}, and this release of pliant reads {VERSION}")
        numbers = tuple(document["numbers"])
        entries = tuple((op, _DTYPES[dtype], *operands) for op, dtype, *operands in document["entries"])
        for place, entry in enumerate(entries):
            if not _is_well_formed(entry, place, numbers):
                raise ValueError(f"entry {place} is {entry}")
        if len(entries) < 2 or entries[-1][1] is not torch.bool:
            raise ValueError("it does not end in a score and a mask")
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"cannot read a stored mod: {error}") from error
    return entries, numbers, tuple(entry for entry in entries if entry[0] in _LOADS)


def _is_well_formed(entry: Entry, place: int, numbers: Sequence[Any]) -> bool:
    op, dtype, first, *rest = entry
    if op == "input":
        return dtype.is_floating_point if first == "score" else first in INDEX_NAMES and dtype is torch.int64
    if not all(type(operand) is int and operand >= 0 for operand in (first, *rest)):
        return False
    if op == "number":
        return type(numbers[first]) is dict or NUMBER_TYPES[type(numbers[first])] is dtype
    if op in _LOADS:
        return all(index < place for index in rest)
    return (op in OPS or op in EXPANSIONS or op == "cast") and max((first, *rest)) < place
