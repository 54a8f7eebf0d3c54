"""Under `torch.use_deterministic_algorithms`, every result is right and repeats bit for bit."""

import pytest
import torch
from oracle import check, outputs_and_gradients

import pliant

causal = lambda b, h, i, j: i >= j


@pytest.fixture(autouse=True)
def deterministic():
    threads = torch.get_num_threads()
    torch.use_deterministic_algorithms(True), torch.set_num_threads(3)
    yield
    torch.use_deterministic_algorithms(False), torch.set_num_threads(threads)


def every_index(s, b, h, i, j, scalar, by_key, by_distance, matrix):
    return s * (1 + scalar / 8) + by_key[j] + by_distance[h, (i - j).clamp(-30, 30) + 30] + matrix[i, j]


def captures_for(backend, q, k):
    shapes = (), (k.shape[2],), (q.shape[1], 61), (q.shape[2], k.shape[2])
    return [backend.randn(*shape, dtype=torch.float32) for shape in shapes]


def assert_repeats(backend, q, k, v, score_mod=None, mask_mod=None, trained=(), sinks=None, dropout_p=0.0):
    mask = mask_mod and pliant.create_block_mask(mask_mod, *q.shape[:3], k.shape[2], q.device)
    seed = backend.randn(*q.shape), backend.randn(*q.shape[:3])

    def attention(q, k, v, *tables):
        torch.manual_seed(1)
        bound = score_mod and (lambda s, b, h, i, j: score_mod(s, b, h, i, j, *tables[: len(trained)]))
        extras = {"dropout_p": dropout_p, "sinks": None if sinks is None else tables[-1]}
        return pliant.flex_attention(q, k, v, bound, mask, None, True, True, backend.options, **extras)

    tensors = [q, k, v, *trained, *([] if sinks is None else [sinks])]
    first, *others = (outputs_and_gradients(attention, tensors, [seed])[0] for _ in range(4 if q.is_cuda else 2))
    for other in others:
        assert [torch.equal(x, y) for x, y in zip(first, other, strict=True)] == [True] * len(first)


def long_enough(backend):
    """For many blocks to add to each gradient, and on a GPU for more blocks than run at once."""
    return 4100 if backend.device == "cuda" and backend.name != "REFERENCE" else 520


@pytest.mark.parametrize(("width", "mask_mod"), [(64, None), (128, causal), (256, causal)], ids=["64", "128", "256"])
def test_head_sizes(backend, width, mask_mod):
    check(backend, *backend.inputs(1, 2, 650, width=width), None, mask_mod, use_lse=True)
    assert_repeats(backend, *backend.inputs(2, 4, long_enough(backend), width=width), None, mask_mod)


def test_keys_shared_by_heads_and_batch_entries(backend):
    ragged = lambda b, h, i, j: (i // (200 + 100 * b) == j // (200 + 100 * b)) & (i % 100 != 7) | (j == 300 * h)
    for run, length in (check, 450), (assert_repeats, long_enough(backend)):
        q, k, v = backend.inputs(2, 4, length, length + 77, kv_heads=2)
        run(backend, q, k[:1], v[:1], None, ragged, sinks=backend.randn(4, dtype=torch.float32), dropout_p=0.1)


def test_captures_by_every_kind_of_index(backend):
    for run, length in (check, 300), (assert_repeats, long_enough(backend)):
        q, k, v = backend.inputs(2, 4, length)
        run(backend, q, k, v, every_index, causal, trained=captures_for(backend, q, k))


def test_few_queries(backend):
    inputs = backend.inputs(2, 8, 3, 5000, kv_heads=2)
    for run in check, assert_repeats:
        run(backend.decoder, *inputs)
