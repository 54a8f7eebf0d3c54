"""`explain`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..attention import check_call
from ..backends import reference
from ..backends.dispatch import candidates
from ..backends.problem import Problem
from ..compiler.dense import DenseMod
from ..errors import UntraceableError
from ..options import AuxRequest, FlexKernelOptions
from ..runtime import cache
from ..sparsity.combinators import ScoreMod
from ..torch_ops.call import Call
from .census import Census, take_census
from .formula import formula_of

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call would do. Its text, and the formulas in it, are for people, and may change.

    Attributes:
        backend: of the forward pass: `hopper`, `triton`, `triton_decode`, `cpu` or `reference`.
        declined: the reason of each back end that was preferred, or of the `compiler`.
        score_mod, mask_mod: as simplified. None if the mods cannot be compiled.
        captures: the tensors that the formulas call `t0`, `t1` and so on.
        skipped, partial, full: shares of the mask's blocks, which sum to 1.
        wasted: the share of the scores in computed blocks that the mask then hides.
        source: a file with the code generated from the mods.
    """

    backend: str
    declined: dict[str, str]
    score_mod: str | None
    mask_mod: str | None
    captures: tuple[Tensor, ...]
    skipped: float
    partial: float
    full: float
    wasted: float
    source: Path | None

    def __repr__(self) -> str:
        rows = {
            "back end": self.backend,
            "declined": "\n".join(f"{name}: {reason}" for name, reason in self.declined.items()),
            "score_mod": self.score_mod,
            "mask_mod": self.mask_mod,
            "captures": "\n".join(f"t{slot}: {_described(x)}" for slot, x in enumerate(self.captures)),
            "blocks": f"{self.skipped:.1%} skipped, {self.partial:.1%} partial, {self.full:.1%} full",
            "wasted": f"{self.wasted:.1%} of the computed scores are then hidden",
            "source": self.source,
        }
        return "\n".join(f"{name:11}{text}".replace("\n", "\n" + " " * 11) for name, text in rows.items() if text)


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    return_aux: AuxRequest | None = None,
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
) -> Explanation:
    """Says what `flex_attention` would do with these arguments, without building or running its kernel."""
    call = check_call(query, key, value, score_mod, block_mask, scale, enable_gqa, kernel_options, dropout_p, sinks)
    try:
        problem = call.compile(return_aux is not None and bool(return_aux.max_scores))
    except UntraceableError as error:
        census = _census(call, call._replace(score_mod=None, mask_mod=None).compile())
        return Explanation(reference.NAME, {"compiler": f"it cannot compile {error}"}, None, None, (), *census, None)
    declined: dict[str, str] = {}
    backend = next(candidates(problem, declined))
    program, captures, parameters = problem.mods
    score, mask = (formula_of(root, parameters) for root in (program.score, program.visible))
    listing = backend.listing(problem)
    source = None if listing is None else cache.save_text(*listing)
    return Explanation(backend.NAME, declined, score, mask, captures, *_census(call, problem), source)


@torch.no_grad()
def _census(call: Call, problem: Problem) -> Census:
    if problem.tiles is None or call.mask_mod is None:
        return Census(0.0, 0.0, 1.0, 0.0)
    batch, heads, q_len, _ = problem.query.shape
    mask = DenseMod(call.mask_mod, (batch, heads, q_len, problem.key.shape[2]), problem.query.device)
    return take_census(problem.tiles, mask, batch, heads)


def _described(capture: Tensor) -> str:
    dtype = str(capture.dtype).removeprefix("torch.")
    return f"{dtype}{list(capture.shape)}{', trained' if capture.requires_grad else ''}"
