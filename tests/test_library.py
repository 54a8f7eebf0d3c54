"""`pliant.masks` and `pliant.scores`, against definitions written another way."""

import itertools
import math

import pytest
import torch
from oracle import check, grid

import pliant
from pliant import masks, scores


def dense(mask_mod, q_len, kv_len=None, batch=1):
    return pliant.create_mask(mask_mod, batch, 1, q_len, kv_len or q_len, "cpu")[:, 0].squeeze(0)


def ones(*shape):
    return torch.ones(shape, dtype=torch.bool)


def test_causal_from_either_corner():
    assert torch.equal(dense(masks.causal, 4, 9), ones(4, 9).tril())
    assert torch.equal(dense(masks.causal_lower_right(4, 9), 4, 9), ones(4, 9).tril(5))
    assert torch.equal(dense(masks.causal_lower_right(9, 4), 9, 4), ones(9, 4).tril(-5))


def test_window():
    assert torch.equal(dense(masks.window(3), 9), ones(9, 9).tril().triu(-3))
    assert torch.equal(dense(masks.window(1, 2), 9), ones(9, 9).tril(2).triu(-1))


def test_prefix():
    expected = ones(2, 9, 9).tril()
    expected[0, :, :3] = expected[1, :, :5] = True
    assert torch.equal(dense(masks.prefix(3), 9), expected[0])
    assert torch.equal(dense(masks.prefix(torch.tensor([3, 5])), 9, batch=2), expected)


def test_documents():
    ids = torch.tensor([[7, 7, 2, 2, 2], [0, 0, 0, 0, 1]])
    expected = torch.stack([torch.block_diag(ones(2, 2), ones(3, 3)), torch.block_diag(ones(4, 4), ones(1, 1))])
    assert torch.equal(dense(masks.documents(ids[0]), 5), expected[0])
    assert torch.equal(dense(masks.documents(ids), 5, batch=2), expected)


@pytest.mark.parametrize(("shape", "kernel"), [((9,), (4,)), ((5, 7), (3, 5)), ((3, 4, 6), (3, 1, 3))])
def test_a_neighborhood_is_the_nearest_keys_along_each_axis(shape, kernel):
    numbers = torch.arange(math.prod(shape)).view(shape)
    got = dense(masks.neighborhood(shape, kernel), numbers.numel())
    for query in itertools.product(*map(range, shape)):
        nearest = [sorted(range(n), key=lambda i: abs(i - x))[:k] for x, n, k in zip(query, shape, kernel, strict=True)]
        expected = sorted(int(numbers[key]) for key in itertools.product(*nearest))
        assert got[numbers[query]].nonzero()[:, 0].tolist() == expected


def test_block_diffusion():
    own, up_to = torch.eye(3), torch.ones(3, 3).tril()
    blocks = torch.cat([torch.cat([own, up_to - own], 1), torch.cat([0 * own, up_to], 1)])
    assert torch.equal(dense(masks.block_diffusion(12, 4), 24), torch.kron(blocks, torch.ones(4, 4)).bool())


@pytest.mark.parametrize("context", [0, 5])
def test_a_tree_node_sees_its_ancestors(context):
    parents = [int(torch.randint(-1, node, ())) for node in range(40)]
    ancestors = torch.eye(40, dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            ancestors[node] |= ancestors[parent]
    got = dense(masks.tree(torch.tensor(parents), context), 40, context + 40)
    assert torch.equal(got, torch.cat([ones(40, context), ancestors], 1))


@pytest.mark.parametrize("exponents", [[1, 2, 3, 4, 5, 6, 7, 8], [2, 4, 6, 8, 1, 3], [8]])
def test_alibi_has_the_papers_slopes(exponents):
    got = scores.alibi(len(exponents))(torch.ones(()), *grid(1, len(exponents), 3, 3, "cpu"))
    distances = torch.tensor([[0, 1, 2], [1, 0, 1], [2, 1, 0]])
    torch.testing.assert_close(got[0], 1 - 0.5 ** torch.tensor(exponents)[:, None, None] * distances)


def test_soft_cap_and_relative_bias():
    capped = scores.soft_cap(2.0)(torch.tensor([-99.0, 1.0]), *grid(1, 1, 1, 1, "cpu"))
    assert capped.tolist() == pytest.approx([-2, 2 * math.tanh(0.5)])
    biased = scores.relative_bias(torch.tensor([[10, 20, 30]]))(1, *grid(1, 1, 3, 3, "cpu"))
    assert biased[0, 0].tolist() == [[21, 11, 11], [31, 21, 11], [31, 31, 21]]


def test_the_mods_compile_and_train(backend):
    def score_mod(score, b, h, q_idx, kv_idx, table):
        for mod in scores.soft_cap(5.0), scores.alibi(3), scores.relative_bias(table):
            score = mod(score, b, h, q_idx, kv_idx)
        return score

    parents = torch.arange(-1, 199, device=backend.device) // 2
    mask_mod = pliant.or_masks(masks.neighborhood((10, 20), (3, 5)), masks.tree(parents), masks.block_diffusion(100, 8))
    table = backend.randn(3, 17, dtype=torch.float32)
    check(backend, *backend.inputs(1, 3, 200), score_mod, mask_mod, trained=[table])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: masks.window(-1), "negative"),
        (lambda: masks.documents(torch.zeros(1, 1, 4)), r"\[B, L\]"),
        (lambda: masks.neighborhood((4, 4), (3,)), "each dimension"),
        (lambda: masks.neighborhood((4,), (5,)), "up to the grid's"),
        (lambda: masks.block_diffusion(8, 0), "positive"),
        (lambda: masks.tree(torch.tensor([-1, 2, 0])), "earlier node"),
        (lambda: scores.alibi(0), "positive"),
        (lambda: scores.soft_cap(0), "positive"),
        (lambda: scores.relative_bias(torch.zeros(2, 4)), "2 \\* reach \\+ 1"),
    ],
)
def test_bad_arguments_are_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
