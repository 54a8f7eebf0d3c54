"""Evaluates a mod at given positions with PyTorch: through its graph if it is traceable, and otherwise directly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import UntraceableError, warn_once
from ..torch_internals import values_are_unknown
from . import untraced
from .binding import bind, on_device
from .faults import raise_if_poisoned
from .ir.evaluator import Evaluator
from .ir.graph import INDEX_NAMES, Axis
from .ir.program import Extents
from .limits import check_extents
from .trace.tape import Trace, raises_on
from .trace.tracer import Mod, trace


def warn_untraceable(error: UntraceableError) -> None:
    cause = str(error).partition("\n")[0]  # FX's interpreter appends lines of its own
    warn_once(f"pliant cannot compile {cause}. That mod runs on the slow reference back end.")


class DenseMod:
    """A mod or its trace, ready to evaluate. It is a score mod if `score_dtype` is given, and otherwise a mask mod."""

    def __init__(
        self, mod: Mod | Trace, extents: Extents, device: torch.device, score_dtype: torch.dtype | None = None
    ) -> None:
        if not any(isinstance(size, torch.SymInt) for size in extents):
            check_extents(extents)
        self.mod: Any = mod
        self.device = device
        self.trace = mod if isinstance(mod, Trace) else _try_to_trace(mod, device, score_dtype)
        if self.trace is not None:
            self.trace = on_device(self.trace, device)
            self.mods = bind(self.trace, extents)

    def visibility(self, positions: Sequence[Tensor], wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mask and its poison flag, which are valid only where `wanted`. All arguments broadcast."""
        if self.trace is None:
            return untraced.evaluate(self.mod, positions, wanted), wanted.new_zeros(())
        evaluate = self._checked(self.trace, positions, wanted, wanted.new_zeros((), dtype=torch.float32))
        return evaluate(self.mods.program.visible), evaluate(self.mods.program.poisoned)

    def score(self, score: Tensor, positions: Sequence[Tensor], wanted: Tensor) -> Tensor:
        if self.trace is None:
            return untraced.evaluate(self.mod, [score, *positions], wanted)
        return self._checked(self.trace, positions, wanted, score)(self.mods.program.score)

    def _checked(self, trace: Trace, positions: Sequence[Tensor], wanted: Tensor, score: Tensor) -> Evaluator:
        inputs = dict(zip(INDEX_NAMES, positions, strict=True), score=score)
        if self.mods.program.can_fail and raises_on(self.device):
            raise_if_poisoned(trace, inputs, wanted, wanted)
        return self.mods.evaluator(self.device, inputs)

    def reads(self) -> Axis:
        """Returns the axes that a mask mod depends on. Only the batch and the head are reliable."""
        if self.trace is not None:
            return self.mods.program.mask_reads
        return untraced.reads(self.mod, self.device)


def _try_to_trace(mod: Mod, device: torch.device, score_dtype: torch.dtype | None) -> Trace | None:
    if values_are_unknown():  # torch.compile or torch.export records the mod's operations itself
        return None
    score_mod, mask_mod = (None, mod) if score_dtype is None else (mod, None)
    try:
        return trace(score_mod, mask_mod, score_dtype or torch.float32, device)
    except UntraceableError as error:
        warn_untraceable(error)
        return None
