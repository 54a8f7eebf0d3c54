"""Hypothesis strategies for attention calls. The mods take their numbers from tensors, so they share kernels."""

import contextlib
from collections import defaultdict
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from oracle import assert_accurate, check, check_tangents, grid
from test_attention import LAYOUTS
from variations import drawn, indexed

import pliant

POOLED_DRAWS = 32


class Case(NamedTuple):
    dtype: torch.dtype
    batch: int
    kv_heads: int
    group: int
    q_len: int
    kv_len: int
    widths: tuple[int, int]
    shares_keys: bool  # across the batch
    layouts: tuple[str | None, str | None, str | None]
    scale: float | None
    score: str | None
    mask: str | None
    block_size: tuple[int, int]
    use_lse: bool
    dropout_p: float
    has_sinks: bool
    is_deterministic: bool
    seed: int
    softmax: bool = True
    has_tangents: bool = False

    @property
    def extents(self):
        return self.batch, self.kv_heads * self.group, self.q_len, self.kv_len


def lengths(longest):
    beside_a_tile = st.builds(lambda tiles, off: 64 * tiles + off, st.integers(1, longest // 64), st.integers(-1, 1))
    return st.integers(1, longest) | beside_a_tile | st.integers(1, 20)


def cases(dtypes, longest, most_heads=3, **fixed):
    """`fixed` has a strategy, or a value, for any field."""
    width = st.sampled_from([64, 128, 16, 32]) | st.integers(1, 160)
    side = st.sampled_from([128, 64, 256, 16, 2**30]) | st.integers(1, 200)
    layout = st.none() | st.sampled_from(list(LAYOUTS))
    fields = {
        "dtype": st.sampled_from(dtypes),
        "batch": st.integers(1, most_heads),
        "kv_heads": st.integers(1, most_heads),
        "group": st.integers(1, most_heads + 2),
        "q_len": lengths(longest),
        "kv_len": lengths(longest),
        "widths": width.map(lambda x: (x, x)) | st.tuples(width, width),
        "layouts": st.tuples(layout, layout, layout),
        "scale": st.none() | st.sampled_from([0.0625, 0.2, -0.125]),
        "score": st.sampled_from([None, *SCORES]),
        "mask": st.sampled_from([None, *MASKS]),
        "block_size": st.tuples(side, side),
        "dropout_p": st.sampled_from([0.0, 0.0, 0.1, 0.5]),
        "seed": st.integers(0, 2**16),
        "softmax": st.just(True),
        "has_tangents": st.just(False),
        **dict.fromkeys(("shares_keys", "use_lse", "has_sinks", "is_deterministic"), st.booleans()),
    }
    fields |= {name: x if isinstance(x, st.SearchStrategy) else st.just(x) for name, x in fixed.items()}
    return st.builds(Case, **fields)


SCORES = {  # the shapes of the trained tables, from the extents, and the mod
    "capped": (
        lambda b, h, q, k: [(), (h,)],
        lambda s, b, h, q, k, cap, slopes: (4 + cap * cap) * torch.tanh(s / 4) + slopes[h] * (k - q) / 256,
    ),
    "relative": (
        lambda b, h, q, k: [(h, 17), (b, k), (q,)],
        lambda s, b, h, q, k, t, u, v: s * torch.sigmoid(v[q]) + t[h, (q - k).clamp(-8, 8) + 8] + u[b, k],
    ),
    "matrix": (lambda b, h, q, k: [(h, q, k)], lambda s, b, h, q, k, t: s + t[h, q, k]),
}


def band(case, device):
    """It differs by batch entry and head, and may miss whole rows."""
    first = torch.randint(-case.kv_len, case.q_len, case.extents[:2], device=device)
    last = first + torch.randint(0, case.q_len + case.kv_len, case.extents[:2], device=device)
    return lambda b, h, q, k: (first[b, h] <= q - k) & (q - k <= last[b, h])


def documents(case, device):
    of_query, of_key = ((torch.rand(n, device=device) < 3 / n).cumsum(0) for n in case.extents[2:])
    ahead = torch.randint(0, case.kv_len, (), device=device)
    return lambda b, h, q, k: (of_query[q] == of_key[k]) & (q + ahead >= k)


def gathered(case, device):
    rules = torch.rand(case.batch, case.q_len, case.kv_len, device=device) < torch.rand(1, device=device)
    return lambda b, h, q, k: rules[b, q, k]


MASKS = {"band": band, "documents": documents, "gathered": gathered, "lists": documents}


def hand_made(case, mask_mod, device):
    """Unsorted lists, at odds with the mod and with junk past their counts, and what they leave visible."""
    blocks = [-(-length // size) for length, size in zip(case.extents[2:], case.block_size, strict=True)]
    kinds = torch.randint(3, (*case.extents[:2], *blocks), device=device)
    lists = []
    for kind, dtype in (1, torch.int32), (2, torch.int64):
        listed, indices = ((kinds == kind) + torch.rand(kinds.shape, device=device) / 2).sort(descending=True)
        junk = torch.randint_like(indices, -(2**31), 2**31)
        lists += (kinds == kind).sum(-1).to(dtype), torch.where(listed >= 1, indices, junk).to(dtype)

    def visible(b, h, q, k):
        kind = kinds[b, h, q // case.block_size[0], k // case.block_size[1]]
        return (kind == 2) | ((kind == 1) & mask_mod(b, h, q, k))

    mask = pliant.BlockMask.from_kv_blocks(*lists, case.block_size, mask_mod, case.extents[2:], compute_q_blocks=False)
    return {"block_mask": mask, "visible": visible}


def chosen(case, device):
    batch, heads, q_len, kv_len = case.extents
    pick = lambda *choices: choices[torch.randint(len(choices), ())]
    size = pick(1, 3, case.block_size[1])
    shape = pick(1, batch), pick(1, case.kv_heads, heads), q_len, pick(1, 5, 40)
    return indexed(drawn(shape, -(-kv_len // size), device), kv_len, heads, size, pick(None, band(case, device)))


def masking(case, device):
    if case.mask is None:
        return {}
    if case.mask == "indices":
        return chosen(case, device)
    mask_mod = MASKS[case.mask](case, device)
    if case.mask == "lists":
        return hand_made(case, mask_mod, device)
    return {"mask_mod": mask_mod, "block_size": case.block_size}


def has_mostly_lone_keys(case, mask, device):
    visible = mask.get("visible") or mask.get("mask_mod") or (lambda b, h, q, k: k >= 0)
    keys = visible(*grid(*case.extents, device)).sum(-1)
    return (keys == 1).sum() > (keys > 1).sum()


def inputs(backend, case):
    kv_shape = 1 if case.shares_keys else case.batch, case.kv_heads, case.kv_len
    shapes = (*case.extents[:3], case.widths[0]), (*kv_shape, case.widths[0]), (*kv_shape, case.widths[1])
    tensors = [backend.randn(*shape, dtype=case.dtype) for shape in shapes]
    return [LAYOUTS[layout](x) if layout else x for layout, x in zip(case.layouts, tensors, strict=True)]


def settings_of(backend, case):
    """All that `check` takes, but for the inputs and the mask."""
    real = torch.promote_types(case.dtype, torch.float32)
    shapes, score_mod = SCORES.get(case.score, (lambda *_: [], None))
    trained = [backend.randn(*shape, dtype=real) for shape in shapes(*case.extents)]
    sinks = backend.randn(case.extents[1], dtype=real) if case.has_sinks and case.softmax else None
    options = {name: getattr(case, name) for name in ("scale", "use_lse", "dropout_p", "softmax")}
    return {"score_mod": score_mod, "trained": trained, "sinks": sinks, **options}


@contextlib.contextmanager
def deterministic(wanted=True):
    torch.use_deterministic_algorithms(wanted, warn_only=True)  # for the oracle's sake
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def check_case(backend, case):
    """A row of few keys has few roundings, so in 16 bits either side can be lucky. A miss joins a larger sample.

    The larger sample cannot hide a fault. The draw that missed stays in it, and is held to the worst error that plain
    attention makes on inputs of the same kind, so what is forgiven is only a lucky draw of the yardstick's.

    Gives the number of draws that it took.
    """
    torch.manual_seed(case.seed)
    mask, samples = masking(case, backend.device), defaultdict(list)
    if case.dropout_p and case.dtype.itemsize == 2 and has_mostly_lone_keys(case, mask, backend.device):
        case = case._replace(dropout_p=0.5)  # whose gain is exact; test_numerics.py records what any other does

    def judge_with(draws):
        collect = lambda name, got, exact, plain, dtype: samples[name].append((got, exact, plain))
        with deterministic(case.is_deterministic):
            for _ in range(draws):
                judge = check_tangents if case.has_tangents else check
                judge(backend, *inputs(backend, case), **mask, **settings_of(backend, case), judge=collect)
        for name, rows in samples.items():
            assert_accurate(name, *map(torch.cat, zip(*rows, strict=True)), case.dtype)

    try:
        judge_with(1)
    except AssertionError:
        if case.dtype.itemsize > 2:
            raise
        judge_with(POOLED_DRAWS - 1)
    return max(map(len, samples.values()))
