"""The plan of each pass: what it allocates, and which kernels it launches."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...runtime.triton_launcher import Gpu, Options, gpu_of, pointer_to
from ...sparsity.tile_map import ceil_div
from .. import capture_sums
from ..key_parts import KeyParts
from ..sinks import deltas, gradient_of_sinks
from ..spec import Choose, Gradients, Inputs, Outputs, Spec, Tangents, Upstream
from ..stored_keys import FIRST_WITH_FLOAT8
from ..streaming import fits_one_tile
from ..tensor_spec import contiguous
from .kernels.backward import Incoming, KeyGradients, RowTerms
from .kernels.forward import Operands, Results, Statistic
from .kernels.merge import Merging, Partials, merge
from .kernels.rows import SPAN, View
from .kernels.tangents import RowResults
from .kernels.weights import Weighing
from .launch import Launch, StreamingLaunch, key_grid, query_grid, view_steps
from .listed_keys import ListedKeys
from .mods import listing
from .search import decoding_shape, example_results
from .tilings import Role

__all__ = ["Backward", "Decoding", "Forward", "ForwardMode", "StreamingBackward", "Weights", "has_float8", "listing"]


def has_float8(device: torch.device) -> bool:
    target = gpu_of(device).chip.target
    return target.backend == "cuda" and divmod(target.arch, 10) >= FIRST_WITH_FLOAT8


class _Results:
    """Allocates the final `Results`. The output stands in for whatever is absent or unwanted."""

    def __init__(self, spec: Spec) -> None:
        self.out, self.dtype, self.wanted = spec.out, spec.dtype, (spec.keeps_lse, spec.settings.wants_max)
        self.steps = view_steps(self.out, self.dtype.itemsize)

    def __call__(self, like: Tensor, sinks: Tensor | None) -> tuple[Results, Outputs]:
        (shape, strides, _), (keeps_lse, wants_max) = self.out, self.wanted
        out = like.new_empty_strided(shape, strides, dtype=self.dtype)
        lse = like.new_empty(shape[:3], dtype=torch.float32) if keeps_lse else None
        max_scores = like.new_empty(shape[:3], dtype=torch.float32) if wants_max else None
        statistics = [Statistic(out, -1) if x is None else Statistic(x, 0) for x in (lse, max_scores)]
        of_sinks = (out, 0) if sinks is None else (sinks, 1)
        results = Results(View(out, *self.steps), statistics[0], statistics[1], *of_sinks, 1)
        return results, Outputs(out, lse, max_scores)


class Forward:
    def __init__(self, spec: Spec, choose: Choose) -> None:
        self.results = _Results(spec)
        if fits_one_tile(spec):
            self.attend: Launch = StreamingLaunch(spec, choose, Role.STREAMING_FORWARD, [self.results.out])
        else:
            self.attend = Launch(spec, choose, Role.FORWARD, query_grid(spec), [self.results.out])

    def __call__(self, inputs: Inputs) -> Outputs:
        results, outputs = self.results(inputs.query, inputs.sinks)
        self.attend(inputs, results)
        return outputs


class Decoding:
    """Splits the live keys across the card, and merges what the splits find.

    The number of splits ignores the cache's length, so a growing cache keeps its kernels. Every forward pass under an
    index mask is planned here: with many tokens, it has one split.
    """

    def __init__(self, spec: Spec, choose: Choose) -> None:
        out, self.gpu = spec.out, gpu_of(spec.device)
        batch, heads, q_len, width = out.shape
        groups = batch * heads // spec.group, spec.group * q_len
        slices, rows = query_grid(spec) if spec.settings.is_indexed else groups
        tallest, residents = decoding_shape(spec, rows)
        room = residents * self.gpu.chip.multiprocessors
        self.splits = splits = max(1, room // (slices * ceil_div(rows, tallest)))
        self.results = _Results(spec)
        self.attend = Launch(spec, choose, Role.DECODE, (splits * slices, rows), [out], splits > 1)
        if splits > 1:
            self.steps = view_steps(contiguous(splits * batch, heads, q_len, width), 4)
            self.ends = [splits * batch * heads * q_len * (width + n) for n in range(3)]  # of the three `Partials`
            self.sizes = splits, batch * heads * q_len, heads, q_len, width // SPAN.value
            self.merger, self.merging = _merger(self.gpu, spec.dtype, splits <= 8, spec.settings.softmax)
            self.merging_programs = batch * heads * q_len * ceil_div(width, self.merging.columns)

    def __call__(self, inputs: Inputs) -> Outputs:
        results, outputs = self.results(inputs.query, inputs.sinks)
        if self.splits == 1:
            self.attend(inputs, results)
        else:
            found = inputs.query.new_empty(self.ends[2], dtype=torch.float32)
            lse, max_scores = Statistic(found, self.ends[0]), Statistic(found, self.ends[1])
            self.attend(inputs, Results(View(found, *self.steps), lse, max_scores, found, 0, self.splits))
            self.gpu.launch(self.merger, self.merging_programs, (Partials(found, *self.sizes), results, self.merging))
        return outputs


@functools.cache
def _merger(gpu: Gpu, dtype: torch.dtype, has_few_splits: bool, softmax: bool) -> tuple[Any, Merging]:
    merging, floats = (
        Merging(*((8, 128) if has_few_splits else (64, 64)), gpu.launches_early, softmax),
        pointer_to(torch.float32),
    )
    arguments = Partials(floats, 0, 0, 0, 0, 0), example_results(dtype), merging
    return gpu.kernel(merge, arguments, Options(launch_pdl=merging.starts_early)), merging


class Backward:
    def __init__(self, spec: Spec, choose: Choose) -> None:
        assert spec.upstream is not None and spec.trained is not None
        (batch, heads, q_len, _), (kv_batch, kv_heads, *_) = spec.extents, spec.key.shape
        self.spec, self.trained, self.grads = (
            spec,
            spec.trained,
            [x.dense() for x in (spec.query, spec.key, spec.value)],
        )
        self.terms_shape = 2, batch, heads, ceil_div(q_len, SPAN.value) * SPAN.value
        others = [*spec.upstream, *self.grads]
        self.steps = [view_steps(x, spec.dtype.itemsize) for x in others]
        self.for_queries = Launch(spec, choose, Role.QUERY_GRADIENTS, query_grid(spec), others)
        if self.for_queries.variation.adds_to_keys:
            self.for_keys: ListedKeys | Launch = ListedKeys(self.for_queries)
        else:
            self.for_keys = Launch(spec, choose, Role.KEY_GRADIENTS, key_grid(spec, kv_batch * kv_heads), others)

    def __call__(self, inputs: Inputs, upstream: Upstream) -> Gradients:
        lse, grads = upstream.lse, [layout.empty(inputs.query) for layout in self.grads]
        incoming, views = _views(upstream, grads, self.steps)
        terms, for_keys = RowTerms(*lse.new_empty(self.terms_shape)), self.for_keys

        def sweep_keys(totals: list[Tensor]) -> None:
            if isinstance(for_keys, ListedKeys):
                for_keys(inputs, incoming, terms, views, totals)
            else:
                self.for_queries(inputs, incoming, terms, views.query, (*totals, 0))  # a tuple must not be empty

        trained = [inputs.trace.captures[slot] for slot in self.trained.slots]
        captures = capture_sums.summed(trained, self.spec.is_deterministic, sweep_keys)
        if isinstance(for_keys, Launch):
            for_keys(inputs, incoming, terms, KeyGradients(views.key, views.value, inputs.key.shape[0]))
        sinks = gradient_of_sinks(inputs.sinks, lse, terms.delta[..., : lse.shape[2]]) if self.trained.sinks else None
        return Gradients(grads[0], grads[1], grads[2], captures, sinks)


class StreamingBackward:
    """One launch. If a row is longer than a tile, it finds the gradients of the captures alone."""

    def __init__(self, spec: Spec, choose: Choose) -> None:
        assert spec.upstream is not None and spec.trained is not None
        self.spec, self.trained, self.is_whole = spec, spec.trained, fits_one_tile(spec)
        self.parts = [KeyParts(x, *spec.extents[:2]) for x in (spec.key, spec.value)]
        self.grads = [spec.query.dense(), *[x.layout for x in self.parts]]
        others = [*spec.upstream, *self.grads]
        self.steps = [view_steps(x, spec.dtype.itemsize) for x in others]
        role = Role.STREAMING_BACKWARD if self.is_whole else Role.CAPTURE_GRADIENTS
        self.differentiate = StreamingLaunch(spec, choose, role, others)

    def __call__(self, inputs: Inputs, upstream: Upstream) -> Gradients:
        grads = [layout.empty(inputs.query) for layout in self.grads] if self.is_whole else list(inputs[:3])
        incoming, views = _views(upstream, grads, self.steps)
        trained = [inputs.trace.captures[slot] for slot in self.trained.slots]
        launch = lambda totals: self.differentiate(inputs, incoming, views, (*totals, 0))
        captures = capture_sums.summed(trained, self.spec.is_deterministic, launch)
        sinks = gradient_of_sinks(inputs.sinks, upstream.lse, deltas(upstream)) if self.trained.sinks else None
        key, value = map(KeyParts.summed, self.parts, grads[1:]) if self.is_whole else grads[1:]
        return Gradients(grads[0], key, value, captures, sinks)


class ForwardMode:
    def __init__(self, spec: Spec, choose: Choose) -> None:
        assert spec.tangents is not None
        _, out, *given = spec.tangents
        primals, self.out = (spec.query, spec.key, spec.value), spec.out
        others = [*[x or primal for x, primal in zip(given, primals, strict=True)], out, self.out]
        self.steps = [view_steps(x, spec.dtype.itemsize) for x in others]
        self.push = Launch(spec, choose, Role.FORWARD, query_grid(spec), others)

    def __call__(self, inputs: Inputs, tangents: Tangents) -> tuple[Tensor, Tensor]:
        given = [primal if x is None else x for x, primal in zip(tangents[2:], inputs[:3], strict=True)]
        out, lse = self.out.empty(inputs.query), torch.empty_like(tangents.lse)
        views = [View(x, *steps) for x, steps in zip((*given, tangents.out, out), self.steps, strict=True)]
        self.push(inputs, Operands(*views[:3]), RowResults(views[3], tangents.lse), RowResults(views[4], lse))
        return out, lse


class Weights:
    """Each element has one writer, so the bits repeat. If an entry's heads span several programs, each has a part."""

    def __init__(self, spec: Spec, choose: Choose) -> None:
        (batch, heads, q_len, kv_len), per = spec.extents, spec.settings.weights
        self.starts_as_zeros, self.is_by_entry = per == "pair" and spec.settings.block_size is not None, per == "index"
        if per == "key":
            self.weigh = Launch(spec, choose, Role.KEY_GRADIENTS, key_grid(spec, batch * heads), [])
        else:
            self.weigh = Launch(spec, choose, Role.FORWARD, query_grid(spec), [])
        self.shape: tuple[int, ...] = (batch, heads, kv_len) if per == "key" else spec.extents
        if self.is_by_entry:
            assert spec.entries is not None
            (_, lists, _, count), (slices, sharers) = spec.entries, query_grid(spec)
            self.shape = batch, lists, heads // lists // sharers, q_len, self.weigh.programs // slices, count

    def __call__(self, inputs: Inputs, lse: Tensor) -> Tensor:
        found = lse.new_zeros(self.shape) if self.starts_as_zeros else lse.new_empty(self.shape)
        self.weigh(inputs, Weighing(lse, found))
        if not self.is_by_entry:
            return found
        return found.squeeze((2, 4)) if self.shape[2] == self.shape[4] == 1 else found.sum((2, 4))


def _views(upstream: Upstream, grads: list[Tensor], steps: list[tuple[int, ...]]) -> tuple[Incoming, Operands]:
    out, lse, grad_out, grad_lse = upstream
    views = [View(x, *strides) for x, strides in zip((out, grad_out, *grads), steps, strict=True)]
    return Incoming(
        views[0], views[1], lse, lse if grad_lse is None else grad_lse, int(grad_lse is not None)
    ), Operands(*views[2:])
