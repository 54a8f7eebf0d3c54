"""From a trace to a program, through caches: graph work happens only when a structure, or a class of sizes, is new."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import warn_once
from .bounds import index_ranges, ranges
from .graph import FALSE, Node, Number, const, walk
from .intervals import Interval
from .limits import check_extents
from .lower import Lowered, Safety, lower
from .narrow import Widths, narrow, widths
from .render_torch import Evaluator
from .tape import NUMBER_TYPES, Entry, Trace

# Widths are proved for sizes of at least this, so that small calls share the program of ordinary ones.
_ORDINARY_SIZE = 2**14

Extents = tuple[int, int, int, int]  # batch, query heads, query length, key length


class Layout(NamedTuple):
    """All that a kernel may assume of a capture."""

    dtype: torch.dtype
    rank: int
    unit_stride: bool  # in the last dimension
    wide: bool  # whether offsets need 64 bits


@dataclass(frozen=True, eq=False)
class Program:
    """Both mods as graphs, safe at every position of a call and only there. Kernels are cached by its identity.

    Attributes:
        score: the modified score, NaN where it is poisoned.
        visible: the mask, true where it is poisoned.
        poisoned: where the mask is poisoned. A kernel makes the score NaN there.
        can_fail: whether some index or divisor is not proved safe.
    """

    score: Node
    visible: Node
    poisoned: Node
    can_fail: bool
    layouts: tuple[Layout, ...]
    parameter_types: tuple[torch.dtype, ...]


class Mods(NamedTuple):
    """A program with the values of one call."""

    program: Program
    captures: tuple[Tensor, ...]
    parameters: tuple[Number, ...]

    def evaluator(self, device: torch.device, inputs: Mapping[str, Tensor]) -> Evaluator:
        return Evaluator(inputs, self.captures, self.parameters, device)


def on_device(trace: Trace, device: torch.device) -> Trace:
    for capture in trace.captures:
        if capture.device != device:
            warn_once(f"a mod reads a tensor on {capture.device} in a call on {device}, so every call copies it there")
            return trace._replace(captures=tuple(capture.to(device) for capture in trace.captures))
    return trace


def bind(trace: Trace, extents: Extents) -> Mods:
    entries, numbers, captures, _ = trace
    geometry = tuple([(x.dtype, x.shape, x.stride()) for x in captures]) if captures else ()
    program, parameters = _bound(entries, numbers, extents, geometry)
    return Mods(program, captures, parameters)


@functools.lru_cache(maxsize=4096)
def _bound(entries: tuple[Entry, ...], numbers: tuple[Number, ...], extents: Extents, geometry: Any) -> tuple[Any, Any]:
    """The one lookup that a repeated call pays for."""
    variant = _variant_for(entries, numbers)
    parameters = tuple([numbers[place] for place in variant.parameter_places])
    integers = tuple([None if type(value) is float else value for value in parameters])
    return _program_for(variant, extents, integers, geometry), parameters


def layout_of(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Layout:
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    unit_stride = not shape or shape[-1] == 1 or strides[-1] == 1
    return Layout(dtype, len(shape), unit_stride, max(reach, torch.Size(shape).numel()) >= 2**31)


class _Variant:
    """A tape with some of its numbers built in. The others are parameters."""

    def __init__(self, entries: tuple[Entry, ...], numbers: Sequence[Number], literals: dict[int, Number]) -> None:
        self.entries, self.literals = entries, literals
        self.parameter_places = [place for place in range(len(numbers)) if place not in literals]
        self.parameters = [
            Node("parameter", NUMBER_TYPES[type(numbers[place])], value=position)
            for position, place in enumerate(self.parameter_places)
        ]
        nodes = {place: const(value, NUMBER_TYPES[type(value)]) for place, value in literals.items()}
        nodes.update(zip(self.parameter_places, self.parameters, strict=True))
        self.numbers = [nodes[place] for place in range(len(numbers))]
        self.checks = lower(entries, self.numbers).checks
        self.checked = walk(*(node for check in self.checks for node in check[1:] if isinstance(node, Node)))


@functools.lru_cache(maxsize=1024)
def _variants(entries: tuple[Entry, ...]) -> list[_Variant]:
    return []


def _variant_for(entries: tuple[Entry, ...], numbers: tuple[Number, ...]) -> _Variant:
    """A number is built in until it is seen to change.

    The oldest variant that fits is taken, so a call that has run once compiles nothing during a CUDA graph's capture.
    """
    variants = _variants(entries)
    steady = dict(enumerate(numbers)).items()
    for variant in variants:
        if variant.literals.items() <= steady:
            return variant
    literals = dict(steady & variants[-1].literals.items() if variants else steady)
    variant = _Variant(entries, numbers, literals)
    variants.append(variant)
    return variant


@functools.lru_cache(maxsize=4096)
def _program_for(
    variant: _Variant,
    extents: Extents,
    integers: tuple[int | None, ...],
    geometry: tuple[tuple[torch.dtype, torch.Size, tuple[int, ...]], ...],
) -> Program:
    check_extents(extents)
    values = {node: value for node, value in zip(variant.parameters, integers, strict=True) if value is not None}
    for slot, (_, shape, _) in enumerate(geometry):
        values.update({Node("size", torch.int64, value=(slot, d)): size for d, size in enumerate(shape)})

    actual = ranges(variant.checked, index_ranges(*extents) | {node: Interval(x, x) for node, x in values.items()})
    lowered, order = _guarded(variant, tuple(check.safety(actual) for check in variant.checks))

    roomy = index_ranges(*(max(extent, _ORDINARY_SIZE) for extent in extents))
    roomy.update({node: _with_room(value) for node, value in values.items() if node.dtype != torch.bool})
    layouts = tuple(layout_of(*capture) for capture in geometry)
    parameter_types = tuple(node.dtype for node in variant.parameters)
    return _specialised(lowered[:4], widths(ranges(order, roomy)), layouts, parameter_types)


def _with_room(value: int) -> Interval:
    reach = max(abs(value), _ORDINARY_SIZE)
    return Interval(-reach if value < 0 else 0, reach)


@functools.lru_cache(maxsize=1024)
def _guarded(variant: _Variant, safety: tuple[Safety, ...]) -> tuple[Lowered, list[Node]]:
    lowered = lower(variant.entries, variant.numbers, safety)
    return lowered, walk(lowered.score, lowered.visible, lowered.mask_poisoned)


@functools.lru_cache(maxsize=1024)
def _specialised(
    roots: tuple[Node, ...], known: Widths, layouts: tuple[Layout, ...], parameter_types: tuple[torch.dtype, ...]
) -> Program:
    score, score_poisoned, visible, mask_poisoned = roots
    can_fail = score_poisoned is not FALSE or mask_poisoned is not FALSE
    score, visible, mask_poisoned = narrow([score, visible, mask_poisoned], known)
    return Program(score, visible, mask_poisoned, can_fail, layouts, parameter_types)
