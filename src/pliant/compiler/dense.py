"""Evaluates any mod at given positions with PyTorch: by its graph where it has one, and otherwise as it is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import UntraceableError, warn_once
from ..torch_internals import values_are_unknown
from . import untraced
from .faults import raise_if_poisoned
from .graph import INDEX_NAMES, Axis
from .program import Extents, bind, on_device
from .render_torch import Evaluator
from .tape import Trace, raises_on
from .tracer import Mod, trace


def warn_untraceable(error: UntraceableError) -> None:
    warn_once(f"pliant cannot compile {error}. That mod runs on the slow reference back end.")


class DenseMod:
    """A score mod, if `score_dtype` is given, and otherwise a mask mod. It may have been traced already."""

    def __init__(
        self, mod: Mod | Trace, extents: Extents, device: torch.device, score_dtype: torch.dtype | None = None
    ) -> None:
        self.mod: Any = mod
        self.device = device
        self.trace = mod if isinstance(mod, Trace) else _try_to_trace(mod, device, score_dtype)
        if self.trace is not None:
            self.trace = on_device(self.trace, device)
            self.mods = bind(self.trace, extents)

    def visibility(self, positions: Sequence[Tensor], wanted: Tensor) -> tuple[Tensor, Tensor]:
        """A mask's value and where it is poisoned. They count only where `wanted`. All the arguments broadcast."""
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
        """Which of the batch and the head a mask mod depends on."""
        if self.trace is not None:
            return self.mods.program.visible.reads | self.mods.program.poisoned.reads
        return untraced.reads(self.mod, self.device)


def _try_to_trace(mod: Mod, device: torch.device, score_dtype: torch.dtype | None) -> Trace | None:
    if values_are_unknown():  # an outer compiler is tracing, and takes the mod's own operations
        return None
    score_mod, mask_mod = (None, mod) if score_dtype is None else (mod, None)
    try:
        return trace(score_mod, mask_mod, score_dtype or torch.float32, device)
    except UntraceableError as error:
        warn_untraceable(error)
        return None
