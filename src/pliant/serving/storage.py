"""The tensors of a `PagedCache`, and the form in which they hold a token."""

import math

import torch
from torch import Tensor

from ..sparsity.combinators import ScoreMod
from .gathering import Gather

Scale = float | Tensor | None


class Storage:
    """Keys and values, `[layers, heads, pages, page size, head size]`, in the dtype and on the device of `like`.

    Attributes:
        pools: the distinct tensors, for moving tokens about. Float8 is seen as bytes, which more operators take.
        key_scale, value_scale: float32 `[layers, heads]`, or None for 1.
    """

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        head_size: int,
        value_size: int,
        like: Tensor,
        latent: bool,
        key_scale: Scale,
        value_scale: Scale,
    ) -> None:
        if latent and value_size >= head_size:  # `_quarantined_latent` needs a column that is not a value's
            raise ValueError(f"a latent cache needs a value_size below head_size={head_size}, got {value_size}")
        if latent and value_scale is not None:
            raise ValueError("a latent cache takes no value_scale: its values are part of its keys, and have key_scale")
        self.is_latent, self.is_float8 = latent, like.is_floating_point() and like.itemsize == 1
        if not self.is_float8 and (key_scale is not None or value_scale is not None):
            raise ValueError(f"key_scale and value_scale need a float8 dtype, and the cache is {like.dtype}")
        self.key_scale = _checked_scale("key_scale", key_scale, shape[:2], like.device)
        self.value_scale = _checked_scale("value_scale", value_scale, shape[:2], like.device)
        self.keys = like.new_zeros((*shape, head_size))
        self.values = self.keys[..., :value_size] if latent else like.new_zeros((*shape, value_size))
        self.pools = [self._movable(pool) for pool in ([self.keys] if latent else [self.keys, self.values])]

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor | None) -> None:
        """Stores tokens `[heads, tokens, head size]`. A latent cache is given no value."""
        key = self._narrowed(key, self.key_scale, layer)
        if value is None:
            parts = [_quarantined_latent(key, self.values.shape[-1])]
        else:
            parts = [*_quarantined(key, self._narrowed(value, self.value_scale, layer))]
        for pool, part in zip(self.pools, parts, strict=True):
            pool[layer].flatten(1, 2).index_copy_(1, slots, self._movable(part.to(self.keys.dtype)))

    def pages(self, layer: int) -> tuple[Tensor, Tensor]:
        """Returns the keys and the values as `[pages, page size, heads, head size]`, less the page for padding."""
        return self.keys[layer, :, :-1].permute(1, 2, 0, 3), self.values[layer, :, :-1].permute(1, 2, 0, 3)

    def read(self, layer: int, gather: Gather | None) -> tuple[Tensor, Tensor]:
        """Returns `[slots, heads, head size]` twice, as stored: the whole pool in place, or a copy of its tokens."""
        key, value = self.pages(layer)
        if gather is None:
            return key.flatten(0, 1), value.flatten(0, 1)
        key = gather(key)
        return key, key[..., : value.shape[-1]] if self.is_latent else gather(value)

    def on_stored_keys(self, score_mod: ScoreMod | None, layer: int, heads: int) -> ScoreMod | None:
        """Returns a mod that brings a score into real units, and then applies `score_mod`."""
        if self.key_scale is None or not (score_mod is None or callable(score_mod)):
            return score_mod
        scales, group = self.key_scale[layer], heads // self.key_scale.shape[1]

        def scaled(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            score = score * scales[h // group]
            return score if score_mod is None else score_mod(score, b, h, q_idx, kv_idx)

        return scaled

    def in_real_units(self, out: Tensor, layer: int) -> Tensor:
        """Scales an output over the stored values. Its second dimension is the heads."""
        scales = self.key_scale if self.is_latent else self.value_scale
        if scales is None:
            return out
        by_kv_head = out.unflatten(1, (scales.shape[1], -1))
        return (by_kv_head * scales[layer].view(-1, *[1] * (out.dim() - 1))).to(out.dtype).flatten(1, 2)

    def _narrowed(self, x: Tensor, scale: Tensor | None, layer: int) -> Tensor:
        """Returns tokens in the cache's range. Float8 has no arithmetic, so they stay wide until they are stored."""
        if not self.is_float8:
            return x.to(self.keys.dtype)
        largest = torch.finfo(self.keys.dtype).max
        scaled = x if scale is None else x / scale[layer, :, None, None]
        return scaled.clamp(-largest, largest).add(x, alpha=0)  # an infinity becomes NaN, and not the largest number

    def _movable(self, x: Tensor) -> Tensor:
        return x.view(torch.uint8) if self.is_float8 else x


def _checked_scale(name: str, scale: Scale, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    if scale is None:
        return None
    scales = torch.as_tensor(scale, dtype=torch.float32).detach()
    if scales.dim() > 2 or any(
        size not in (1, whole) for size, whole in zip(scales.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} must broadcast to [layers, kv_heads], {shape}; got the shape {tuple(scales.shape)}")
    if not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"{name} must be positive and finite, got {scale}")
    return scales.expand(shape).to(device, copy=True).contiguous()


def _quarantined(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Zeroes a non-finite value and makes its key NaN, so that only the queries that see the token get NaN.

    Kernels multiply whole tiles of values, and a weight of zero would not keep a NaN from the other sequences there.
    """
    witness = value if value.shape == key.shape else torch.linalg.vector_norm(value, math.inf, -1, keepdim=True)
    return key.add(witness, alpha=0), value.nan_to_num(0, 0, 0)


def _quarantined_latent(key: Tensor, value_size: int) -> Tensor:
    """Does the same to a key that begins with its value. The NaN goes in the other columns."""
    rest, value = _quarantined(key[..., value_size:], key[..., :value_size])
    return torch.cat([value, rest], -1)
