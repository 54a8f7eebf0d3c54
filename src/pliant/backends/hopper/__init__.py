"""Attention for Hopper GPUs: TMA, wgmma and warp specialisation, in CUDA C++ that NVRTC compiles at run time."""

import torch

from ...runtime import cuda
from ...sparsity.tile_counts import TileCount
from .. import retiling
from ..aligned import is_addressable, on_aligned_rows
from ..spec import Choose, Listing, Plan, Spec
from . import decoding, fine_masks, quantized
from .backward import Backward, compile_ahead
from .config import MAX_MOD_SIZE, MAX_WIDTH, HeadsConfig, ResidentBiasConfig, heads_of, size_of
from .forward import Forward, forward_launch
from .search import backward_search, forward_search, quantized_search

NAME = "hopper"


def unsupported(spec: Spec) -> str | None:
    if not cuda.is_hopper(spec.device):
        return "it needs a Hopper GPU"
    is_latent = decoding.is_latent(spec)
    if not is_latent and (lacking := [name for name in spec.variations if name != "softmax=False"]):
        return f"it has no kernel for {lacking[0]}"
    if spec.dtype not in (torch.bfloat16, torch.float16):
        return f"it needs bfloat16 or float16, not {spec.dtype}"
    for width in spec.query.shape[3], spec.value.shape[3]:
        if width % 8 or (width > MAX_WIDTH and not is_latent):
            return f"it needs head sizes that are multiples of 8 up to {MAX_WIDTH}, not {width}"
    if (size := size_of(spec.program)) > MAX_MOD_SIZE:
        return f"mods of {size} operations take too long to compile, and its limit is {MAX_MOD_SIZE}"
    return None


def beats_triton(spec: Spec) -> bool:
    """Returns whether a pass that would usually go to Triton, for its few queries, entries or pages, is faster here."""
    return decoding.fills_the_card(spec) and unsupported(spec) is None


@on_aligned_rows
def plan(spec: Spec, choose: Choose) -> Plan:
    if spec.upstream is None and spec.trained is not None and not decoding.is_latent(spec):
        compile_ahead(_retiled(spec._replace(upstream=(spec.out, spec.out))))
    inner = _retiled(spec)
    return retiling.around((_forward if spec.upstream is None else Backward)(inner, choose), spec, inner)


def _forward(spec: Spec, choose: Choose) -> Plan:
    if quantized.why_not(spec) is None:
        return Forward(spec, quantized.launch(spec, choose))
    return Forward(spec, forward_launch(spec, choose(forward_search(spec))))


def why_not_quantized(spec: Spec) -> str | None:
    return quantized.why_not(_retiled(spec))


def reads_as_stored(spec: Spec) -> bool:
    if spec.table_width:
        return decoding.can_gather(spec)
    if not spec.has_float8_query or spec.float8 is not torch.float8_e4m3fn or why_not_quantized(spec):
        return False
    return all(is_addressable(x, itemsize=1) for x in (spec.query, spec.key, spec.value))


def cheapest_count(spec: Spec) -> TileCount | None:
    if decoding.is_latent(spec):
        return None
    return fine_masks.cheapest_count(spec, may_quantize=quantized.why_never(spec) is None)


def _retiled(spec: Spec) -> Spec:
    spec = retiling.retiled(spec, cheapest_count(spec))
    return spec._replace(is_deterministic=True) if fine_masks.has_two_kernels(spec) else spec


def describe(spec: Spec) -> str:
    spec = _retiled(spec)
    is_quantized = quantized.why_not(spec) is None
    search = backward_search if spec.upstream else quantized_search if is_quantized else forward_search
    config = search(spec).candidates()[0]
    queries = f"{config.tile_queries} queries" if config.tile_queries > 1 else "one query"
    heads = f" in {heads_of(config)} heads" if heads_of(config) > 1 else ""
    tiles = f"{'8-bit ' * is_quantized}tiles of {queries}{heads} by {config.tile_keys} keys"
    if spec.entries or spec.table_width:
        return f"{tiles}, which are gathered"
    if spec.order is not None:
        return f"{tiles}, with the tokens in {spec.order.described()}"
    if isinstance(config, ResidentBiasConfig):
        return f"{tiles}, with the bias kept in shared memory"
    return f"{tiles}, in blocks that own whole heads" if isinstance(config, HeadsConfig) else tiles


def listing(spec: Spec) -> Listing:
    return Listing(forward_search(spec).likeliest_source().files["mods.h"], ".cuh")
