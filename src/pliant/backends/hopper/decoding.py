"""Chooses what suits serving: tiles of several heads, latent attention, and keys that the kernel gathers."""

from typing import Any

from ...sparsity.tile_map import ceil_div
from .. import packed_heads
from ..aligned import is_addressable
from ..packed_heads import LATENT_HEADS, TILE_ROWS
from ..spec import SHORT_QUERY, Spec
from ..tensor_spec import TensorSpec
from .config import MAX_WIDTH, ForwardConfig, LatentConfig
from .mask_bits import tile_sharers

_WIDEST_LATENT = 576  # keys, beside two tiles of which the queries fit in shared memory
_MAX_LISTED = 2**29  # keys of one token, whose tiles are counted in 24 bits
_MAX_RANKED = 8192  # queries under a block mask. Each is a tile of its own, and sorting those takes quadratic time
_MAX_GATHERED = 2**35 - 8  # elements of a tensor, whose rows are addressed by 32 bits


def is_latent(spec: Spec) -> bool:
    """Whether it is a forward pass that a `LatentConfig` can run."""
    qk_width, v_width = spec.key.shape[3], spec.value.shape[3]
    if not (spec.value_is_key and MAX_WIDTH < qk_width <= _WIDEST_LATENT and v_width % 128 == 0):
        return False
    if spec.upstream or spec.tangents or spec.settings.weights or spec.has_dropout or spec.sharers % LATENT_HEADS:
        return False
    if spec.entries:
        return spec.entries[3] * entry_size(spec) <= _MAX_LISTED and can_gather(spec)
    return (spec.mask_slices is None or spec.extents[2] <= _MAX_RANKED) and can_gather(spec)


def can_gather(spec: Spec) -> bool:
    """Whether the kernel's threads can address the rows of the keys and the values."""
    return spec.float8 is None and all(
        is_addressable(x, spec.dtype.itemsize) and _span(x) <= _MAX_GATHERED for x in (spec.key, spec.value)
    )


def _span(x: TensorSpec) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))


def entry_size(spec: Spec) -> int:
    return spec.block_size[1] if spec.entries else 0


def tile_heads(spec: Spec) -> int:
    """Returns how many heads share a tile in a forward pass of few queries, or 0."""
    is_packed = packed_heads.fills_tiles(spec.query.shape, spec.sharers if is_latent(spec) else tile_sharers(spec))
    return packed_heads.heads_in_tile(*spec.query.shape[2:]) if is_packed else 0


def forward_config(spec: Spec, fitting: list[Any]) -> ForwardConfig:
    config, heads = next(x for x in fitting if x.tile_queries == TILE_ROWS), tile_heads(spec) or 1
    return config._replace(tile_queries=TILE_ROWS // heads, tile_heads=heads)


def fills_the_card(spec: Spec) -> bool:
    """Whether it is a paged, latent or short forward pass that has enough tiles, and wastes little of them."""
    if spec.upstream or spec.float8 or (spec.table_width and not can_gather(spec)):
        return False
    batch, heads, q_len, _ = spec.extents
    if spec.table_width and q_len > SHORT_QUERY and not is_latent(spec):
        return batch * heads * ceil_div(q_len, TILE_ROWS) > packed_heads.FEW_TILES
    # Triton puts a tile together from blocks that lie apart, as a pool's pages do. Here all between them is read too.
    tile_keys, block = LatentConfig().tile_keys if is_latent(spec) else 128, spec.settings.block_size
    has_whole_tiles = spec.table_width or spec.entries or block is None or block[1] % tile_keys == 0
    return bool(has_whole_tiles and tile_heads(spec))
