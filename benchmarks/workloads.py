"""The GPU benchmark's problems. Their mods are plain lambdas, as a user would write them."""

import dataclasses
from collections.abc import Callable

import torch

DOCUMENT_LENGTHS = [311, 4100, 977, 2048, 130, 7900, 1500, 640, 3333, 89, 5120, 1777, 2600, 415, 1828]


@dataclasses.dataclass(frozen=True)
class Mods:
    mask_mod: Callable | None = None
    score_mod: Callable | None = None
    trained: tuple[torch.Tensor, ...] = ()
    mask_batch: int | None = None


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
    query_gain: float = 1
    built_in: dict | None = None  # the same rule as arguments of FlashAttention, if it has one

    @property
    def key_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads or self.heads, self.kv_len or self.q_len, self.width

    def inputs(self, device: str, dtype: torch.dtype) -> list[torch.Tensor]:
        shapes = (self.batch, self.heads, self.q_len, self.width), self.key_shape, self.key_shape
        query, key, value = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
        return [x.requires_grad_(len(self.targets) > 1) for x in (query * self.query_gain, key, value)]


def is_causal(b, h, q, k):
    return q >= k


def dense(device):
    return Mods()


def causal(device):
    return Mods(is_causal)


def window(device):
    return Mods(lambda b, h, q, k: (q >= k) & (q - k < 1024))


def documents(device, repeats=1):
    lengths = torch.tensor(DOCUMENT_LENGTHS * repeats)
    ids = torch.repeat_interleave(lengths).int().to(device)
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


def gathered_mask(device):
    rules = torch.rand(342, 128, 1003, device=device) < 0.5
    return Mods(lambda b, h, q, k: rules[q, b, k], mask_batch=128)


CAUSAL = {"causal": True}
WORKLOADS = {
    "dense128": Workload(2, 16, 8192, 128, dense, (1.05, 1.0), built_in={}),
    "causal128": Workload(2, 16, 8192, 128, causal, (1.05, 1.0), built_in=CAUSAL),
    "causal_wide": Workload(2, 16, 8192, 128, causal, (1.0, 1.0), query_gain=8, built_in=CAUSAL),
    "causal64": Workload(2, 32, 8192, 64, causal, (1.05, 1.0), built_in=CAUSAL),
    "causal256": Workload(2, 8, 8192, 256, causal, (1.0, 1.0), built_in=CAUSAL),
    "gqa2k": Workload(8, 32, 2048, 128, causal, (1.15, 1.1), kv_heads=8, built_in=CAUSAL),
    "window": Workload(2, 16, 16384, 128, window, (1.15, 1.1), built_in=CAUSAL | {"window_size": (1023, 0)}),
    "documents": Workload(1, 16, 32768, 128, documents, (1.1, 1.0), built_in=CAUSAL | {"lengths": DOCUMENT_LENGTHS}),
    "prefix": Workload(2, 16, 8192, 128, prefix, (1.1, 1.05)),
    "alibi": Workload(2, 16, 8192, 128, alibi, (1.3, 1.05)),
    "softcap": Workload(2, 16, 8192, 128, softcap, (1.65, 1.15), built_in=CAUSAL | {"softcap": 30.0}),
    "learned_bias": Workload(4, 16, 2048, 64, learned_bias, (2.5, 80)),
    "bucketed_bias": Workload(4, 16, 2048, 64, bucketed_bias, (1.0, 1.0)),
    "matrix_bias": Workload(4, 16, 4096, 128, matrix_bias, (1.0, 1.0)),
    "neighbourhood": Workload(2, 16, 16384, 64, neighbourhood, (2.0, 1.6)),
    "gathered_mask": Workload(128, 4, 342, 128, gathered_mask, (1.7, 1.3), kv_len=1003),
    "decode_batch": Workload(32, 32, 1, 128, dense, (1.0,), kv_heads=8, kv_len=8192, built_in={}),
    "decode_long": Workload(1, 32, 1, 128, dense, (1.0,), kv_heads=8, kv_len=131072, built_in={}),
}
