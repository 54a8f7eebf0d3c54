"""From a trace to a program, through caches: graph work happens only when a structure, or a class of sizes, is new."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import warn_once
from ..torch_internals import check_has_memory
from .ir.evaluator import Evaluator, moved
from .ir.graph import FALSE, Axis, Node, Number, const, rewrite, walk
from .ir.intervals import Interval
from .ir.program import Extents, Layout, Program
from .limits import check_extents
from .passes.bounds import index_ranges, ranges
from .passes.lower import Lowered, Safety, lower
from .passes.narrow import Widths, narrow, widths
from .trace.tape import NUMBER_TYPES, Entry, Trace

# Widths are proved for sizes of at least this, so that small calls share the program of ordinary ones.
_ORDINARY_SIZE = 2**14


class Mods(NamedTuple):
    """A program with the values of one call."""

    program: Program
    captures: tuple[Tensor, ...]
    parameters: tuple[Number, ...]

    @classmethod
    def of(cls, program: Program, parameter_places: tuple[int, ...], trace: Trace) -> "Mods":
        return cls(program, trace.captures, tuple([trace.numbers[place] for place in parameter_places]))

    def evaluator(self, device: torch.device, inputs: Mapping[str, Tensor]) -> Evaluator:
        return Evaluator(inputs, self.captures, self.parameters, device)


def on_device(trace: Trace, device: torch.device) -> Trace:
    for capture in trace.captures:
        if capture.device != device:
            warn_once(f"a mod reads a tensor on {capture.device} in a call on {device}, so every call copies it there")
            return trace._replace(captures=tuple(moved(capture, device) for capture in trace.captures))
    return trace


def bind(trace: Trace, extents: Extents) -> Mods:
    return Mods.of(*program_for(trace, extents), trace)


def program_for(trace: Trace, extents: Extents) -> tuple[Program, tuple[int, ...]]:
    """Returns the program for these sizes, and the places of its parameters among the trace's numbers."""
    entries, numbers, captures, _ = trace
    return _bound(entries, numbers, extents, tuple(map(_geometry_of, captures)))


def _geometry_of(capture: Tensor) -> tuple[torch.dtype, torch.Size, tuple[int, ...]]:
    check_has_memory(capture)
    return capture.dtype, capture.shape, capture.stride()


@functools.lru_cache(maxsize=4096)
def _bound(entries: tuple[Entry, ...], numbers: tuple[Number, ...], extents: Extents, geometry: Any) -> tuple[Any, Any]:
    """The one lookup that a repeated call pays for."""
    variant = _variant_for(entries, numbers)
    parameters = [numbers[place] for place in variant.parameter_places]
    integers = tuple([None if type(value) is float else value for value in parameters])
    return _specialised_for(variant, extents, integers, geometry), tuple(variant.parameter_places)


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
def _specialised_for(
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
    reads = _reads(lowered[2:4], tuple(tuple(stride == 0 for stride in strides) for *_, strides in geometry))
    return _specialised(lowered[:4], widths(ranges(order, roomy)), layouts, parameter_types, reads)


@functools.lru_cache(maxsize=1024)
def _reads(roots: tuple[Node, ...], is_expanded: tuple[tuple[bool, ...], ...]) -> Axis:
    """Returns the axes that `roots` depend on. An index into an expanded dimension of a capture does not count."""

    def drop_indices(node: Node) -> Node:
        if node.op != "load":
            return node
        pairs = zip(node.args, is_expanded[node.value[0]], strict=True)
        return node.with_args(const(0, index.dtype) if is_idle else index for index, is_idle in pairs)

    return functools.reduce(operator.or_, (root.reads for root in rewrite(roots, drop_indices)))


def _with_room(value: int) -> Interval:
    reach = max(abs(value), _ORDINARY_SIZE)
    return Interval(-reach if value < 0 else 0, reach)


@functools.lru_cache(maxsize=1024)
def _guarded(variant: _Variant, safety: tuple[Safety, ...]) -> tuple[Lowered, list[Node]]:
    lowered = lower(variant.entries, variant.numbers, safety)
    return lowered, walk(lowered.score, lowered.visible, lowered.mask_poisoned)


@functools.lru_cache(maxsize=1024)
def _specialised(
    roots: tuple[Node, ...],
    known: Widths,
    layouts: tuple[Layout, ...],
    parameter_types: tuple[torch.dtype, ...],
    reads: Axis,
) -> Program:
    score, score_poisoned, visible, mask_poisoned = roots
    can_fail = score_poisoned is not FALSE or mask_poisoned is not FALSE
    score, visible, mask_poisoned = narrow([score, visible, mask_poisoned], known)
    return Program(score, visible, mask_poisoned, reads, can_fail, layouts, parameter_types)
