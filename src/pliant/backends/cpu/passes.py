"""The plan of each pass. It fills in its C++ `Job`, and runs it on PyTorch's threads."""

import math
from typing import Any

import torch
from torch import Tensor

from ...compiler.ir.graph import Axis
from ...runtime import threads
from ...runtime.structs import words
from ..sinks import deltas, gradient_of_sinks
from ..spec import Gradients, Inputs, Outputs, Spec, Tangents, Upstream, score_type, weights_shape
from . import jobs, sources
from .partition import (
    PITCH,
    Partition,
    Shape,
    backward_partition,
    forward_partition,
    padded,
    useful_threads,
    weights_partition,
)

_COPIES_BUDGET = 2**30  # bytes for the threads' copies of a kind of gradient; past it, fewer threads work
_WEIGHTS_PER = "pair", "key", "index"  # as `Per` in weights.cpp


class _Sweep:
    """A pass in the frame of `sweep.hpp`. Its results are like the output and like lse."""

    def __init__(self, spec: Spec, source: str) -> None:
        shape = Shape.of(spec)
        self.spec, self.out, self.team = spec, spec.out, useful_threads(shape, spec.threads)
        partition = forward_partition(shape, self.team)
        self.panels, self.parts = shape.batch * shape.kv_heads * partition.panels, partition.parts
        self.partials = self.panels * self.parts * partition.panel_size, 2 + padded(shape.value_width), PITCH
        self.library, self.real = sources.load_pass(source, spec), score_type(spec.dtype)
        self.fixed = jobs.problem(spec, shape, partition)

    def allocate(self, query: Tensor) -> tuple[Tensor, Tensor]:
        return self.out.empty(query), query.new_empty(self.out.shape[:3], dtype=self.real)

    def run(self, inputs: Inputs, tensors: dict[str, Any]) -> None:
        (attend, merge), layout = self.library
        partials = inputs.query.new_empty(self.partials, dtype=self.real) if self.parts > 1 else None
        job = jobs.pack(layout, self.spec, self.fixed, inputs, {**tensors, "partials": partials})
        threads.run(attend, self.panels * self.parts, job, self.team)
        if partials is not None:
            threads.run(merge, self.panels, job, self.team)


class Forward(_Sweep):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, "forward.cpp")
        self.fixed |= jobs.steps(out=self.out)

    def __call__(self, inputs: Inputs) -> Outputs:
        out, lse = self.allocate(inputs.query)
        max_scores = torch.empty_like(lse) if self.spec.settings.wants_max else None
        self.run(inputs, {"out.data": out, "lse": lse, "max_scores": max_scores, "sinks": inputs.sinks})
        return Outputs(out, lse, max_scores)


class ForwardMode(_Sweep):
    def __init__(self, spec: Spec) -> None:
        assert spec.tangents is not None
        super().__init__(spec, "tangents.cpp")
        score, out, query, key, value = spec.tangents
        self.fixed |= jobs.steps(out=out, tangent_out=self.out)
        self.fixed |= jobs.steps(tangent_query=query, tangent_key=key, tangent_value=value)
        self.fixed["tangent_score"] = sources.tangent_function(spec.program, score, spec.settings.is_indexed)

    def __call__(self, inputs: Inputs, tangents: Tangents) -> tuple[Tensor, Tensor]:
        out, lse = self.allocate(inputs.query)
        tensors = {"out.data": tangents.out, "lse": tangents.lse, "tangent_out.data": out, "tangent_lse": lse}
        self.run(inputs, tensors | {f"tangent_{name}.data": getattr(tangents, name) for name in Inputs._fields[:3]})
        return out, lse


class Weights:
    def __init__(self, spec: Spec) -> None:
        shape, (batch, heads, _, kv_len) = Shape.of(spec), spec.extents
        self.spec, self.per, self.team = spec, spec.settings.weights, useful_threads(shape, spec.threads)
        partition, hands = weights_partition(shape, self.team, joins_heads=self.per == "index")
        self.tasks = batch * shape.kv_heads // hands.head_span * hands.hands * partition.parts
        copies = batch, heads, hands.hands, kv_len
        self.sums = copies if self.per == "key" else weights_shape(self.per, spec.extents, spec.entries)
        self.library = sources.load_pass("weights.cpp", spec)
        self.fixed = jobs.problem(spec, shape, partition) | hands._asdict() | {"per": _WEIGHTS_PER.index(self.per)}

    def __call__(self, inputs: Inputs, lse: Tensor) -> Tensor:
        (find_weights,), layout = self.library
        sums = lse.new_zeros(self.sums)
        job = jobs.pack(layout, self.spec, self.fixed, inputs, {"lse": lse, "weights": sums})
        threads.run(find_weights, self.tasks, job, self.team)
        return (sums.sum(2) if self.per == "key" else sums).float()


class Backward:
    def __init__(self, spec: Spec) -> None:
        assert spec.trained is not None and spec.upstream is not None
        shape, shares_keys = Shape.of(spec), spec.key.shape[0] < spec.query.shape[0]
        self.spec, self.trained, self.team = spec, spec.trained, useful_threads(shape, spec.threads)
        self.derivative = sources.derivative(spec.program, self.trained.slots, spec.settings.is_indexed)
        batch_span, head_span = _spans(shape, shares_keys, self.derivative.sums)
        units = shape.batch // batch_span * shape.kv_heads // head_span
        partition, hands = backward_partition(shape, units, self.team)
        self.rounds, self.key_copies = (1, min(hands, _most_key_copies(spec))) if shape.lists else (hands, 1)
        hands, splits = self.rounds * self.key_copies, partition.parts // self.rounds
        self.pieces = units * hands * splits
        self.merges = shape.batch * shape.kv_heads * partition.q_tiles if splits > 1 else 0
        self.sums = _lasting_sums(spec, shape, partition, splits, self.key_copies)
        self.grads = {f"grad_{name}": getattr(spec, name).dense() for name in Inputs._fields[:3]}
        self.library = sources.load_pass("backward.cpp", spec)
        self.fixed = jobs.problem(spec, shape, partition) | dict.fromkeys(("query_sums", "key_sums", "value_sums"), 0)
        self.fixed |= jobs.steps(out=spec.upstream[0], grad_out=spec.upstream[1], **self.grads)
        self.fixed.update(derivative=self.derivative.function, scatters=self.derivative.scatters, rounds=self.rounds)
        self.fixed.update(hands=hands, shares_keys=shares_keys, batch_span=batch_span, head_span=head_span)

    def __call__(self, inputs: Inputs, upstream: Upstream) -> Gradients:
        ((differentiate, merge), layout), (out, lse, grad_out, grad_lse) = self.library, upstream
        captures = [inputs.trace.captures[slot] for slot in self.trained.slots]
        tasks, capture_sums = _capture_sums(captures, self.derivative.sums, self.pieces, self.team)
        grads = {f"{name}.data": grad.empty(out) for name, grad in self.grads.items()}
        sums = {name: lse.new_empty(shape) for name, shape in self.sums.items()}
        tensors = {"out.data": out, "grad_out.data": grad_out, "lse": lse, "grad_lse": grad_lse, **grads, **sums}
        job = jobs.pack(layout, self.spec, self.fixed, inputs, tensors)
        job += words([word for x in capture_sums for word in (x.data_ptr(), x.stride(0) if len(x) > 1 else 0)])
        for number in range(self.rounds):
            threads.run(differentiate, tasks, words([number]) + job, self.team)
        if self.merges:
            threads.run(merge, self.merges, words([self.rounds]) + job, self.team)
        if self.key_copies > 1:
            _add_copies(grads["grad_key.data"], sums["key_sums"], inputs.scale)
            _add_copies(grads["grad_value.data"], sums["value_sums"], 1)
        totals = [(x.sum(0) if len(x) > 1 else x[0]).to(y.dtype) for x, y in zip(capture_sums, captures, strict=True)]
        sinks = [gradient_of_sinks(inputs.sinks, lse, deltas(upstream))] if self.trained.sinks else []
        return Gradients.from_list([*grads.values(), *totals, *sinks], self.trained)


def _spans(shape: Shape, shares_keys: bool, sums: tuple[sources.CaptureSum, ...]) -> tuple[int, int]:
    """Returns how many batch entries and key heads one thread must take together, since they add to one gradient."""
    apart = Axis.HEAD if shares_keys else Axis.BATCH | Axis.HEAD
    for capture in sums:
        if capture.is_matrix:
            apart &= capture.own_axes
    return 1 if Axis.BATCH in apart else shape.batch, 1 if Axis.HEAD in apart else shape.kv_heads


def _capture_sums(
    captures: list[Tensor], sums: tuple[sources.CaptureSum, ...], pieces: int, team: int
) -> tuple[int, list[Tensor]]:
    """Returns the number of tasks, and zeros `[copies, *shape]` for each capture."""
    pairs = list(zip(captures, sums, strict=True))
    size = sum(capture.numel() * how.dtype.itemsize for capture, how in pairs if not how.is_matrix)
    tasks = min(pieces, team, math.ceil(_COPIES_BUDGET / size)) if size else pieces
    return tasks, [x.new_zeros((1 if how.is_matrix else tasks, *x.shape), dtype=how.dtype) for x, how in pairs]


def _most_key_copies(spec: Spec) -> int:
    numbers = sum(math.prod(x.shape[:3]) * padded(x.shape[3]) for x in (spec.key, spec.value))
    return math.ceil(_COPIES_BUDGET / (numbers * score_type(spec.dtype).itemsize))


def _add_copies(gradient: Tensor, copies: Tensor, factor: float) -> None:
    gradient.copy_(copies[..., : gradient.shape[3]].sum(2).mul_(factor))


def _lasting_sums(
    spec: Spec, shape: Shape, partition: Partition, splits: int, key_copies: int
) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the sums that outlast a task. There are none where each task finishes its heads."""
    keys, values = ((*x.shape[:2], key_copies, shape.kv_len, padded(x.shape[3])) for x in (spec.key, spec.value))
    queries = shape.batch, shape.kv_heads, partition.q_tiles, splits, padded(shape.width), PITCH
    if partition.parts > 1:
        return {"query_sums": queries, "key_sums": keys, "value_sums": values}
    return {"key_sums": keys, "value_sums": values} if key_copies > 1 else {}
