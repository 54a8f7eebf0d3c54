"""Bad input gets an error that names its cause, and never a crash or garbage."""

import functools
import re

import pytest
import torch
from oracle import check, dense_attention

import pliant

causal = lambda b, h, q, k: q >= k


def naming(*parts):
    return "(?s)" + "".join(f"(?=.*{re.escape(str(part))})" for part in parts)


def zeros(*shapes, **options):
    return [torch.zeros(shape, **options) for shape in shapes]


SHAPES = {
    "same batch size, number of heads and length": [(1, 2, 8, 4), (1, 2, 8, 4), (1, 2, 7, 4)],
    "4 dimensions": [(2, 8, 4)] * 3,
    "same embedding dimension": [(1, 2, 8, 4), (1, 2, 8, 5), (1, 2, 8, 4)],
    "the query's batch size, or 1": [(3, 2, 8, 4), (2, 2, 8, 4), (2, 2, 8, 4)],
    "enable_gqa=True": [(1, 4, 8, 4), (1, 2, 8, 4), (1, 2, 8, 4)],
}


@pytest.mark.parametrize("cause", SHAPES)
def test_shapes_that_do_not_fit(cause):
    with pytest.raises(ValueError, match=naming(cause, *SHAPES[cause])):
        pliant.flex_attention(*zeros(*SHAPES[cause]))


def test_other_bad_arguments():
    (x,) = zeros((1, 2, 8, 4))
    with pytest.raises(ValueError, match="multiple of the number of key heads"):
        pliant.flex_attention(x.repeat(1, 2, 1, 1)[:, :3], x, x, enable_gqa=True)
    for key in x.double(), x.long():
        with pytest.raises(ValueError, match=naming(x.dtype, key.dtype)):
            pliant.flex_attention(x, key, key)
    with pytest.raises(ValueError, match=naming("cpu", "meta")):
        pliant.flex_attention(x, x, x.to("meta"))
    with pytest.raises(TypeError, match="must be tensors"):
        pliant.flex_attention(x, x, x.numpy())
    with pytest.raises(TypeError, match="must be a BlockMask"):
        pliant.flex_attention(x, x, x, block_mask=torch.ones(8, 8, dtype=torch.bool))
    with pytest.raises(TypeError, match=naming("score_mod", "block_mask=")):
        pliant.flex_attention(x, x, x, pliant.create_block_mask(causal, 1, 1, 8, 8, "cpu"))
    with pytest.raises(ValueError, match=naming("FAST", "TRITON_DECODE")):
        pliant.flex_attention(x, x, x, kernel_options={"BACKEND": "FAST"})
    with pytest.raises(ValueError, match="both return_lse and return_aux"):
        pliant.flex_attention(x, x, x, return_lse=True, return_aux=pliant.AuxRequest(lse=True))


def test_bad_arguments_to_create_block_mask():
    with pytest.raises(ValueError, match="BLOCK_SIZE"):
        pliant.create_block_mask(causal, 1, 1, 8, 8, "cpu", 0)
    with pytest.raises(ValueError, match="-8"):
        pliant.create_block_mask(causal, 1, 1, -8, 8, "cpu")
    with pytest.raises(TypeError, match="five arguments"):
        pliant.create_block_mask(lambda s, b, h, q, k: s, 1, 1, 8, 8, "cpu")
    with pytest.raises(TypeError, match=naming("must return a bool", __file__)):
        pliant.create_block_mask(lambda b, h, q, k: q - k, 1, 1, 8, 8, "cpu")


@pytest.mark.parametrize("kind", [ValueError, RuntimeError])
@pytest.mark.parametrize("length", [7, 9])
def test_a_mask_of_other_lengths(kind, length):
    mask = pliant.create_block_mask(causal, None, None, 8, 8, "cpu")
    with pytest.raises(kind, match=naming((1, 1, 8, 8), (1, 2, length, length))):
        pliant.flex_attention(*zeros(*[(1, 2, length, 4)] * 3), block_mask=mask)


@pytest.mark.parametrize("slices", [(1, 2), (2, 1)], ids=str)
def test_a_mask_of_another_batch_size_or_other_heads(slices):
    mask = pliant.create_block_mask(causal, *slices, 8, 8, "cpu")
    with pytest.raises(ValueError, match=naming((*slices, 8, 8), (3, 4, 8, 8))):
        pliant.flex_attention(*zeros(*[(3, 4, 8, 4)] * 3), block_mask=mask)


def test_a_mask_on_another_device():
    mask = pliant.create_block_mask(causal, None, None, 8, 8, "cpu")
    with pytest.raises(RuntimeError, match=naming("cpu", "meta")):
        pliant.flex_attention(*zeros(*[(1, 2, 8, 4)] * 3, device="meta"), block_mask=mask)


@pytest.mark.parametrize(
    ("mask_mod", "argument"), [(lambda b, h, q, k: q + b >= k, "B=3"), (lambda b, h, q, k: q + h >= k, "H=2")]
)
def test_a_mask_built_without_an_axis_that_its_mod_reads(mask_mod, argument):
    one, many = zeros(*[(1, 1, 8, 4)] * 3), zeros(*[(3, 2, 8, 4)] * 3)
    mask = pliant.create_block_mask(mask_mod, None, None, 8, 8, "cpu")
    pliant.flex_attention(*one, block_mask=mask)
    for same in mask, mask.to("cpu"), mask._adjust(8, 8):
        with pytest.raises(ValueError, match=f"Pass {argument}"):
            pliant.flex_attention(*many, block_mask=same)
    pliant.flex_attention(*many, block_mask=pliant.create_block_mask(mask_mod, 1, 1, 8, 8, "cpu"))
    mask.mask_mod = mask_mod
    pliant.flex_attention(*many, block_mask=mask)


def test_reading_an_axis_is_judged_after_simplification():
    mask = pliant.create_block_mask(
        lambda b, h, q, k: b.new_ones((), dtype=torch.bool) & (q + h * 0 >= k + (b - b)), None, None, 8, 8, "cpu"
    )
    assert pliant.flex_attention(*zeros(*[(3, 2, 8, 4)] * 3), block_mask=mask).shape == (3, 2, 8, 4)


def counts_down(s, b, h, q, k):
    while q > k:
        q = q - 1
    return s + q


@pytest.mark.parametrize(
    ("score_mod", "line"),
    [
        (counts_down, "while q > k:"),
        (lambda s, b, h, q, k: s + int(q), "int(q)"),
        (lambda s, b, h, q, k: s + k.item(), "k.item()"),
        (lambda s, b, h, q, k: s + [1, 2][h], "[1, 2][h]"),
        (lambda s, b, h, q, k: s + sum(range(q)), "range(q)"),
    ],
)
def test_python_that_needs_a_number(score_mod, line):
    with pytest.raises(TypeError, match=naming("torch.where", __file__, line)):
        pliant.flex_attention(*zeros(*[(1, 2, 8, 4)] * 3), score_mod)


def test_a_mods_own_error_comes_through():
    x = zeros(*[(1, 2, 8, 4)] * 3)
    with pytest.raises(AttributeError, match="no_such_method"):
        pliant.flex_attention(*x, lambda s, b, h, q, k: s.no_such_method())
    with pytest.raises(TypeError, match="returns NoneType"):
        pliant.flex_attention(*x, lambda s, b, h, q, k: None)
    with pytest.raises(IndexError, match="by a float"):
        pliant.flex_attention(*x, lambda s, b, h, q, k: s + x[0][0, 0, 0, k / 2])


# ---- Poison


def assert_poisons(backend, monkeypatch, rows, message, score_mod=None, make_mask=lambda: None):
    """A CPU raises. A GPU leaves NaN in `rows` alone and stays usable, and raises under PLIANT_DEBUG."""
    q, k, v = (x.requires_grad_() for x in backend.inputs(q_len=256))
    attend = lambda: pliant.flex_attention(q, k, v, score_mod, make_mask(), kernel_options=backend.options)
    if backend.device != "cpu":
        out = attend()
        out.sum().backward()
        expected = torch.tensor([row in rows for row in range(256)], device=backend.device)
        assert torch.equal(out.isnan(), expected[:, None].expand_as(out))
        assert not q.grad[:, :, ~expected].isnan().any()
        monkeypatch.setenv("PLIANT_DEBUG", "1")
    with pytest.raises(IndexError, match=message):
        attend()
    check(backend, q, k, v)


@pytest.mark.parametrize("far", [1, 2**40, -(2**40)])
def test_a_score_index_out_of_range(backend, monkeypatch, far):
    table = backend.randn(3, 200, dtype=torch.float32).requires_grad_()
    score_mod = lambda s, b, h, q, k: s + table[h, torch.where(q < 200, q, q * far)]
    assert_poisons(backend, monkeypatch, range(200, 256), naming((3, 200), __file__, "table[h, torch"), score_mod)


def test_a_mask_index_out_of_range(backend, monkeypatch):
    ids = torch.zeros(250, dtype=torch.int64, device=backend.device)
    mask_mod = lambda b, h, q, k: ids[q] <= k
    make_mask = lambda: pliant.create_block_mask(mask_mod, None, None, 256, 256, backend.device)
    assert_poisons(backend, monkeypatch, range(250, 256), naming("index 250", (250,), "ids[q]"), make_mask=make_mask)


def test_an_index_that_goes_bad_after_the_mask_is_built(backend, monkeypatch):
    order, ids = torch.arange(256, device=backend.device), torch.arange(256, device=backend.device)
    mask = pliant.create_block_mask(lambda b, h, q, k: ids[order[q]] >= k, None, None, 256, 256, backend.device)
    order[77] = 10**6
    assert_poisons(backend, monkeypatch, [77], naming(10**6, (256,), "q=77"), make_mask=lambda: mask)


def test_a_failure_is_named_when_two_checks_excuse_each_other():
    flags = torch.zeros(4, dtype=torch.bool)
    with pytest.raises(IndexError, match="index 4 is out of range"):
        pliant.create_block_mask(lambda b, h, q, k: flags[q] & flags[k], None, None, 8, 8, "cpu")


def test_an_empty_capture(backend, monkeypatch):
    table = backend.randn(0)
    assert_poisons(backend, monkeypatch, range(256), naming((0,)), lambda s, b, h, q, k: s + table[k])


def test_a_divisor_of_zero(backend, monkeypatch):
    score_mod = lambda s, b, h, q, k: s + k // (q - 9) % 2
    assert_poisons(backend, monkeypatch, [9], naming("divided by zero", "k // (q - 9)"), score_mod)


@pytest.mark.parametrize(("count", "entry"), [(1, 2), (1, -1), (1, 2**31 - 1), (3, 0)])
def test_a_list_entry_past_the_grid(backend, monkeypatch, count, entry):
    counts, indices = (torch.tensor([[x]], device=backend.device) for x in ([1, count], [[0, 1], [entry, 1]]))
    mask = pliant.BlockMask.from_kv_blocks(counts, indices)
    assert_poisons(backend, monkeypatch, range(128, 256), naming("row 1", "2 key blocks"), make_mask=lambda: mask)


def test_poison_that_is_hidden_or_discarded_has_no_effect(backend, monkeypatch):
    monkeypatch.setenv("PLIANT_DEBUG", "1")
    table, flags = backend.randn(100, dtype=torch.float32), torch.rand(100, device=backend.device) < 0.5

    def either(bad, good):
        """The oracle cannot index out of range, so it takes the second spelling."""
        return lambda *args: (good if type(args[0]) is torch.Tensor else bad)(*args)

    window = lambda b, h, q, k: (q >= k) & (q - k < 100)
    hidden = either(lambda s, b, h, q, k, t: s + t[q - k], lambda s, b, h, q, k, t: s + t[(q - k) % 100])
    check(backend, *backend.inputs(), hidden, window, trained=[table])
    unselected = either(
        lambda s, b, h, q, k, t: torch.where(k < 100, s * t[k], s + torch.where(k > 0, 7 // k, 0)),
        lambda s, b, h, q, k, t: torch.where(k < 100, s * t[k % 100], s),
    )
    decided = either(
        lambda b, h, q, k: ((k < 100) & flags[k]) | ((q >= 100) | flags[q]),
        lambda b, h, q, k: ((k < 100) & flags[k % 100]) | ((q >= 100) | flags[q % 100]),
    )
    check(backend, *backend.inputs(), unselected, decided, trained=[table])


def test_lists_that_do_not_fit_their_mask():
    x, (counts, indices) = zeros(*[(1, 1, 256, 4)] * 3), zeros((1, 1, 2), (1, 1, 2, 2), dtype=torch.int32)
    for lists, message in (
        ((counts[..., :1], indices[:, :, :1]), "needs 2 rows"),
        ((counts.float(), indices), "must be integers"),
        ((counts[0], indices), "do not go with"),
        ((counts.repeat(3, 1, 1), indices), naming((3, 1, 2))),
        ((counts, indices, counts.repeat(1, 5, 1), indices.repeat(1, 5, 1, 1)), naming((1, 5, 2))),
    ):
        with pytest.raises(ValueError, match=message):
            pliant.flex_attention(*x, block_mask=pliant.BlockMask.from_kv_blocks(*lists, seq_lengths=(256, 256)))


@pytest.mark.parametrize("look_up", [lambda h: h in {0, 1}, lambda h: {0: 2.0}.get(h, 1.0)], ids=["set", "dict"])
def test_an_index_is_no_key(look_up):
    with pytest.warns(UserWarning, match="a set or a dict"):
        pliant.flex_attention(*torch.zeros(3, 1, 2, 4, 8), lambda s, b, h, q, k: s * look_up(h))


def test_a_helper_may_remember_its_results_by_index():
    distance = functools.lru_cache(lambda q, k: (q - k).abs())
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    with pytest.warns(UserWarning, match="a set or a dict"):
        got = pliant.flex_attention(q, k, v, lambda s, b, h, i, j: s - distance(i, j) / (1 + distance(i, j)))
    expected = dense_attention(
        q.double(), k.double(), v.double(), lambda s, b, h, i, j: s - (i - j).abs() / (1 + (i - j).abs())
    )
    torch.testing.assert_close(got, expected[0].float())


def test_a_conversion_to_a_legacy_type_is_not_ignored():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    with pytest.warns(pliant.errors.FallbackWarning, match="a conversion to"):
        out = pliant.flex_attention(q, k, v, lambda s, *_: s.type(torch.LongTensor), scale=1.0)
    torch.testing.assert_close(out, (q @ k.mT).trunc().softmax(-1) @ v)


def test_an_update_in_place_that_is_lost_warns(recwarn):
    def kept(s, b, h, q, k):
        total = torch.zeros(())
        total += s
        s.mul_(2)
        return total if q > k else s

    def lost(s, b, h, q, k):
        vector = torch.ones(2) * s
        vector[0].add_(s)
        return vector.sum()

    x, options = torch.randn(1, 1, 4, 8), {"BACKEND": "REFERENCE"}
    pliant.flex_attention(x, x, x, kept, kernel_options=options)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"`vector\[0\].add_\(s\)` has no effect"):
        pliant.flex_attention(x, x, x, lost, kernel_options=options)
