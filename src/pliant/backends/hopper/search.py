"""Asks the tuner for the kernels of a pass."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ...compiler.program import Program
from ...compiler.strips import with_poison_as_terms
from ...runtime import nvrtc, tuner
from ...runtime.nvrtc import Source
from ..problem import Problem
from .config import MAX_SHARED_BYTES, Operands, sheet_itemsize
from .first_tunings import as_first_released


class Variant(NamedTuple):
    """All that a pass is compiled for, except its configuration."""

    program: Program
    operands: Operands
    extra: Any  # forward, whether it tracks the maximum; backward, the trained slots
    device: torch.device


class Pass(NamedTuple):
    configs: Callable[[Operands, Program], list[Any]]
    source: Callable[[Program, Operands, Any, Any], Source]
    load: Callable[[Variant, Any], Any]  # from a configuration to its kernels

    def likeliest_source(self, variant: Variant) -> Source:
        program, operands, extra, _ = variant
        config = next(x for x in self.configs(operands, program) if x.shared_bytes(operands) <= MAX_SHARED_BYTES)
        return self.source(program, operands, config, extra)


class _Search(NamedTuple):
    key: tuple[Pass, Variant, int, int]
    device: torch.device
    trial: Callable[[Any], Any]
    original: Program

    def ranked(self) -> list[Any]:
        which, variant, *_ = self.key
        return which.configs(variant.operands, variant.program)

    def fits(self, config: Any) -> bool:
        return config.shared_bytes(self.key[1].operands) <= MAX_SHARED_BYTES

    def build(self, config: Any) -> Any:
        return self.key[0].load(self.key[1], config)

    def identity(self) -> Iterable[str]:
        which, variant, *length_classes = self.key
        source, policies = which.likeliest_source(variant), repr((variant.operands, variant.extra, length_classes))
        return torch.cuda.get_device_name(self.device), source.name, source.files["mods.h"], policies

    def former_identity(self) -> Iterable[str] | None:
        which, (_, operands, extra, _), *length_classes = self.key
        if operands.drops or not operands.sums_queries:
            return None
        operands = operands._replace(sheet_itemsize=0)
        source = which.source(self.original, operands, which.configs(operands, self.original)[0], extra)
        former = as_first_released(source, self.original)
        return torch.cuda.get_device_name(self.device), repr(length_classes), repr(former)


def variant_of(problem: Problem, extra: Any, sums_queries: bool = True) -> Variant:
    program, query = _for_strips(problem.mods.program), problem.query
    qk_width, v_width = (query.shape[3] + 15) // 16 * 16, (problem.value.shape[3] + 15) // 16 * 16
    policies = problem.tiles is not None, problem.scale > 0, problem.dropout is not None
    sheet = sheet_itemsize(program, max(qk_width, v_width))
    return Variant(
        program, Operands(query.dtype, qk_width, v_width, *policies, sheet, sums_queries), extra, query.device
    )


@functools.lru_cache(maxsize=1024)
def _for_strips(program: Program) -> Program:
    return dataclasses.replace(program, score=with_poison_as_terms(program.score))


def kernels_for(which: Pass, variant: Variant, problem: Problem, trial: Callable[[Any], Any]) -> Any:
    q_len, kv_len = problem.query.shape[2], problem.key.shape[2]
    # Lengths within a factor of four share a tuning.
    key = which, variant, q_len.bit_length() // 2, kv_len.bit_length() // 2
    return tuner.select(_Search(key, variant.device, trial, problem.mods.program), problem.options)


@functools.lru_cache(maxsize=1024)
def compile_ahead(which: Pass, variant: Variant) -> None:
    nvrtc.compile_ahead(which.likeliest_source(variant))
