"""The arithmetic of `quantize=True` in plain PyTorch, for machines without the kernel, and the inputs that try it.

It rounds where the kernel does, but for the tensor cores' short sums within one tile.
"""

import math

import torch
from torch.nn.functional import pad

TILE, SAMPLES = 128, 128


def e4m3(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype)


def _weights(exponents: torch.Tensor) -> torch.Tensor:
    """Powers of two up to 448, by Schraudolph's approximation."""
    return (8 * exponents + 126).round().clamp(min=0).to(torch.uint8).view(torch.float8_e4m3fn).float()


def _steps(peaks: torch.Tensor, largest: int) -> torch.Tensor:
    return torch.where(peaks > 0, peaks / largest, 1)


def _tile_steps(x: torch.Tensor, largest: int) -> torch.Tensor:
    peaks = pad(x.abs().amax(-1), (0, -len(x) % TILE)).view(-1, TILE).amax(1)
    return _steps(peaks, largest).repeat_interleave(TILE)[: len(x), None]


def _balance(queries: torch.Tensor, key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    n = torch.arange(SAMPLES, device=key.device)
    shares = (n + 1) * 0x9E3779B9 % 2**32
    keys, queries = key[shares * len(key) >> 32], queries[n % len(queries), shares * queries.shape[1] >> 32]
    sizes = [x + x.mean() / 256 + 1e-30 for x in (keys.var(0, correction=0), queries.square().mean(0))]
    return keys.mean(0), (sizes[0] / sizes[1]) ** 0.25


def _is_swamped(rows: torch.Tensor, least: torch.Tensor) -> bool:
    peaks = rows.abs().amax(-1, keepdim=True)
    return bool(((peaks > 0) & (peaks < least)).any())


def _attend_group(queries, key, value, scale, is_causal):
    """Returns None if the group falls back to 16 bits."""
    mean, gain = _balance(queries, key)
    balanced, centred = queries * gain, (key - mean) / gain
    steps = _steps(balanced.abs().amax(-1, keepdim=True), 127), _tile_steps(centred, 127), _tile_steps(value, 448)
    if _is_swamped(key / gain, 4 * steps[1]) or _is_swamped(value, steps[2] / 8):
        return None
    rounded = [(x / step).round() * step for x, step in zip((balanced, centred), steps, strict=False)]
    scores = (rounded[0] @ rounded[1].T + (queries @ mean)[..., None]) * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores[0], dtype=torch.bool).triu(1), -math.inf)
    tiles = pad(scores, (0, -len(key) % TILE), value=-math.inf).unflatten(-1, (-1, TILE))
    peaks = tiles.amax(-1, keepdim=True).clamp(min=-3e38)
    weights = _weights((tiles - peaks) / math.log(2)) * (peaks - peaks.amax(-2, keepdim=True)).exp()
    weights = weights.flatten(-2)[..., : len(key)]
    return weights @ (e4m3(value / steps[2]) * steps[2]) / weights.sum(-1, keepdim=True)


def emulated(query, key, value, scale=None, is_causal=False) -> tuple[torch.Tensor, float]:
    """Returns the output in float32, and the share of the heads that fell back."""
    scale, group, fell = scale or query.shape[3] ** -0.5, query.shape[1] // key.shape[1], []
    out = exact(query.float(), key.float(), value.float(), scale, is_causal)
    for b in range(len(query)):
        for h in range(key.shape[1]):
            heads = slice(h * group, (h + 1) * group)
            found = _attend_group(query[b, heads].float(), key[b, h].float(), value[b, h].float(), scale, is_causal)
            out[b, heads] = out[b, heads] if found is None else found
            fell.append(found is None)
    return out, sum(fell) / len(fell)


def exact(query, key, value, scale=None, is_causal=False) -> torch.Tensor:
    options = {"scale": scale, "is_causal": is_causal, "enable_gqa": True}
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)


def by_tensor(query, key, value) -> torch.Tensor:
    """The yardstick: each input is rounded to float8 under one scale, and the rest is exact."""
    steps = [x.double().abs().max() / 448 for x in (query, key, value)]
    return exact(*[e4m3(x.double() / step) * step for x, step in zip((query, key, value), steps, strict=True)])


def error_of(out, query, key, value) -> float:
    expected = exact(query.double(), key.double(), value.double())
    return float((out - expected).norm() / expected.norm())


def _with_outliers(query, key, value):
    key[..., 5::37] *= 12
    query[..., 5::37] /= 12
    query[..., 9::41] *= 8
    key[..., 9::41] /= 8
    value[..., 3::29] *= 20
    return query, key, value


def _with_a_peak(query, key, value):
    """One key takes about half of each row's weight. The rest lies flat, on values of another mean."""
    query, key = query / 8 + 1, key / 8
    key[:, :, key.shape[2] // 3] = math.log(key.shape[2]) / key.shape[3] ** 0.5
    value[:, :, key.shape[2] // 3] -= 2
    return query, key, value + 1


INPUTS = {
    "normal": lambda *inputs: inputs,
    "keys with an offset": lambda query, key, value: (query, key + 8 * torch.randn_like(key[:, :, :1]), value),
    "channels with outliers": _with_outliers,
    "peaked rows": lambda query, key, value: (4 * query, key, value),
    "a peak and a flat tail": _with_a_peak,
}


def drawn(kind: str, heads: int, q_len: int, kv_len: int, device: str, width: int = 128) -> list[torch.Tensor]:
    inputs = [torch.randn(1, heads, length, width, device=device) for length in (q_len, kv_len, kv_len)]
    return [x.bfloat16() for x in INPUTS[kind](*inputs)]
