"""`plot`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..compiler.dense import DenseMod
from ..sparsity.combinators import ScoreMod
from ..sparsity.tile_map import Pair, TileMap, ceil_div, unpack_planes
from ..torch_ops.masks import read_mask

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from torch.nn.attention.flex_attention import BlockMask

_PIXELS = 512  # at most, along a side
_MAX_RULED = 48  # blocks along a side, beyond which lines between them would hide the picture
_LEGEND = {"skipped": "#ffffff", "computed, then hidden": "#f6d5a8", "visible, partial block": "#6fa8dc"}
_LEGEND["full block"] = "#1c4f8c"
_SKIPPED, _HIDDEN, _VISIBLE, _FULL = range(4)


def plot(
    block_mask: BlockMask | None = None,
    score_mod: ScoreMod | None = None,
    *,
    lengths: Pair | None = None,
    b: int = 0,
    h: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draws a mask with its blocks, or the result of `score_mod` for a zero score at each visible position.

    A long side is drawn at 512 evenly spaced positions. Where a pixel then spans several blocks, it shows whether any
    is computed, so that a thin band does not vanish.

    Args:
        lengths: of the queries and the keys, for a `score_mod` without a mask.
        b, h: the batch entry and the head to show.
        ax: where to draw; by default in a new figure.
    """
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("pliant.plot needs matplotlib: pip install 'pliant[plot]'") from error
    tiles = None if block_mask is None else read_mask(block_mask)[0]
    lengths = _checked_lengths(block_mask, score_mod, lengths, b, h)
    device = torch.device("cpu") if tiles is None else tiles.planes.device
    q, kv = (_samples(length, device) for length in lengths)
    positions, extents = [q.new_tensor(b), q.new_tensor(h), q[:, None], kv], (b + 1, h + 1, *lengths)
    with torch.no_grad():
        kinds = torch.full((len(q), len(kv)), _FULL, device=device)
        if block_mask is not None and tiles is not None:
            mask = DenseMod(block_mask.mask_mod, extents, device)
            kinds = _kinds(tiles, mask, positions)
        ax = ax or pyplot.subplots(figsize=(5, 5), layout="constrained")[1]
        if score_mod is None:
            _draw_kinds(ax, kinds, lengths)
        else:
            zero, visible = torch.zeros((), device=device), kinds >= _VISIBLE
            scores = DenseMod(score_mod, extents, device, zero.dtype).score(zero, positions, visible)
            ax.figure.colorbar(_draw(ax, torch.where(visible, scores, math.nan), lengths), ax=ax, shrink=0.7)
    if tiles is not None:
        _rule(ax, tiles)
    return ax


def _checked_lengths(block_mask: Any, score_mod: Any, lengths: Pair | None, b: int, h: int) -> Pair:
    if block_mask is None and (score_mod is None or lengths is None):
        raise ValueError("plot needs a block_mask, or else a score_mod and lengths=(q_len, kv_len)")
    batch, heads, q_len, kv_len = (1, 1, *(lengths or () if block_mask is None else block_mask.shape))[-4:]
    if tuple(lengths or (q_len, kv_len)) != (q_len, kv_len) or min(q_len, kv_len) < 1:
        raise ValueError(f"the lengths must be positive, and be the mask's; got {lengths} and {(q_len, kv_len)}")
    if min(b, h) < 0 or 1 < batch <= b or 1 < heads <= h:
        raise IndexError(f"there is no b={b}, h={h} in a mask of batch size {batch} with {heads} heads")
    return q_len, kv_len


def _samples(length: int, device: torch.device) -> Tensor:
    """Returns each pixel's first position."""
    pixels = min(length, _PIXELS)
    return torch.arange(pixels, device=device) * length // pixels


def _kinds(tiles: TileMap, mask: DenseMod, positions: list[Tensor]) -> Tensor:
    b, h, q, kv = positions
    planes = tiles.planes[min(int(b), tiles.planes.shape[0] - 1), min(int(h), tiles.planes.shape[1] - 1)]
    (q_size, kv_size), (rows, columns) = tiles.block_size, tiles.grid
    tops, lefts = q[:, 0] // q_size, kv // kv_size
    bottoms, rights = _ends(tops, rows), _ends(lefts, columns)
    live_rows, full_rows = [], []
    for top, bottom in zip(tops.tolist(), bottoms.tolist(), strict=True):
        live, full = unpack_planes(planes[top:bottom], columns)
        live_rows.append(_any_between(live.any(0), lefts, rights))
        full_rows.append(~_any_between((live & ~full).any(0), lefts, rights))
    live, full = torch.stack(live_rows), torch.stack(full_rows)
    if len(tops) < rows or len(lefts) < columns:  # one position would say little of a pixel's many blocks
        return torch.where(live, torch.where(full, _FULL, _VISIBLE), _SKIPPED)
    visible, _ = mask.visibility(positions, live & ~full)
    return torch.where(live, torch.where(full, _FULL, torch.where(visible, _VISIBLE, _HIDDEN)), _SKIPPED)


def _ends(firsts: Tensor, blocks: int) -> Tensor:
    """Returns where each pixel's blocks end. Each has at least one."""
    return torch.maximum(torch.cat([firsts[1:], firsts.new_tensor([blocks])]), firsts + 1)


def _any_between(marks: Tensor, firsts: Tensor, ends: Tensor) -> Tensor:
    counts = torch.nn.functional.pad(marks.cumsum(0), (1, 0))
    return counts[ends] > counts[firsts]


def _draw(ax: Axes, image: Tensor, lengths: Pair, **style: Any) -> Any:
    ax.set(xlabel="key", ylabel="query")
    ax.set_box_aspect(min(max(lengths[0] / lengths[1], 1 / 4), 4))
    return ax.imshow(image.cpu().numpy(), extent=(0, lengths[1], lengths[0], 0), aspect="auto", **style)


def _draw_kinds(ax: Axes, kinds: Tensor, lengths: Pair) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    colours = ListedColormap(list(_LEGEND.values()))
    _draw(ax, kinds, lengths, cmap=colours, vmin=_SKIPPED, vmax=_FULL, interpolation_stage="rgba")
    keys = [Patch(facecolor=colour, edgecolor="0.6", label=label) for label, colour in _LEGEND.items()]
    ax.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize="small")


def _rule(ax: Axes, tiles: TileMap) -> None:
    for draw_line, length, size in zip((ax.axhline, ax.axvline), tiles.lengths, tiles.block_size, strict=True):
        if ceil_div(length, size) <= _MAX_RULED:
            for edge in range(size, length, size):
                draw_line(edge, color="0.6", linewidth=0.5)
