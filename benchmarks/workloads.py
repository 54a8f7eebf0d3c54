"""The GPU benchmark's problems. Their mods are plain lambdas, as a user would write them."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch

import pliant

DOCUMENT_LENGTHS = [311, 4100, 977, 2048, 130, 7900, 1500, 640, 3333, 89, 5120, 1777, 2600, 415, 1828]
SHORT_LENGTHS = [20 + n * 173 % 281 for n in range(204)]


@dataclasses.dataclass(frozen=True)
class Mods:
    mask_mod: Callable | None = None
    score_mod: Callable | None = None
    trained: tuple[torch.Tensor, ...] = ()
    mask_batch: int | None = None
    mask_heads: int | None = None
    block_size: int = 128
    attn_mask: Callable | None = None  # gives the same rule as the argument of scaled_dot_product_attention

    def block_mask(self, q_len: int, kv_len: int, device: str):
        sizes = self.mask_batch, self.mask_heads, q_len, kv_len
        return self.mask_mod and pliant.create_block_mask(self.mask_mod, *sizes, device, self.block_size)

    def visible_share(self, q_len: int, kv_len: int, device: str) -> float:
        if self.mask_mod is None:
            return 1
        sizes = self.mask_batch or 1, self.mask_heads or 1, q_len, kv_len
        b, h, q, k = torch.meshgrid(*(torch.arange(size, device=device) for size in sizes), indexing="ij")
        visible = (
            self.mask_mod(*(x[:, :, first : first + 128] for x in (b, h, q, k))) for first in range(0, q_len, 128)
        )
        return int(sum(part.sum() for part in visible)) / math.prod(sizes)


@dataclasses.dataclass(frozen=True)
class Workload:
    batch: int
    heads: int
    q_len: int
    width: int
    mods: Callable[[str], Mods]  # from a device
    targets: tuple[float, ...]  # speed over the fastest peer's: forward, then backward if it is timed
    kv_heads: int | None = None
    kv_len: int | None = None
    v_width: int | None = None
    query_gain: float = 1
    built_in: dict | None = None  # the same rule as arguments of FlashAttention, if it has one
    dtype: torch.dtype | None = None  # in place of the run's 16-bit one

    @property
    def key_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads or self.heads, self.kv_len or self.q_len, self.width

    @property
    def value_shape(self) -> tuple[int, int, int, int]:
        return *self.key_shape[:3], self.v_width or self.width

    def inputs(self, device: str, dtype: torch.dtype) -> list[torch.Tensor]:
        shapes = (self.batch, self.heads, self.q_len, self.width), self.key_shape, self.value_shape
        query, key, value = (torch.randn(shape, device=device, dtype=self.dtype or dtype) for shape in shapes)
        return [x.requires_grad_(len(self.targets) > 1) for x in (query * self.query_gain, key, value)]


def is_causal(b, h, q, k):
    return q >= k


def dense(device):
    return Mods()


def causal(device):
    return Mods(is_causal)


def window(device, size=1024):
    return Mods(lambda b, h, q, k: (q >= k) & (q - k < size))


def documents(device, repeats=1, lengths=DOCUMENT_LENGTHS):
    ids = torch.repeat_interleave(torch.tensor(lengths * repeats)).int().to(device)
    return Mods(lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]))


def prefix(device):
    return Mods(lambda b, h, q, k: (q >= k) | (k < 1500))


def alibi(device):
    slopes = torch.exp2(-torch.arange(1, 17, device=device) / 2)
    return Mods(is_causal, lambda s, b, h, q, k: s + slopes[h] * (k - q))


def softcap(device):
    return Mods(is_causal, lambda s, b, h, q, k: 30 * torch.tanh(s / 30))


def learned_bias(device):
    table = torch.randn(16, 257, device=device, requires_grad=True)
    return Mods(None, lambda s, b, h, q, k: s + table[h, torch.clamp(q - k, -128, 128) + 128], (table,))


def bucketed_bias(device):
    table = torch.randn(32, 16, device=device, requires_grad=True)
    bucket = (3 * torch.arange(-2048, 2048, device=device).abs().log1p()).long()
    return Mods(None, lambda s, b, h, q, k: s + table[bucket[q - k + 2048], h], (table,))


def matrix_bias(device):
    bias = torch.randn(4096, 4096, device=device, dtype=torch.bfloat16)
    return Mods(None, lambda s, b, h, q, k: s + bias[q, k])


def neighbourhood(device):
    return Mods(lambda b, h, q, k: ((q // 128 - k // 128).abs() <= 6) & ((q % 128 - k % 128).abs() <= 6))


def video(device):
    """A window of 7 by 15 by 15, in frames of 48 by 48."""

    def is_near(b, h, q, k):
        frames, rows, columns = q // 2304 - k // 2304, q // 48 % 48 - k // 48 % 48, q % 48 - k % 48
        return (frames.abs() <= 3) & (rows.abs() <= 7) & (columns.abs() <= 7)

    return Mods(is_near)


def dilated(device):
    return Mods(lambda b, h, q, k: ((q - k).abs() < 2048) & ((q - k) % 4 == 0))


def chosen_blocks(device, heads=12, length=32768):
    """Each row of blocks of 64 sees one block in 8."""
    chosen = torch.rand(heads, length // 64, length // 64, device=device).argsort() % 8 == 0
    return Mods(lambda b, h, q, k: chosen[h, q // 64, k // 64], mask_heads=heads, block_size=64)


def gathered_mask(device):
    rules = torch.rand(342, 128, 1003, device=device) < 0.5
    return Mods(lambda b, h, q, k: rules[q, b, k], mask_batch=128)


def padded(device):
    lengths = torch.linspace(64, 512, 64, device=device).long()[torch.arange(64) * 27 % 64]
    visible = (torch.arange(512, device=device) < lengths[:, None])[:, None, None]
    return Mods(lambda b, h, q, k: k < lengths[b], mask_batch=64, attn_mask=lambda: visible)


def trained_matrix(heads, length, device):
    bias = torch.randn(heads, length, length, device=device, dtype=torch.bfloat16, requires_grad=True)
    return Mods(None, lambda s, b, h, q, k: s + bias[h, q, k], (bias,), attn_mask=lambda: bias[None])


def window_table(device):
    """As Swin's own code has it, for windows of 7 by 7."""
    table = torch.randn(169, 4, device=device, dtype=torch.bfloat16, requires_grad=True)
    places = torch.arange(49, device=device)
    index = (places[:, None] // 7 - places // 7 + 6) * 13 + places[:, None] % 7 - places % 7 + 6
    gathered = lambda: table[index].permute(2, 0, 1).contiguous()[None]
    return Mods(None, lambda s, b, h, q, k: s + table[index[q, k], h], (table,), attn_mask=gathered)


short_documents = functools.partial(documents, lengths=SHORT_LENGTHS)
window128 = functools.partial(window, size=128)

CAUSAL = {"causal": True}
WORKLOADS = {
    "dense128": Workload(2, 16, 8192, 128, dense, (1.05, 1.0), built_in={}),
    "causal128": Workload(2, 16, 8192, 128, causal, (1.05, 1.0), built_in=CAUSAL),
    "causal_wide": Workload(2, 16, 8192, 128, causal, (1.0, 1.0), query_gain=8, built_in=CAUSAL),
    "causal64": Workload(2, 32, 8192, 64, causal, (1.05, 1.0), built_in=CAUSAL),
    "causal256": Workload(2, 8, 8192, 256, causal, (1.0, 1.0), built_in=CAUSAL),
    "gqa2k": Workload(8, 32, 2048, 128, causal, (1.15, 1.1), kv_heads=8, built_in=CAUSAL),
    "window": Workload(2, 16, 16384, 128, window, (1.15, 1.1), built_in=CAUSAL | {"window_size": (1023, 0)}),
    "documents": Workload(1, 16, 32768, 128, documents, (1.15, 1.0), built_in=CAUSAL | {"lengths": DOCUMENT_LENGTHS}),
    "prefix": Workload(2, 16, 8192, 128, prefix, (1.1, 1.05)),
    "alibi": Workload(2, 16, 8192, 128, alibi, (1.35, 1.1)),
    "softcap": Workload(2, 16, 8192, 128, softcap, (1.65, 1.3), built_in=CAUSAL | {"softcap": 30.0}),
    "learned_bias": Workload(4, 16, 2048, 64, learned_bias, (3.0, 130)),
    "bucketed_bias": Workload(4, 16, 2048, 64, bucketed_bias, (1.0, 1.0)),
    "matrix_bias": Workload(4, 16, 4096, 128, matrix_bias, (1.0, 1.0)),
    "gathered_mask": Workload(128, 4, 342, 128, gathered_mask, (2.4, 1.7), kv_len=1003),
    "vit": Workload(256, 12, 197, 64, dense, (1.3, 1.6), built_in={}),
    "padded": Workload(64, 12, 512, 64, padded, (1.5, 1.8)),
    "swin": Workload(4096, 4, 49, 32, functools.partial(trained_matrix, 4, 49), (3.0, 2.8)),
    "swin_table": Workload(4096, 4, 49, 32, window_table, (3.0, 2.8)),
    "pair_bias": Workload(128, 8, 384, 32, functools.partial(trained_matrix, 8, 384), (1.8, 1.3)),
    "cross77": Workload(16, 16, 4096, 64, dense, (1.5, 2.2), kv_len=77, built_in={}),
    "dit72": Workload(32, 16, 1024, 72, dense, (1.2, 1.15), built_in={}),
    "mla_prefill": Workload(1, 32, 8192, 192, causal, (1.05, 1.05), v_width=128, built_in=CAUSAL),
    "float32": Workload(2, 16, 4096, 64, causal, (1.5, 1.3), built_in=CAUSAL, dtype=torch.float32),
    "short_documents": Workload(
        1, 16, sum(SHORT_LENGTHS), 128, short_documents, (2.6, 1.7), built_in=CAUSAL | {"lengths": SHORT_LENGTHS}
    ),
    "window128": Workload(
        2, 64, 8192, 64, window128, (1.6, 1.6), kv_heads=8, built_in=CAUSAL | {"window_size": (127, 0)}
    ),
    "chosen_blocks": Workload(1, 12, 32768, 128, chosen_blocks, (2.0, 1.0)),
    "neighbourhood": Workload(2, 16, 16384, 64, neighbourhood, (4.0, 3.0)),
    "video": Workload(1, 16, 36864, 128, video, (3.8, 2.9)),
    "dilated": Workload(2, 16, 16384, 64, dilated, (4.0, 3.0)),
    "chunk": Workload(1, 8, 256, 128, dense, (4.0,), kv_heads=1, kv_len=65536, built_in={}),
    "decode_draft": Workload(32, 64, 16, 128, dense, (1.0,), kv_heads=8, kv_len=8192, built_in={}),
    "decode_small": Workload(4, 32, 1, 128, dense, (1.0,), kv_heads=8, kv_len=1024, built_in={}),
    "decode_batch": Workload(32, 32, 1, 128, dense, (1.0,), kv_heads=8, kv_len=8192, built_in={}),
    "decode_long": Workload(1, 32, 1, 128, dense, (1.0,), kv_heads=8, kv_len=131072, built_in={}),
}

# Where a card stands in for Ampere: a peer, and the speed over it in both passes.
STAND_IN_TARGETS = {
    **dict.fromkeys(("causal128", "causal64", "gqa2k"), ("SDPA-flash", 1.0)),
    **dict.fromkeys(("documents", "alibi", "softcap"), ("flex", 1.3)),
}
