"""Attention for Hopper GPUs: TMA, wgmma and warp specialisation, in CUDA C++ that NVRTC compiles at run time."""

import torch

from ...runtime import cuda
from .. import retiling
from ..aligned import on_aligned_rows
from ..spec import Choose, Listing, Plan, Spec
from .backward import Backward, compile_ahead
from .config import MAX_MOD_SIZE, MAX_WIDTH, HeadsConfig, ResidentBiasConfig, heads_of, size_of
from .fine_masks import cheapest_count
from .forward import Forward, forward_launch
from .quantized import QuantizingLaunch, why_not
from .search import backward_search, forward_search

NAME = "hopper"


def unsupported(spec: Spec) -> str | None:
    if not cuda.is_nvidia(spec.device) or cuda.card(spec.device.index).capability != (9, 0):
        return "it needs a Hopper GPU"
    if lacking := [name for name in spec.variations if name != "softmax=False"]:
        return f"it has no kernel for {lacking[0]}"
    if spec.dtype not in (torch.bfloat16, torch.float16):
        return f"it needs bfloat16 or float16, not {spec.dtype}"
    for width in spec.query.shape[3], spec.value.shape[3]:
        if width % 8 or width > MAX_WIDTH:
            return f"it needs head sizes that are multiples of 8 up to {MAX_WIDTH}, not {width}"
    if (size := size_of(spec.program)) > MAX_MOD_SIZE:
        return f"mods of {size} operations take too long to compile, and its limit is {MAX_MOD_SIZE}"
    return None


@on_aligned_rows
def plan(spec: Spec, choose: Choose) -> Plan:
    if spec.upstream is None and spec.trained is not None:
        compile_ahead(_retiled(spec._replace(upstream=(spec.out, spec.out))))
    inner = _retiled(spec)
    return retiling.around((_forward if spec.upstream is None else Backward)(inner, choose), spec, inner)


def _forward(spec: Spec, choose: Choose) -> Plan:
    if _quantizes(spec):
        return Forward(spec, QuantizingLaunch(spec, choose))
    return Forward(spec, forward_launch(spec, choose(forward_search(spec))))


def _quantizes(spec: Spec) -> bool:
    return getattr(spec.settings, "quantize", False) and spec.upstream is None and why_not(spec) is None


def _retiled(spec: Spec) -> Spec:
    return retiling.retiled(spec, cheapest_count(spec))


def describe(spec: Spec) -> str:
    spec = _retiled(spec)
    config = (forward_search if spec.upstream is None else backward_search)(spec).candidates()[0]
    heads = f" in {heads_of(config)} heads" if heads_of(config) > 1 else ""
    tiles = f"tiles of {config.tile_queries} queries{heads} by {config.tile_keys} keys"
    if spec.order is not None:
        return f"{tiles}, with the tokens in {spec.order.described()}"
    if isinstance(config, ResidentBiasConfig):
        return f"{tiles}, with the bias kept in shared memory"
    return f"{tiles}, in blocks that own whole heads" if isinstance(config, HeadsConfig) else tiles


def listing(spec: Spec) -> Listing:
    return Listing(forward_search(spec).likeliest_source().files["mods.h"], ".cuh")
