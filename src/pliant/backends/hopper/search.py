"""Asks the tuner for the kernels of a pass."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ...compiler.program import Program
from ...runtime import tuner
from ...runtime.nvrtc import Source
from ..problem import Problem
from .config import MAX_SHARED_BYTES, Operands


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
        which, variant, *length_classes = self.key
        source = which.source(variant.program, variant.operands, self.ranked()[0], variant.extra)
        return torch.cuda.get_device_name(self.device), repr(length_classes), repr(source)


def operands_of(problem: Problem) -> Operands:
    qk_width, v_width = (problem.query.shape[3] + 15) // 16 * 16, (problem.value.shape[3] + 15) // 16 * 16
    return Operands(problem.query.dtype, qk_width, v_width, problem.tiles is not None, problem.scale > 0)


def kernels_for(which: Pass, problem: Problem, extra: Any, trial: Callable[[Any], Any]) -> Any:
    variant = Variant(problem.mods.program, operands_of(problem), extra, problem.query.device)
    q_len, kv_len = problem.query.shape[2], problem.key.shape[2]
    # Lengths within a factor of four share a tuning.
    key = which, variant, q_len.bit_length() // 2, kv_len.bit_length() // 2
    return tuner.select(_Search(key, variant.device, trial), problem.options)
