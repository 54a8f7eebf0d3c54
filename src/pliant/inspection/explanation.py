"""`explain`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..attention import check_call
from ..backends import plans, reference, retiling
from ..backends.spec import Backend, Inputs, Spec, Trained
from ..compiler.dense import DenseMod
from ..errors import BackendError, UntraceableError
from ..options import AuxRequest, FlexKernelOptions
from ..runtime import cache
from ..sparsity.combinators import ScoreMod
from ..sparsity.tile_map import unpack_planes
from ..torch_ops.dispatch import check_local
from ..torch_ops.tracing import Call, traced
from .census import Census, take_census, take_index_census
from .formula import formula_of

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call would do. Its text, and the formulas in it, are for people, and may change.

    Attributes:
        backend: of the forward pass: `hopper`, `triton`, `triton_decode`, `cpu` or `reference`.
        declined: why each preferred back end, or the `compiler`, declined the call, and why it would not `quantize`.
        score_mod, mask_mod: as simplified. None if the mods cannot be compiled.
        captures: the tensors that the formulas call `t0`, `t1` and so on.
        skipped, partial, full: shares of the mask's blocks, which sum to 1.
        wasted: the share of the scores in computed blocks that the mask then hides.
        source: a file with the code generated from the mods.
        kernels: for the `forward` and the `backward` pass, the back end and what it would choose.
        visible: for each pass, about what share of the scores that it computes are visible. That is more than
            `wasted` leaves, if it takes smaller tiles than the blocks, or the tokens in another order.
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
    kernels: dict[str, str] = field(default_factory=dict)
    visible: dict[str, float] = field(default_factory=dict)

    def __repr__(self) -> str:
        rows = {
            "back end": self.backend,
            **self.kernels,
            "declined": "\n".join(f"{name}: {reason}" for name, reason in self.declined.items()),
            "score_mod": self.score_mod,
            "mask_mod": self.mask_mod,
            "captures": "\n".join(f"t{slot}: {_described(x)}" for slot, x in enumerate(self.captures)),
            "blocks": f"{self.skipped:.1%} skipped, {self.partial:.1%} partial, {self.full:.1%} full",
            "wasted": f"{self.wasted:.1%} of the computed scores are then hidden",
            "visible": ", ".join(f"{share:.0%} of the {name} tiles" for name, share in self.visible.items()),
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
    softmax: bool = True,
    quantize: bool = False,
) -> Explanation:
    """Says what `flex_attention` would do with these arguments, without building or running its kernel."""
    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
    call = check_call(*arguments, return_aux, dropout_p, sinks, softmax, quantize)
    check_local([query])
    try:
        spec, inputs = specified(call)
    except UntraceableError as error:
        census = _census(call, specified(call._replace(score_mod=None, mask_mod=None))[1])
        return Explanation(reference.NAME, {"compiler": f"it cannot compile {error}"}, None, None, (), *census, None)
    declined: dict[str, str] = {}
    backend = next(plans.candidates(spec, declined))
    if quantize and (reason := _why_not_quantized(spec, backend)):
        declined["quantize"] = f"it computes in {8 * spec.dtype.itemsize} bits, since {reason}"
    program, captures, parameters = spec.mods(inputs)
    score, mask = (formula_of(root, parameters) for root in (program.score, program.visible))
    listing = backend.listing(spec)
    source = None if listing is None else cache.save_text(*listing)
    census, passes = _census(call, inputs), _passes(spec, inputs)
    kernels = {name: f"{x.NAME}: {plans.described(spec, x)}" for name, (spec, x) in passes.items()}
    visible = {name: _visible_share(*chosen, inputs, census) for name, chosen in passes.items()}
    return Explanation(backend.NAME, declined, score, mask, captures, *census, source, kernels, visible)


def _why_not_quantized(spec: Spec, backend: Backend) -> str | None:
    if hasattr(backend, "why_not_quantized"):
        return backend.why_not_quantized(spec)
    return f"the {backend.NAME} back end has no 8-bit kernel"


def _visible_share(spec: Spec, backend: Backend, inputs: Inputs, census: Census) -> float:
    count = backend.cheapest_count(spec) if hasattr(backend, "cheapest_count") else None
    live = 0.0 if count is None else count.live
    if count is not None and count.reads_tables:
        tiles = retiling.tiles_by_tables(retiling.retiled(spec, count), inputs)
        live = float(unpack_planes(tiles.planes, tiles.grid[1])[0].float().mean())
    gain = max((1 - census.skipped) / live, 1) if live else 1
    return min((1 - census.wasted) * gain, 1)


def _passes(forward: Spec, inputs: Inputs) -> dict[str, tuple[Spec, Backend]]:
    trained = Trained(tuple(slot for slot, capture in enumerate(inputs.trace.captures) if capture.requires_grad))
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    backward = forward._replace(trained=trained, upstream=(forward.out, forward.out), is_deterministic=is_deterministic)
    passes = {"forward": (forward, next(plans.candidates(forward, {})))}
    with contextlib.suppress(BackendError):  # a forced back end may have a forward pass alone
        passes["backward"] = backward, next(plans.candidates(backward, {}))
    return passes


def specified(call: Call) -> tuple[Spec, Inputs]:
    """Returns the forward pass's spec and inputs. It draws no dropout seeds, so the generator is unchanged."""
    inputs = plans.completed(call.settings, traced(call))
    return plans.specify(call.settings, inputs), inputs


@torch.no_grad()
def _census(call: Call, inputs: Inputs) -> Census:
    if inputs.mask is None or call.mask_mod is None or call.settings.block_size is None:
        return Census(0.0, 0.0, 1.0, 0.0)
    batch, heads, q_len, _ = call.query.shape
    extents = batch, heads, q_len, call.key.shape[2]
    mask = DenseMod(call.mask_mod, extents, call.query.device)
    if inputs.tiles is None:
        return take_index_census(inputs.mask, call.settings.block_size[1], mask, extents)
    return take_census(inputs.tiles, mask, batch, heads)


def _described(capture: Tensor) -> str:
    dtype = str(capture.dtype).removeprefix("torch.")
    return f"{dtype}{list(capture.shape)}{', trained' if capture.requires_grad else ''}"
