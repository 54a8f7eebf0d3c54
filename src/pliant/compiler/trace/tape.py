"""The tape: a flat record of the mods' operations. Its entries are the cache key of all that is compiled from it.

An entry is `(op, dtype, *operands)`. `dtype` is what the op computes in, and operands are the indices (places) of
earlier entries. Four kinds of entry have other operands:

    ("input", dtype, name)
    ("number", dtype, index in `numbers`)
    ("load", dtype, slot in `captures`, *indices)
    ("load_empty", dtype, slot in `captures`, *indices)    from a capture that has no elements
"""

import functools
import linecache
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ...errors import ModError, UntraceableError, debugging
from ..ir.graph import INDEX_NAMES, Number
from ..ir.ops import OPS, Typing
from ..ir.special import EXPANSIONS
from ..limits import MAX_CAPTURES, MAX_RANK, MAX_STEPS
from .writes import Writes

Entry = tuple[Any, ...]
ValueType = torch.dtype | type  # a Python number has its Python type, and is weakly typed in promotion

STORED_TYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
NUMBER_TYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
_INDEX_INPUTS = [("input", torch.int64, name) for name in INDEX_NAMES]
_NOT_THE_USERS = f"{Path(__file__).parents[2]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": `{source}`" if source else "")


def current_site() -> Site:
    frame: FrameType = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def raises_on(device: torch.device) -> bool:
    """Whether a poisoned value raises `IndexError` on this device. On a GPU that would need a synchronisation."""
    return device.type == "cpu" or debugging()


def untraceable(what: str) -> UntraceableError:
    return UntraceableError(f"{what} at {current_site()}")


def refuse_kept_value(*_: Any) -> NoReturn:
    raise ModError(
        f"a value from inside a mod was used after the mod returned, at {current_site()}. Each call, each mod and each "
        "outcome of an `if` gets indices of its own, so compute the value again and do not keep it."
    )


def refuse_long_mod(limit: int) -> NoReturn:
    raise ModError(
        f"the mods take more than {limit} operations at {current_site()}, with their loops and reductions unrolled. "
        "Compute a table with PyTorch beforehand, and index it."
    )


class _Closed:
    """Replaces the entries of a tape whose run has ended, so that recording on it raises."""

    append = __len__ = refuse_kept_value


_CLOSED: Any = _Closed()


class Trace(NamedTuple):
    """A finished tape. Its last two entries are the score and the mask."""

    entries: tuple[Entry, ...]
    numbers: tuple[Number, ...]
    captures: tuple[Tensor, ...]
    sites: dict[int, Site]  # of the entries that can fail

    def reading(self, captures: tuple[Tensor, ...]) -> "Trace":
        return Trace(self.entries, self.numbers, captures, self.sites)


def operands_of(entry: Entry) -> Sequence[int]:
    return () if entry[0] in ("input", "number") else entry[3:] if entry[0].startswith("load") else entry[2:]


def mask_places(entries: Sequence[Entry]) -> set[int]:
    """Returns the places of the entries that the mask depends on."""
    return _places_behind(entries, {len(entries) - 1})


def _places_behind(entries: Sequence[Entry], found: set[int]) -> set[int]:
    for place in reversed(range(len(entries))):
        if place in found:
            found.update(operands_of(entries[place]))
    return found


def mask_inputs(entries: Sequence[Entry]) -> set[str]:
    return {entries[place][2] for place in mask_places(entries) if entries[place][0] == "input"}


class Tape:
    """Records one run of one mod. It starts with the inputs: the score at place 0, and then the indices.

    `script` gives the outcomes of the mod's first branches, and later ones are true. `conditions` records their tests.
    Each further run appends to the same entries through a new `Tape`, so that values from another run are detected.
    """

    is_quiet: bool | None = None
    script: tuple[bool, ...] = ()
    conditions: tuple[int, ...] = ()
    updates: tuple[tuple[Site, int], ...] = ()
    paths = 1
    steps = 0
    writes: Writes | None = None  # made when a mod first changes a real tensor

    def __init__(self, score_dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self.entries: list[Entry] = [("input", score_dtype, "score"), *_INDEX_INPUTS]
        self.numbers: list[Number] = []
        self.captures: list[Tensor] = []
        self.operands: list[Tensor] = []  # tensors that vectors read from, perhaps much later
        self.sites: dict[int, Site] = {}
        self.default_float = torch.get_default_dtype()

    def next_run(self, script: tuple[bool, ...]) -> "Tape":
        """Closes this tape, and returns the one that continues it."""
        tape = object.__new__(Tape)
        tape.__dict__ = {**self.__dict__, "script": script, "conditions": ()}
        if self.writes:
            tape.writes = Writes(self.writes)
        self.close()
        return tape

    def close(self) -> None:
        self.entries = _CLOSED

    def is_closed(self) -> bool:
        return self.entries is _CLOSED

    def count_step(self) -> None:
        """Counts an operation towards `MAX_STEPS`, which stops loops that record nothing."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            refuse_long_mod(MAX_STEPS)

    def watch_writes(self) -> Writes:
        self.writes = self.writes or Writes()
        return self.writes

    def record(self, *entry: Any) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def note_site(self) -> None:
        """Records the user's line for the next entry, if its failure would raise. It costs as much as three entries."""
        if self.is_quiet is None:
            self.is_quiet = not raises_on(self.device)
        if not self.is_quiet:
            self.sites[len(self.entries)] = current_site()

    def note_update(self, place: int) -> None:
        self.updates += ((current_site(), place),)

    def _warn_of_lost_updates(self, entries: Sequence[Entry]) -> None:
        used = _places_behind(entries, {len(entries) - 2, len(entries) - 1})
        for site in {site for site, _ in self.updates} - {site for site, place in self.updates if place in used}:
            warnings.warn(
                f"the in-place operation at {site} has no effect on the mod. Write `x = x + y`.", stacklevel=2
            )

    def number(self, value: Any, kind: type = int) -> int:
        """Records a number. Under torch.compile or torch.export it may be symbolic, or a 0-d CPU tensor."""
        self.numbers.append(value)
        self.entries.append(("number", NUMBER_TYPES[kind], len(self.numbers) - 1))
        return len(self.entries) - 1

    def slot(self, tensor: Tensor) -> int:
        for slot, capture in enumerate(self.captures):
            if capture is tensor:
                return slot
        if tensor.dtype not in STORED_TYPES or tensor.layout != torch.strided:
            raise untraceable(f"a {tensor.layout} capture of {tensor.dtype}")
        if tensor.dim() > MAX_RANK:
            raise ModError(f"a mod reads a tensor of more than {MAX_RANK} dimensions at {current_site()}")
        if len(self.captures) == MAX_CAPTURES:
            raise ModError(
                f"the mods read more than {MAX_CAPTURES} tensors at {current_site()}. Stack them, and index the stack."
            )
        self.captures.append(tensor)
        return len(self.captures) - 1

    def finish(self, score: int, mask: int) -> Trace:
        entries = (*self.entries, ("cast", self.entries[0][1], score), ("cast", torch.bool, mask))
        if self.updates:
            self._warn_of_lost_updates(entries)
        return Trace(entries, tuple(self.numbers), tuple(self.captures), self.sites)


@functools.cache
def operand_type(op: str, default_float: torch.dtype, *types: ValueType) -> torch.dtype:
    """Returns the type that PyTorch computes `op` in, for 0-d tensors and Python numbers."""
    tensors = [dtype for dtype in types if isinstance(dtype, torch.dtype)]
    dtype = functools.reduce(torch.promote_types, tensors, torch.bool)
    typing = Typing.FLOAT if op in EXPANSIONS else OPS[op].typing
    if not dtype.is_floating_point:
        if float in types or typing is Typing.FLOAT:
            dtype = default_float
        elif typing is Typing.COMPARE or (int in types and dtype == torch.bool):
            dtype = torch.int64
    if typing is Typing.BITS and dtype.is_floating_point:
        raise TypeError(f"`{op}` needs integers or bools, and got {dtype}")
    return dtype
