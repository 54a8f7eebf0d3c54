"""What is particular to the CPU kernels: their edges, their division of work, and their own arithmetic."""

import math
import re

import pytest
import torch
from conftest import ALL_DTYPES, HALF_DTYPES, Backend
from oracle import check

import pliant
from pliant.backends import cpu
from pliant.backends.cpu import partition
from pliant.runtime import host

CPU = Backend("CPU", "cpu", ALL_DTYPES)
causal = lambda b, h, q, k: q >= k


@pytest.fixture(params=[1, 7])
def team(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def test_it_is_the_default():
    assert pliant.explain(*CPU.inputs()).backend == "cpu"


@pytest.mark.parametrize(("width", "value_width"), [(1, 1), (5, 3), (24, 72), (33, 47), (192, 128), (576, 512)])
def test_head_sizes(width, value_width):
    for dtype in ALL_DTYPES:
        q, k, _ = CPU.inputs(1, 2, 150, 150, width, dtype=dtype)
        check(CPU, q, k, CPU.randn(1, 2, 150, value_width, dtype=dtype), mask_mod=causal)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "q_len", "kv_len"),
    [
        (1, 1, 1, 1100, 1100),
        (1, 1, 1, 1, 5000),
        (2, 10, 2, 1, 1500),
        (1, 7, 1, 19, 900),
        (1, 1, 1, 1000, 100),
        (1, 70, 1, 1, 300),
    ],
)
def test_every_division_of_the_work(team, batch, heads, kv_heads, q_len, kv_len, dtype):
    inputs = CPU.inputs(batch, heads, q_len, kv_len, 32, kv_heads=kv_heads, dtype=dtype)
    check(CPU, *inputs, use_lse=True)
    mask_mod = lambda b, h, q, k: (k >= 130 * (h % 3)) & (k <= q + 800) & (q != 7)
    check(CPU, *inputs, lambda s, b, h, q, k: s * (1 + h / 64), mask_mod, block_size=40)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "q_len", "kv_len"), [(1, 530, 530), (70, 1, 300), (7, 19, 900)])
def test_dropout_and_sinks_in_every_division_of_the_work(team, heads, q_len, kv_len, dtype):
    inputs = CPU.inputs(1, heads, q_len, kv_len, 32, kv_heads=1, dtype=dtype)
    mask_mod = lambda b, h, q, k: (k >= 130 * (h % 3)) & (k <= q + 800) & (q != 7)
    check(CPU, *inputs, None, mask_mod, block_size=40, dropout_p=0.3, sinks=CPU.randn(heads, dtype=dtype) + 4)


def test_keys_of_batch_one_across_rounds(team):
    q, k, v = CPU.inputs(3, 2, 400, kv_heads=1)
    check(CPU, q, k[:1], v[:1], mask_mod=causal)


def many_gradients(s, b, h, q, k, near, by_key, by_head, by_batch, by_score):
    levels = by_score[(s > 0).long()]
    return s * levels + near[(q - k).clamp(-8, 8)] + by_key[k] + by_head[h, q, k] + by_batch[b, q, k]


def tables_for(batch, heads, length):
    return [CPU.randn(*shape) for shape in ((17,), (length,), (heads, length, length), (batch, length, length), (2,))]


def test_gradients_of_captures_across_threads(team):
    q, k, v = CPU.inputs(2, 4, 260, kv_heads=2, dtype=torch.float64)
    check(CPU, q, k, v, many_gradients, causal, trained=[x.double() for x in tables_for(2, 4, 260)])


def test_a_table_indexed_by_a_comparison():
    def score_mod(s, b, h, q, k, t):
        return s * t[(s > 0).long()] + t[(q - k > 7).long()] + t[torch.where(q * k % 3 == 0, 1, 0)]

    check(CPU, *CPU.inputs(), score_mod, trained=[CPU.randn(2)])


def test_the_same_bits_at_every_run(team):
    leaves = [x.requires_grad_() for x in (*CPU.inputs(2, 2, 400), *tables_for(2, 2, 400))]
    mask = pliant.create_block_mask(causal, None, None, 400, 400, "cpu")
    query, cache = CPU.randn(1, 1, 1, 64), CPU.randn(1, 1, 5000, 64)

    def results():
        out = pliant.flex_attention(*leaves[:3], lambda *at: many_gradients(*at, *leaves[3:]), mask)
        return [out, *torch.autograd.grad(out.square().sum(), leaves), pliant.flex_attention(query, cache, cache)]

    first = results()
    for _ in range(5):
        assert all(map(torch.equal, first, results()))


@pytest.mark.parametrize("threads", [2, 16, 64])
def test_there_is_work_for_every_thread(threads):
    one_head, one_query = partition.Shape(1, 1, 1, 8192, 8192, 64, 64), partition.Shape(1, 1, 4, 1, 2**17, 64, 64)
    for shape in one_head, one_query:
        forward = partition.forward_partition(shape, partition.useful_threads(shape, threads))
        assert forward.panels * forward.parts >= 2 * threads
        assert partition.backward_partition(shape, 1, threads)[0].parts >= threads


def test_an_index_mask_has_work_for_every_thread():
    lists = partition.Lists(heads_per_list=8, entries=2048, block_size=1)
    decoding, training = (partition.Shape(1, 1, 8, q_len, 2**16, 64, 64, lists) for q_len in (1, 4096))
    assert partition.forward_partition(decoding, 8).parts >= 8
    assert partition.backward_partition(training, 1, 64)[1] >= 64


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_keys_in_skipped_blocks_are_never_read(dtype):
    q, k, v = CPU.inputs(1, 2, 70, 320, dtype=dtype)
    mask = pliant.create_block_mask(lambda b, h, i, j: j // 16 % 3 == 1, None, None, 70, 320, "cpu", 16)
    unwritten = (torch.arange(320) // 16 % 3 != 1)[:, None]
    junk = [x.masked_fill(unwritten, math.nan) for x in (k, v)]
    assert torch.equal(
        pliant.flex_attention(q, *junk, block_mask=mask), pliant.flex_attention(q, k, v, block_mask=mask)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("block_size", [(64, 64), (64, 24), (20, 7), (64, 200)], ids=str)
def test_tiles_that_are_trimmed_to_their_blocks(block_size, dtype):
    """Blocks are empty, full or partial at random, so a tile can start or end on any kind."""
    kinds = torch.tensor([0, 0, 0, 1, 1, 2])[torch.randint(6, (2, 150, 700))]
    rows, columns = torch.arange(150) // block_size[0], torch.arange(700) // block_size[1]
    kind = kinds[:, rows][:, :, columns]
    visible = (kind == 1) | ((kind == 2) & (torch.rand(kind.shape) < 0.5))
    inputs = CPU.inputs(1, 2, 150, 700, dtype=dtype)
    check(CPU, *inputs, None, lambda b, h, q, k: visible[h, q, k], block_size=block_size, dropout_p=0.2)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_every_16_bit_number_is_read_and_written_exactly(dtype):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, -1, 1, 64)
    numbers = numbers.masked_fill(numbers.float().abs() < 2.0**-126, 0)  # bfloat16 instructions flush subnormals
    zeros = torch.zeros_like(numbers)
    torch.testing.assert_close(pliant.flex_attention(zeros, zeros, numbers), numbers, rtol=0, atol=0, equal_nan=True)


def on_scores(function, x):
    """The function as a score mod computes it: the greatest score of a row with one key."""
    one, request = torch.ones(1, 1, 1, 1), pliant.AuxRequest(max_scores=True)
    score_mod = lambda s, b, h, q, k: function(s)
    return pliant.flex_attention(x.view(1, 1, -1, 1), one, one, score_mod, return_aux=request)[1].max_scores.flatten()


def every_magnitude():
    sizes = torch.cat([torch.logspace(-44, 38, 20_000), torch.linspace(0, 90, 20_000), torch.tensor([math.inf])])
    return torch.cat([sizes, -sizes, torch.tensor([math.nan])])


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_rounding_to_16_bits_is_pytorchs(dtype):
    steps = torch.arange(2**15).short().view(dtype).float()
    x = torch.cat([every_magnitude(), steps[1:] / 2 + steps[:-1] / 2])
    rounded = lambda s: s.to(dtype).float().clamp(max=3.4e38)  # a score of +inf makes its row NaN
    torch.testing.assert_close(on_scores(rounded, x), rounded(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sigmoid"])
def test_vectorised_functions(name):
    """An exponential turns the rounding of its argument into a relative error in proportion to it."""
    x, function = every_magnitude(), lambda s: getattr(torch, name)(s).clamp(max=1e38)
    got, exact = on_scores(function, x).double(), function(x.double())
    allowed = 2**-21 * exact.abs() * (x.abs().clamp(4, 128) / 4 if name in ("exp", "expm1", "sigmoid") else 1)
    close = ((got - exact).abs() <= allowed + 2**-125) | (got == exact) | (got.isnan() & exact.isnan())
    assert close.all(), f"{name}({x[~close][:3]}) is {got[~close][:3]}, not {exact[~close][:3]}"


def test_the_loops_over_scores_vectorise(monkeypatch, tmp_path):
    if "__clang__" in host.compiler().macros:
        pytest.skip("reads GCC's report")
    monkeypatch.setenv("CXX", f"c++ -fopt-info-vec-optimized={tmp_path}/report")
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path))
    stages, vectorised, load = (cpu.__path__[0] + "/stages.hpp"), {}, host.load
    with open(stages) as lines:
        loop = next(n for n, line in enumerate(lines, 1) if line.endswith("// the loop that must vectorise\n"))

    def load_and_read_report(source, *names):
        addresses = load(source, *names)
        vectorised[source.name] = bool(re.search(rf"stages.hpp:{loop}:.*loop vec", (tmp_path / "report").read_text()))
        return addresses

    monkeypatch.setattr(host, "load", load_and_read_report)
    ids, rules = torch.arange(100) // 30, torch.rand(100, 100) < 0.9
    score_mod = lambda s, b, h, q, k, t: 7 * torch.tanh(s / 7) * torch.sigmoid(s) + t[h, (q - k).clamp(-8, 8)]
    mask_mod = lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]) & rules[q, k]
    check(CPU, *CPU.inputs(q_len=100), score_mod, mask_mod, trained=[CPU.randn(2, 17)])
    assert vectorised["mask.cpp"] and vectorised["score.cpp"] and vectorised["derivative.cpp"]


def test_tensors_whose_memory_does_not_hold_their_values():
    q, k, v = (x.requires_grad_() for x in CPU.inputs())
    table, lazily = CPU.randn(300), lambda x: torch.complex(x, -x).conj().imag
    attend = lambda q, t: pliant.flex_attention(q, k, v, lambda s, b, h, i, j: s + t[j])
    out = attend(q, table)
    assert (
        lazily(q).is_neg() and torch.equal(attend(lazily(q), table), out) and torch.equal(attend(q, lazily(table)), out)
    )
    gradient = lambda seed: torch.autograd.grad(out, q, seed, retain_graph=True)[0]
    assert torch.equal(gradient(lazily(out.detach())), gradient(out.detach()))
    assert not torch.autograd.grad(out.sgn().sum(), q)[0].any()  # sgn hands back zeros that have no memory
    negated = lazily(table)
    mask = pliant.create_block_mask(lambda b, h, i, j: negated[j] > 0, None, None, 1, 300, "cpu", BLOCK_SIZE=1)
    assert torch.equal(mask.to_dense().flatten().bool(), table > 0)
