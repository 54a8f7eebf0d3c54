"""`pliant.integrations.flash_attn`, against dense attention over one sequence at a time."""

import itertools
import math

import pytest
import torch
from adaptors import assert_agrees, calls_of, without_waiting
from conftest import NEEDS_GPU
from oracle import assert_accurate, dense_attention, dropout_pattern, same_draws

from pliant.integrations import flash_attn as fa
from pliant.integrations import shared_masks

on_a_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])


def one_sequence(q, k, v, b, softmax_scale=None, causal=False, window_size=(-1, -1), **options):
    """The output `[L, H, D]` and the lse `[H, L]` of sequence `b`."""
    softcap, slopes, (left, right) = options.get("softcap"), options.get("alibi_slopes"), window_size
    ahead = torch.arange(len(k), device=q.device) - torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    visible = ((ahead <= 0) | (not causal)) & ((-ahead <= left) | (left < 0)) & ((ahead <= right) | (right < 0))

    def score_mod(score, *_):
        score = (score / softcap).tanh() * softcap if softcap else score
        return (
            score
            if slopes is None
            else score - (slopes[b] if slopes.dim() == 2 else slopes)[:, None, None] * abs(ahead)
        )

    tensors = [x.transpose(0, 1)[None] for x in (q, k, v)]
    out, lse, _ = dense_attention(*tensors, score_mod, visible, softmax_scale, factors=options.get("factors"))
    return out[0].transpose(0, 1), lse[0]


def dense(qs, ks, vs, join=torch.stack, part=0, **options):
    return join([one_sequence(*x, b, **options)[part] for b, x in enumerate(zip(qs, ks, vs, strict=True))])


def everything(backend, *slopes):
    """All the options at once, which costs one kernel."""
    alibi_slopes = torch.rand(slopes, device=backend.device) / 4
    return {"softmax_scale": 0.3, "window_size": (70, 9), "softcap": 3.0, "alibi_slopes": alibi_slopes}


def batch(backend, q_len=150, kv_len=200, rows=2):
    return [backend.randn(rows, q_len, 4, 64), backend.randn(rows, kv_len, 2, 64), backend.randn(rows, kv_len, 2, 64)]


def integers(backend, values):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)


def check(tensors, **options):
    assert_agrees(lambda *x: fa.flash_attn_func(*x, **options), lambda *x: dense(*x, **options), tensors)


def assert_matches(got, oracle, tensors, name="output"):
    assert_accurate(name, got, oracle(*[x.double() for x in tensors]), oracle(*tensors), tensors[0].dtype)


# ---- Batches


@pytest.mark.parametrize("lengths", [(150, 200), (200, 150), (2, 200), (1, 200)])
def test_causal_ends_in_the_lower_right(usual_backend, lengths):
    check(batch(usual_backend, *lengths), causal=True)


@pytest.mark.parametrize(
    ("window_size", "causal"),
    [((30, 5), False), ((30, 5), True), ((198, 148), False), ((199, 149), False), ((0, -1), False)],
)
def test_windows(usual_backend, window_size, causal):
    check(batch(usual_backend), window_size=window_size, causal=causal)


@pytest.mark.parametrize("slopes", [(4,), (2, 4)])
def test_the_cap_comes_before_alibi(usual_backend, slopes):
    check(batch(usual_backend), **everything(usual_backend, *slopes))


def test_the_lse_is_infinite_for_a_query_without_keys(usual_backend):
    tensors = batch(usual_backend, 200, 150)
    out, lse, pattern = fa.flash_attn_func(*tensors, causal=True, return_attn_probs=True)
    assert out.is_contiguous() and not pattern.numel() and lse[..., :50].isposinf().all()
    assert_matches(lse[..., 50:], lambda *x: dense(*x, part=1, causal=True)[..., 50:], tensors, "lse")


def test_dropout(usual_backend):
    tensors, edges = batch(usual_backend, 60, 60, rows=1), integers(usual_backend, [0, 60])
    factors = dropout_pattern(usual_backend._replace(name="REFERENCE"), 0.5, 1, 4, 60, 60) * 2
    packed = lambda *x: fa.flash_attn_varlen_func(*[y[0] for y in x], edges, edges, 60, 60, 0.5)[None]
    for ours in packed, lambda *x: fa.flash_attn_func(*x, 0.5):
        with same_draws(usual_backend.device):
            assert_matches(ours(*tensors), lambda *x: dense(*x, factors=factors), tensors)


def test_layers_share_a_mask(usual_backend, monkeypatch):
    builds, tensors = calls_of(monkeypatch, shared_masks, "block_mask_of"), batch(usual_backend, 153, 207)
    for window_size in [(-1, -1), (30, 0)] * 3:
        fa.flash_attn_func(*tensors, causal=True, window_size=window_size)
    assert len(builds) == 2


# ---- Packed sequences

Q_LENGTHS, KV_LENGTHS = [140, 0, 1, 60], [170, 9, 33, 20]


def edges_of(backend, lengths):
    return integers(backend, [0, *itertools.accumulate(lengths)])


def dense_packed(q, k, v, lengths=(Q_LENGTHS, KV_LENGTHS), join=torch.cat, **options):
    return dense(q.split(lengths[0]), k.split(lengths[1]), v.split(lengths[1]), join, **options)


def sequences(backend):
    tensors = [x[0] for x in batch(backend, sum(Q_LENGTHS), sum(KV_LENGTHS))]
    return tensors, (edges_of(backend, Q_LENGTHS), edges_of(backend, KV_LENGTHS), 140, 170)


def test_varlen(usual_backend):
    (tensors, sizes), options = sequences(usual_backend), everything(usual_backend, 4, 4)
    ours = lambda *x, **more: fa.flash_attn_varlen_func(*x, *sizes, **options, **more)
    assert_agrees(ours, lambda *x: dense_packed(*x, **options), tensors)
    lse = ours(*tensors, return_attn_probs=True)[1].nan_to_num(posinf=-math.inf)
    assert_matches(lse, lambda *x: dense_packed(*x, join=lambda y: torch.cat(y, 1), part=1, **options), tensors, "lse")


def paged(rows, lengths, page_size=16):
    """Scatters the sequences over pools that are otherwise NaN. Unused entries of the table point outside."""
    width = math.ceil(max(lengths) / page_size) + 1
    table = torch.randperm(len(lengths) * width).view(-1, width).int()
    pools = [x[0].new_full((table.numel(), page_size, *x[0].shape[1:]), math.nan) for x in rows]
    for b, length in enumerate(lengths):
        table[b, math.ceil(length / page_size) :] = 10**6
        for pool, x in zip(pools, rows, strict=True):
            for page, tokens in zip(table[b].tolist(), x[b].split(page_size), strict=False):
                pool[page, : len(tokens)] = tokens
    return *pools, table.to(pools[0].device)


def test_varlen_over_pages(usual_backend):
    (q, k, v), sizes = sequences(usual_backend)
    *pools, table = paged([k.split(KV_LENGTHS), v.split(KV_LENGTHS)], KV_LENGTHS)
    out = fa.flash_attn_varlen_func(q, *pools, *sizes, causal=True, block_table=table)
    assert_matches(out, lambda *x: dense_packed(*x, causal=True), (q, k, v))


def test_the_packed_forms(usual_backend):
    qkv, options = usual_backend.randn(2, 150, 3, 4, 64), everything(usual_backend, 2, 4) | {"causal": True}
    edges, flat = edges_of(usual_backend, [150, 150]), lambda x: x.flatten(0, 1)
    forms = [
        lambda x: fa.flash_attn_qkvpacked_func(x, **options),
        lambda x: fa.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], **options),
        lambda x: fa.flash_attn_varlen_qkvpacked_func(flat(x), edges, 150, **options),
        lambda x: fa.flash_attn_varlen_kvpacked_func(flat(x)[:, 0], flat(x)[:, 1:], edges, edges, 150, 150, **options),
    ]
    for form in forms:
        assert_agrees(lambda x, form=form: form(x).view(2, 150, 4, 64), lambda x: dense(*x.unbind(2), **options), [qkv])


# ---- Caches. Every slot without a token is NaN.


def cache_of(x, rows, starts, ends):
    cache = x.new_full((3, 260, *x.shape[2:]), math.nan)
    for b, (row, start, end) in enumerate(zip(rows, starts, ends, strict=True)):
        cache[row, start:end] = x[b, start:end]
    return cache


def dense_cached(starts, ends, **options):
    cut = lambda x: [row[start:end] for row, start, end in zip(x, starts, ends, strict=True)]
    return lambda q, k, v: dense(q, cut(k), cut(v), **options)


def newest(x, ends, count):
    return torch.stack([row[end - count : end] for row, end in zip(x, ends, strict=True)])


@pytest.mark.parametrize(
    ("lengths", "rows", "starts"),
    [(140, None, None), (140, [2, 0], [7, 0]), ([0, 190], None, None), ([30, 190], [2, 0], [7, 150])],
)
def test_a_cache_is_extended_and_read(usual_backend, lengths, rows, starts):
    (q, k, v), options = batch(usual_backend, 3), everything(usual_backend, 2, 4)
    given = {"cache_seqlens": lengths, "cache_batch_idx": rows, "cache_leftpad": starts}
    given = {name: integers(usual_backend, x) if isinstance(x, list) else x for name, x in given.items()}
    lengths, rows, starts = [lengths] * 2 if lengths == 140 else lengths, rows or [0, 1], starts or [0, 0]
    caches, ends = [cache_of(x, rows, starts, lengths) for x in (k, v)], [x + 3 for x in lengths]
    new = [newest(x, ends, 3) for x in (k, v)]
    out, lse = fa.flash_attn_with_kvcache(q, *caches, *new, **given, **options, return_softmax_lse=True)
    assert_matches(out, dense_cached(starts, ends, **options), (q, k, v))
    assert_matches(lse, dense_cached(starts, ends, part=1, **options), (q, k, v), "lse")
    torch.testing.assert_close(
        caches, [cache_of(x, rows, starts, ends) for x in (k, v)], rtol=0, atol=0, equal_nan=True
    )


def test_a_cache_without_lengths_is_full(usual_backend):
    tensors = batch(usual_backend, 2)
    assert_matches(fa.flash_attn_with_kvcache(*tensors, causal=True), lambda *x: dense(*x, causal=True), tensors)


def test_a_paged_cache(usual_backend):
    (q, k, v), ends = batch(usual_backend, 3), [33, 190]
    *pools, table = paged([[x[b, : end - 3] for b, end in enumerate(ends)] for x in (k, v)], ends)
    new, lengths = [newest(x, ends, 3) for x in (k, v)], integers(usual_backend, ends) - 3
    out = fa.flash_attn_with_kvcache(q, *pools, *new, cache_seqlens=lengths, block_table=table, causal=True)
    assert_matches(out, dense_cached([0, 0], ends, causal=True), (q, k, v))


def turned(x, cos, sin, positions, interleaved):
    """Multiplies pairs of the first 32 columns as complex numbers."""
    first, second = (slice(0, 32, 2), slice(1, 32, 2)) if interleaved else (slice(0, 16), slice(16, 32))
    wide = x.double().clone()
    product = torch.complex(wide[..., first], wide[..., second]) * torch.complex(cos, sin)[positions][:, :, None]
    wide[..., first], wide[..., second] = product.real, product.imag
    return wide.to(x.dtype)


@pytest.mark.parametrize(("interleaved", "causal"), [(True, True), (False, False)])
def test_rotary_embeddings(usual_backend, interleaved, causal):
    (q, k, v), ends, lengths = batch(usual_backend, 3), [33, 190], integers(usual_backend, [30, 187])
    angles, positions = usual_backend.randn(200, 16), lengths[:, None] + torch.arange(3, device=q.device)
    caches, new = [cache_of(x, [0, 1], [0, 0], [30, 187]) for x in (k, v)], [newest(x, ends, 3) for x in (k, v)]
    tables = angles.cos(), angles.sin()
    out = fa.flash_attn_with_kvcache(q, *caches, *new, *tables, lengths, causal=causal, rotary_interleaved=interleaved)

    def oracle(q, k, v):
        turn, k = lambda x, at: turned(x, *[y.double() for y in tables], at, interleaved), k.clone()
        k[[[0], [1]], positions] = turn(newest(k, ends, 3), positions)
        return dense_cached([0, 0], ends, causal=causal)(turn(q, positions if causal else positions[:, :1]), k, v)

    assert_matches(out, oracle, (q, k, v))


# ---- On a GPU


@on_a_gpu
def test_the_host_does_not_wait(usual_backend):
    (q, k, v), (packed, sizes) = batch(usual_backend, 3), sequences(usual_backend)
    lengths, table = integers(usual_backend, [30, 100]), integers(usual_backend, [[1], [0]])
    new, tables = (k[:, :3].clone(), v[:, :3].clone()), usual_backend.randn(2, 200, 16)

    def run():
        fa.flash_attn_func(q, k, v, causal=True)
        fa.flash_attn_varlen_func(*packed, *sizes, causal=True)
        fa.flash_attn_with_kvcache(q, k, v, *new, *tables, lengths, block_table=table, causal=True)

    run()
    with without_waiting():
        run()


@on_a_gpu
def test_repeatable_gradients_need_pytorchs_flag(usual_backend):
    with pytest.raises(NotImplementedError, match="use_deterministic_algorithms"):
        fa.flash_attn_func(*[x.requires_grad_() for x in batch(usual_backend)], deterministic=True)


# ---- Refusals

X, EDGES, PAIR = torch.zeros(2, 4, 2, 8), torch.tensor([0, 1, 4]), torch.tensor([0, 1])
cached = lambda *more, **options: fa.flash_attn_with_kvcache(X, X.clone(), X.clone(), *more, **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: fa.flash_attn_func(X[0], X, X), ValueError, r"q must be \[batch"),
        (lambda: fa.flash_attn_func(X, X, X, 0.1, return_attn_probs=True), NotImplementedError, "dropout_p=0"),
        (lambda: fa.flash_attn_func(X, X, X, softcap=-1.0), ValueError, "softcap"),
        (lambda: fa.flash_attn_func(X, X, X, window_size=(1,)), ValueError, "window_size"),
        (lambda: fa.flash_attn_func(X, X, X, alibi_slopes=torch.ones(3)), ValueError, "alibi_slopes"),
        (lambda: fa.flash_attn_qkvpacked_func(torch.zeros(2, 4, 2, 2, 8)), ValueError, "qkv must be"),
        (lambda: fa.flash_attn_varlen_func(X[0], X[0], X[0], EDGES, EDGES, 3, 2), ValueError, "max_seqlen_k is 2"),
        (
            lambda: fa.flash_attn_varlen_func(X[0], X, X, EDGES, EDGES, 3, 3, block_table=PAIR),
            ValueError,
            "block_table",
        ),
        (lambda: cached(num_splits=2), NotImplementedError, "num_splits"),
        (lambda: cached(X), TypeError, "v must be a tensor"),
        (lambda: cached(X, X), ValueError, "do not fit"),
        (lambda: cached(X, X, cache_seqlens=PAIR), ValueError, "do not fit"),
        (lambda: cached(X.double(), X, cache_seqlens=0), ValueError, "k must be torch.float32"),
        (lambda: cached(cache_seqlens=PAIR.float()), TypeError, "cache_seqlens must be an int32"),
        (lambda: cached(cache_leftpad=EDGES), ValueError, r"cache_leftpad must be \[2\]"),
        (lambda: cached(cache_batch_idx=PAIR, block_table=PAIR[:, None]), ValueError, "cannot be used with"),
        (lambda: cached(rotary_cos=X[0, 0], rotary_sin=X[0, 0]), ValueError, "the new k and v"),
        (lambda: cached(X, X, X[0, 0], X[0, 0], 0), ValueError, "at most 4"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
