"""Attention over one rank's queries, a stage of keys at a time.

The backward pass fetches the keys again, so none are kept in between. Given the output and lse of the whole row, a
back end's gradients for some of its keys are exact terms of the whole gradient, so nothing is computed twice.

Sinks are added once, after the stages merge. Dropout uses positions within a stage, so each has its own seeds.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.dropout import draw_seeds
from ..backends.sinks import with_sinks
from ..backends.spec import Inputs, Outputs, Settings, Trained, Upstream, score_type
from ..backends.tensor_spec import empty_in_order_of
from ..compiler.trace.tracer import Mod
from ..errors import UntraceableError
from ..serving.merging import merge
from ..torch_ops import dispatch, tracing
from ..torch_ops.tracing import Call
from .exchange import FetchAll, as_rows, fetch, from_rows, give_back
from .shard import Shard, Stage


class _InGlobalPositions:
    """Gives a mod global positions from two tables. Those are captures, so all stages share one kernel."""

    def __init__(self, mod: Mod, tables: tuple[Tensor, Tensor], lengths: tuple[int, int]) -> None:
        self.func, self.tables, self.lengths = mod, tables, lengths  # errors cite `func`, as they do a partial's

    def __call__(self, *arguments: Any) -> Any:
        # The clamp changes no value. It gives the compiler the range, to drop guards and to keep to 32 bits.
        sides = zip(self.tables, arguments[-2:], self.lengths, strict=True)
        return self.func(*arguments[:-2], *(table[i].long().clamp(0, length - 1) for table, i, length in sides))


class Attention:
    """One call on one rank. The constructor does all that can fail before a transfer, and `run` communicates.

    Attributes:
        inputs: None if a mod cannot be compiled.
        stand_ins: placeholder position tables for tracing. Each stage replaces them.
    """

    def __init__(self, call: Call, lengths: tuple[int, int], shard: Shard, group: dist.ProcessGroup) -> None:
        self.call, self.sinks = call._replace(sinks=None), call.sinks
        self.lengths, self.shard, self.group = lengths, shard, group
        self.inputs: Inputs | None = None
        self.stand_ins = shard.query_positions.new_zeros(1), shard.key_positions.new_zeros(1)
        with contextlib.suppress(UntraceableError):
            self.inputs = tracing.traced(self._located(self.stand_ins))
        self.rows, self.seeds = as_rows(call.key, call.value), self._draw()
        self.fetched = fetch(self.rows.detach(), shard.transfers, group, keep_all=self.inputs is None)

    @property
    def captures(self) -> tuple[Tensor, ...]:
        return () if self.inputs is None else self.inputs.trace.captures

    def run(self) -> Outputs:
        query, rows = self.call.query, self.rows
        if self.inputs is None:
            total = self._run_uncompiled(query, rows)
        else:
            slots = [slot for table in self.stand_ins for slot, x in enumerate(self.captures) if x is table]
            stages = _Stages(self.call.settings, self.inputs, slots, self.seeds, self.shard, self.group)
            total = Outputs(*_StagedAttention.apply(stages, self.fetched, query, rows, *self.captures))
        return total if self.sinks is None else with_sinks(total, self.sinks)

    def _draw(self) -> list[Tensor | None]:
        """Returns each stage's seeds. Ranks often share a seed, so the rank and stage are XORed into it."""
        count = len(self.shard.stages)
        if not self.call.dropout_p:
            return [None] * count
        seeds, first = draw_seeds(self.call.query), self.group.rank() * count
        return [seeds ^ number for number in range(first, first + count)]

    def _located(self, tables: tuple[Tensor, Tensor]) -> Call:
        mods = self.call.score_mod, self.call.mask_mod
        score_mod, mask_mod = (None if mod is None else _InGlobalPositions(mod, tables, self.lengths) for mod in mods)
        return self.call._replace(score_mod=score_mod, mask_mod=mask_mod)

    def _run_uncompiled(self, query: Tensor, rows: Tensor) -> Outputs:
        """Runs an untraceable mod under autograd, which finds its captures and keeps every stage's keys."""
        fetched = FetchAll.apply(rows, self.fetched, self.shard.transfers, self.group)
        total = _of_no_keys(query, rows, self.call.settings.wants_max)
        # A rank whose queries see nothing must still take part in the backward pass.
        total = total._replace(out=total.out + query[:0].sum() + fetched[0][:0].sum())
        for stage, seeds, stage_rows in zip(self.shard.stages, self.seeds, fetched, strict=True):
            if len(stage_rows):
                call = self._located((self.shard.query_positions, stage.key_positions))
                key, value = from_rows(stage_rows, query.shape[3])
                call = call._replace(key=key, value=value, blocks=stage.blocks)
                total = _merged(total, tracing.attend(call, seeds), call.settings.softmax)
        return total._replace(out=total.out.to(query.dtype))


class _Stages:
    """A traced call's forward and backward. It holds no tensor that autograd tracks, so checkpointing works."""

    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        table_slots: list[int],
        seeds: list[Tensor | None],
        shard: Shard,
        group: dist.ProcessGroup,
    ) -> None:
        self.settings, (_, self.rest) = settings, inputs.split()
        self.table_slots, self.seeds, self.shard, self.group = table_slots, seeds, shard, group

    def forward(self, fetched: Iterator[Tensor], query: Tensor, rows: Tensor, captures: list[Tensor]) -> Outputs:
        total = None
        try:
            for inputs in self._each_stage(query, fetched, captures):
                if inputs.key.shape[2]:
                    total = _merged(total, dispatch.forward(self.settings, inputs), self.settings.softmax)
        except Exception:
            for _ in fetched:  # the other ranks still need this one's keys
                pass
            raise
        out, lse, max_scores = total or _of_no_keys(query, rows, self.settings.wants_max)
        return Outputs(out.to(query.dtype), lse, max_scores)

    def backward(
        self, trained: Trained, upstream: Upstream, query: Tensor, rows: Tensor, captures: list[Tensor]
    ) -> list[Tensor]:
        """Returns the gradients of the query, the rows and each trained capture."""
        local = query, *(captures[slot] for slot in trained.slots)
        sums = [torch.zeros_like(x, dtype=score_type(x.dtype)) for x in local]

        def differentiate(inputs: Inputs) -> Tensor:
            if not inputs.key.shape[2]:
                return rows[:0]
            grads = dispatch.backward(self.settings, inputs, trained, upstream)
            for total, term in zip(sums, (grads.query, *grads.captures), strict=True):
                total += term
            return as_rows(grads.key, grads.value)

        stages = self._each_stage(query, fetch(rows, self.shard.transfers, self.group), captures)
        grad_rows = give_back(map(differentiate, stages), rows, self.shard.transfers, self.group)
        grad_query, *grad_captures = (total.to(x.dtype) for total, x in zip(sums, local, strict=True))
        return [grad_query, grad_rows, *grad_captures]

    def _each_stage(self, query: Tensor, fetched: Iterator[Tensor], captures: list[Tensor]) -> Iterator[Inputs]:
        return map(functools.partial(self._inputs, query, captures), self.shard.stages, self.seeds, fetched)

    def _inputs(
        self, query: Tensor, captures: list[Tensor], stage: Stage, seeds: Tensor | None, rows: Tensor
    ) -> Inputs:
        tables = dict(zip(self.table_slots, (self.shard.query_positions, stage.key_positions), strict=True))
        tensors = query, *from_rows(rows, query.shape[3]), None, seeds, stage.blocks.tensors[0]
        located = [tables.get(slot, x) for slot, x in enumerate(captures)]
        return Inputs.joined((*tensors, *located), self.rest)._replace(tiles=stage.blocks.tiles)


class _StagedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stages: _Stages, fetched: Iterator[Tensor], query: Tensor, rows: Tensor, *captures: Tensor
    ) -> tuple[Any, ...]:
        out, lse, max_scores = stages.forward(fetched, query, rows, list(captures))
        ctx.stages = stages
        ctx.save_for_backward(out, lse, query, rows, *captures)
        if max_scores is not None:
            ctx.mark_non_differentiable(max_scores)
        return out, lse, max_scores

    @staticmethod
    @torch.compiler.disable
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        (out, lse, query, rows, *captures), needed = ctx.saved_tensors, ctx.needs_input_grad[4:]
        trained = Trained(tuple(slot for slot, x in enumerate(needed) if x))
        grads = iter(ctx.stages.backward(trained, Upstream(out, lse, grad_out, grad_lse), query, rows, captures))
        return None, None, *(next(grads) if is_needed else None for is_needed in (True, True, *needed))


def _of_no_keys(query: Tensor, rows: Tensor, wants_max: bool) -> Outputs:
    lse = query.new_full(query.shape[:3], -torch.inf, dtype=score_type(query.dtype))
    out = empty_in_order_of(query, (*lse.shape, rows.shape[3] - query.shape[3])).zero_()
    return Outputs(out, lse, lse.clone() if wants_max else None)


def _merged(a: Outputs | None, b: Outputs, softmax: bool) -> Outputs:
    """Merges the results for two disjoint sets of keys. The output has lse's dtype."""
    if a is None:
        return b
    if not softmax:
        return a._replace(out=a.out.to(a.lse.dtype) + b.out)
    out, lse = merge([a.out.to(a.lse.dtype), b.out], [a.lse, b.lse])
    max_scores = None if a.max_scores is None or b.max_scores is None else torch.maximum(a.max_scores, b.max_scores)
    return Outputs(out, lse, max_scores)
