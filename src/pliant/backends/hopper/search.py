"""Asks the tuner for the kernels of a pass."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ...compiler.program import Program
from ...runtime import nvrtc, tuner
from ...runtime.nvrtc import Source
from ..problem import Problem
from .config import MAX_SHARED_BYTES, Operands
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


class _Search(NamedTuple):
    key: tuple[Pass, Variant, int, int]
    device: torch.device
    trial: Callable[[Any], Any]

    def ranked(self) -> list[Any]:
        which, variant, *_ = self.key
        return which.configs(variant.operands, variant.program)

    def fits(self, config: Any) -> bool:
        return config.shared_bytes(self.key[1].operands) <= MAX_SHARED_BYTES

    def build(self, config: Any) -> Any:
        return self.key[0].load(self.key[1], config)

    def identity(self) -> Iterable[str]:
        _, variant, *length_classes = self.key
        source = self.likeliest_source()
        policies = repr((variant.operands, variant.extra, length_classes))
        return torch.cuda.get_device_name(self.device), source.name, source.files["mods.h"], policies

    def former_identity(self) -> Iterable[str] | None:
        _, variant, *length_classes = self.key
        if variant.operands.drops or not variant.operands.sums_queries:
            return None
        return (
            torch.cuda.get_device_name(self.device),
            repr(length_classes),
            repr(as_first_released(self.likeliest_source(), variant.program)),
        )

    def likeliest_source(self) -> Source:
        which, variant, *_ = self.key
        return which.source(variant.program, variant.operands, self.ranked()[0], variant.extra)


def operands_of(problem: Problem, sums_queries: bool = True) -> Operands:
    qk_width, v_width = (problem.query.shape[3] + 15) // 16 * 16, (problem.value.shape[3] + 15) // 16 * 16
    policies = problem.tiles is not None, problem.scale > 0, problem.dropout is not None, sums_queries
    return Operands(problem.query.dtype, qk_width, v_width, *policies)


def variant_of(problem: Problem, extra: Any, sums_queries: bool = True) -> Variant:
    return Variant(problem.mods.program, operands_of(problem, sums_queries), extra, problem.query.device)


def kernels_for(which: Pass, variant: Variant, problem: Problem, trial: Callable[[Any], Any]) -> Any:
    q_len, kv_len = problem.query.shape[2], problem.key.shape[2]
    # Lengths within a factor of four share a tuning.
    key = which, variant, q_len.bit_length() // 2, kv_len.bit_length() // 2
    return tuner.select(_Search(key, variant.device, trial), problem.options)


@functools.lru_cache(maxsize=1024)
def compile_ahead(which: Pass, variant: Variant) -> None:
    """Starts on the likeliest kernel in the background."""
    program, operands, extra, _ = variant
    config = next(x for x in which.configs(operands, program) if x.shared_bytes(operands) <= MAX_SHARED_BYTES)
    nvrtc.compile_ahead(which.source(program, operands, config, extra))
