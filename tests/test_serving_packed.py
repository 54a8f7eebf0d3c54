"""Packed calls over an engine's own pages. Every slot without a token is NaN, and every unused page number is junk."""

import contextlib
import itertools
import math
from unittest import mock

import pytest
import torch
from conftest import Backend
from oracle import assert_accurate, dense_attention, same_draws
from torch.utils._python_dispatch import TorchDispatchMode

import pliant
from pliant import masks
from pliant.backends.stored_keys import card_reads
from pliant.serving import VarlenPlan, layouts, packed_call, ragged, varlen_attention

CPU = Backend("AUTO", "cpu", (torch.float32,))
HEADS, KV_HEADS, WIDTH = 4, 2, 32
COUNTS, LENGTHS = [1, 140, 0, 4, 1, 3], [300, 170, 50, 33, 1, 0]  # new tokens, and all tokens


def slanted(score, b, h, q_idx, kv_idx):
    return score + (q_idx - 2 * kv_idx).abs() * (b + h) / 256


class Batch:
    """Queries with two tokens of padding, and each sequence's keys and values both plain and in scattered pages."""

    def __init__(self, backend, counts=COUNTS, lengths=LENGTHS, page_size=16, junk=math.nan, tokens=None, shape=None):
        heads, *slot = shape or (HEADS, KV_HEADS, WIDTH)
        self.backend, self.edges, self.lengths = backend, [0, *itertools.accumulate(counts)], lengths
        self.query = backend.randn(tokens or sum(counts) + 2, heads, slot[1])
        self.keys = [backend.randn(2, length, *slot) for length in lengths]
        width = math.ceil(300 / page_size)
        table = torch.randperm(len(lengths) * width + 1)[1:].view(len(lengths), width)
        self.pools = self.query.new_full((2, table.numel() + 1, page_size, *slot), junk)
        for row, both in zip(table, self.keys, strict=True):
            places = torch.arange(both.shape[1])
            self.pools[:, row[places // page_size], places % page_size] = both
            row[math.ceil(both.shape[1] / page_size) :] = -(10**6) if both.shape[1] % 2 else 10**6
        self.table, self.cu_seqlens_q, self.seqused_k = (
            torch.as_tensor(x, device=backend.device).int() for x in (table, self.edges, lengths)
        )

    @property
    def tensors(self):
        return [self.query, *self.pools, self.cu_seqlens_q, self.table, self.seqused_k]

    def attend(self, pools=None, mask_mod=masks.causal, **options):
        options = {"block_table": self.table, "seqused_k": self.seqused_k, "return_lse": True} | options
        tensors = self.query, *(self.pools if pools is None else pools), self.cu_seqlens_q
        return varlen_attention(*tensors, mask_mod=mask_mod, kernel_options=self.backend.options, **options)

    def dense(self, query, keys, mask_mod=masks.causal, score_mod=None, sinks=None):
        """The output and the lse. The padding sees no key."""
        results = []
        for b, (q, both) in enumerate(zip(query.tensor_split(self.edges[1:]), [*keys, keys[0][:, :0]], strict=True)):
            start, length = both.shape[1] - len(q), both.shape[1]
            both = torch.cat([both, both.new_zeros(2, 1, *both.shape[2:])], 1)  # hidden; the oracle needs some key
            mods = (
                score_mod and (lambda s, _, h, i, j, b=b, start=start: score_mod(s, b, h, i + start, j)),
                lambda _, h, i, j, b=b, start=start, length=length: (j < length) & mask_mod(b, h, i + start, j),
            )
            found = dense_attention(*(x.transpose(0, 1)[None] for x in (q, *both)), *mods, sinks=sinks)
            results.append([x[0].transpose(0, 1) for x in found[:2]])
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def check(self, got, **mods):
        exact = self.dense(self.query.double(), [x.double() for x in self.keys], **mods)
        for name, *ways in zip(("out", "lse"), got, exact, self.dense(self.query, self.keys, **mods), strict=True):
            assert_accurate(name, *ways, self.query.dtype)


@pytest.fixture
def fixed_shapes(monkeypatch):
    """Makes serving/ treat a CPU as it does a GPU, whose values it cannot read."""
    monkeypatch.setattr(ragged, "raises_on", lambda device: False)


@contextlib.contextmanager
def keys_given_to_kernels():
    given = []

    def attend(query, key, *arguments, **options):
        given.append(key)
        return pliant.flex_attention(query, key, *arguments, **options)

    with mock.patch.object(layouts, "flex_attention", attend):
        yield given


def test_one_call_serves_a_mix(backend):
    batch, sinks = Batch(backend), backend.randn(HEADS)
    mods = {"mask_mod": lambda b, h, q, kv: (kv <= q) & (q - kv < 200 - 30 * b - 9 * h), "score_mod": slanted}
    batch.check(batch.attend(**mods, sinks=sinks), **mods, sinks=sinks)


@pytest.mark.parametrize("page_size", [1, 7, 128, 300])
def test_pages_may_have_any_size(usual_backend, page_size):
    batch = Batch(usual_backend, page_size=page_size)
    batch.check(batch.attend())


@pytest.mark.parametrize("page_size", [16, 128])
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2, 3), (3, 2, 1, 0)])
def test_pools_may_have_any_strides(usual_backend, order, page_size):
    batch, back = Batch(usual_backend, page_size=page_size, junk=1e3), torch.tensor(order).argsort().tolist()
    batch.check(batch.attend([pool.permute(order).contiguous().permute(back) for pool in batch.pools]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_indices_may_have_any_integer_type_and_stride(usual_backend, dtype):
    batch = Batch(usual_backend, lengths=[255, 170, 50, 33, 1, 0])
    strided = [torch.stack([x, x], -1).to(dtype)[..., 0] for x in batch.tensors[3:]]
    batch.cu_seqlens_q, batch.table, batch.seqused_k = strided
    batch.check(batch.attend())


@pytest.mark.parametrize("page_size", [16, 128])
@pytest.mark.parametrize("repeats", [False, True])
def test_pages_may_be_shared_at_any_position(usual_backend, page_size, repeats):
    batch = Batch(usual_backend, [1, 20, 2], [300, 260, 290], page_size, junk=0)
    batch.table[1, :2] = batch.table[0, [1, 0]]
    batch.table[2, :2] = batch.table[0, [0, 0 if repeats else 1]]
    batch.keys = [
        batch.pools[:, row[: math.ceil(length / page_size)]].flatten(1, 2)[:, :length]
        for row, length in zip(batch.table, batch.lengths, strict=True)
    ]
    batch.check(batch.attend())


@pytest.mark.parametrize("page_size", [16, 128])
@pytest.mark.parametrize(("counts", "lengths"), [([0, 0], [9, 0]), ([2, 1], [0, 0]), ([], [])])
@pytest.mark.parametrize("tokens", [3, 0])
def test_an_empty_batch_gives_zeros(usual_backend, counts, lengths, tokens, page_size):
    batch = Batch(usual_backend, counts if tokens else [0] * len(counts), lengths, page_size, tokens=3)
    batch.query = batch.query[:tokens]
    out, lse = batch.attend()
    assert out.shape == (tokens, HEADS, WIDTH) and not out.any() and lse.isneginf().all()


def test_seqused_k_also_shortens_packed_keys(usual_backend):
    batch = Batch(usual_backend)
    padded = torch.cat([torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 5), value=math.nan) for x in batch.keys], 1)
    edges = torch.tensor([0, *itertools.accumulate(length + 5 for length in LENGTHS)], device=padded.device)
    batch.check(batch.attend(padded, cu_seqlens_k=edges, block_table=None))


def test_a_float8_pool_is_not_converted_whole(usual_backend):
    batch = Batch(usual_backend, page_size=128)
    batch.keys = [x.to(torch.float8_e4m3fn).to(x.dtype) for x in batch.keys]
    with keys_given_to_kernels() as given:
        batch.check(batch.attend(batch.pools.to(torch.float8_e4m3fn)))
    if not card_reads(batch.pools.to(torch.float8_e4m3fn)):
        assert given[0].shape[2] <= batch.table.numel() * 128 < batch.pools[0, ..., 0, 0].numel()


def test_autocast_does_not_convert_a_pool_whole():
    batch = Batch(CPU, page_size=128, junk=0)
    with keys_given_to_kernels() as given, torch.autocast("cpu", torch.bfloat16):
        batch.attend(mask_mod=None)
    assert [key.shape[2] for key in given] == [sum(LENGTHS) - 50]  # the third sequence has no query


def test_gradients_reach_the_pages(device):
    backend = CPU._replace(device=device)
    batch = Batch(backend)
    sinks, grad = backend.randn(HEADS), backend.randn(*batch.query.shape)
    leaves = [x.requires_grad_() for x in (batch.query, batch.pools, sinks)]
    got = list(torch.autograd.grad(batch.attend(score_mod=slanted, sinks=sinks)[0], leaves, grad))
    assert not got[1][batch.pools.isnan()].any()
    pages = [row[: math.ceil(length / 16)] for row, length in zip(batch.table, LENGTHS, strict=True)]
    got[1] = torch.cat(
        [got[1][:, row].flatten(1, 2)[:, :length] for row, length in zip(pages, LENGTHS, strict=True)], 1
    )

    def dense(dtype):
        query, keys, logits = (
            x.detach().to(dtype).requires_grad_() for x in (batch.query, torch.cat(batch.keys, 1), sinks)
        )
        out = batch.dense(query, keys.split(LENGTHS, 1), score_mod=slanted, sinks=logits)[0]
        return torch.autograd.grad(out, (query, keys, logits), grad.to(dtype))

    for name, *ways in zip(("dq", "dkv", "dsinks"), got, dense(torch.float64), dense(grad.dtype), strict=True):
        assert_accurate(name, *ways, grad.dtype)


def test_dropout_drops_and_rescales_alike_in_both_grad_modes(usual_backend):
    """Equal scores and one-hot values show the weights."""
    batch = Batch(usual_backend, [60, 60], [32, 32])
    batch.query.zero_()
    for row in batch.table:
        batch.pools[1, row[:2]] = torch.eye(32).to(batch.query).view(2, 16, 1, 32)
    with same_draws(usual_backend.device):
        weights = batch.attend(mask_mod=None, dropout_p=0.5)[0][:120]
    assert weights.unique().tolist() == [0, 2 / 32] and 0.47 < (weights == 0).float().mean() < 0.53
    batch.query.requires_grad_()
    assert torch.equal(batch.attend(mask_mod=None, dropout_p=0.5)[0][:120], weights)


# ---- Cost


@pytest.mark.parametrize(
    ("page_size", "junk", "in_place"),
    [(128, 0, [True, True]), (128, math.nan, [True, False, False]), (16, 0, [False, False])],
)
def test_layers_share_a_plan_and_a_cpu_reads_large_pages_in_place(page_size, junk, in_place):
    """The reference multiplies whole tiles, so junk spoils its first try."""
    batch = Batch(CPU, page_size=page_size, junk=junk)
    options = {"return_lse": True, "kernel_options": {"BACKEND": "REFERENCE"}}
    plan = VarlenPlan(batch.cu_seqlens_q, block_table=batch.table, seqused_k=batch.seqused_k, mask_mod=masks.causal)
    with keys_given_to_kernels() as given:
        batch.check(plan.attend(batch.query, *batch.pools, **options))
        batch.query = -batch.query
        with (
            mock.patch.object(layouts, "create_block_mask", side_effect=AssertionError("a second mask")),
            mock.patch.object(packed_call, "suits_a_mask", side_effect=AssertionError("a second sort of the table")),
        ):
            batch.check(plan.attend(batch.query, *batch.pools, **options))
    assert [key.data_ptr() == batch.pools.data_ptr() for key in given] == in_place


@pytest.mark.parametrize("page_size", [1, 16, 48])
def test_a_cpu_reads_small_pages_in_place_where_they_lie_together(page_size):
    batch = Batch(CPU, [1, 70], [300, 170], page_size, junk=0)
    batch.pools = batch.pools[:, batch.table.flatten().clamp(0, batch.table.numel())]
    batch.table = torch.arange(batch.table.numel()).view(2, -1)
    with keys_given_to_kernels() as given:
        batch.check(batch.attend())
    assert [key.data_ptr() for key in given] == [batch.pools.data_ptr()]


@pytest.mark.parametrize("page_size", [16, 128])
def test_the_size_of_the_pool_costs_nothing(page_size):
    """A pool of 2**40 pages takes no memory, since they are all the same one."""
    batch = Batch(CPU, [1, 3], [page_size, 5], page_size)
    page = batch.keys[0]
    batch.keys[1], batch.table = page[:, :5], torch.tensor([[2**39], [7]])
    batch.check(batch.attend(page[:, None].expand(2, 2**40, -1, -1, -1)))


def test_a_pool_far_larger_than_its_sequences_is_gathered():
    batch = Batch(CPU, [1, 3], [9, 5], junk=0)
    with keys_given_to_kernels() as given:
        batch.check(batch.attend(torch.cat([batch.pools] * 20, 1)))
    assert [key.shape[2] for key in given] == [14]


def test_single_tokens_do_not_pay_for_each_others_keys():
    batch = Batch(CPU, [1] * 20, [256] * 20)
    with mock.patch.object(layouts, "flex_attention", wraps=pliant.flex_attention) as attend:
        batch.check(batch.attend())
    mask = attend.call_args.args[4]
    assert mask.to_dense()[:, 0].sum() * math.prod(mask.BLOCK_SIZE) == 20 * 256


# ---- Graphs


class Shapes(TorchDispatchMode):
    """Lists the shape of each result, and refuses to read a value."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output} & set(func.tags) and func is not torch.ops.aten.nonzero.default
        result = func(*args, **kwargs or {})
        self.seen.append((func, getattr(result, "shape", None)))
        return result


REPLAYS = [([1, 40, 0, 4], [300, 170, 50, 33]), ([17, 17, 1, 17], [17, 200, 290, 128]), ([0, 0, 0, 0], [0, 5, 0, 0])]


@pytest.mark.usefixtures("fixed_shapes")
@pytest.mark.parametrize(
    ("replays", "tokens"), [(REPLAYS, 52), ([([1, 1, 1], [9, 300, 1]), ([0, 3, 0], [0, 130, 7])], 3)]
)
def test_where_values_cannot_be_read_no_shape_depends_on_them(replays, tokens):
    runs = []
    for counts, lengths in replays:
        batch = Batch(CPU, counts, lengths, tokens=tokens)
        with Shapes() as shapes:
            got = batch.attend()
        batch.check(got)
        runs.append(shapes.seen)
    assert all(run == runs[0] for run in runs)


def test_a_cuda_graph_replays_with_other_lengths(gpu_backend):
    if gpu_backend.name == "REFERENCE":
        pytest.skip("the reference reads the mask on the host")
    captured, graph = Batch(gpu_backend, *REPLAYS[0], tokens=52), torch.cuda.CUDAGraph()
    captured.attend()
    with torch.cuda.graph(graph):
        got = captured.attend()
    for counts, lengths in REPLAYS:
        batch = Batch(gpu_backend, counts, lengths, tokens=52)
        for old, new in zip(captured.tensors, batch.tensors, strict=True):
            old.copy_(new)
        graph.replay()
        batch.check(got)


def test_a_paged_call_compiles_whole(usual_backend):
    def attend(query, key, value, edges, table, lengths):
        options = {"mask_mod": masks.causal, "return_lse": True}
        return varlen_attention(query, key, value, edges, block_table=table, seqused_k=lengths, **options)

    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    for counts, lengths in REPLAYS[:2]:
        batch = Batch(usual_backend, counts, lengths, tokens=52)
        batch.check(compiled(*batch.tensors))


# ---- Bad input


@pytest.mark.parametrize("page_size", [16, 128])
@pytest.mark.parametrize("page", [-1, 999, 2**32])
def test_a_page_out_of_range_matters_only_where_it_is_visible(usual_backend, page, page_size):
    batch, window = Batch(usual_backend, page_size=page_size), masks.window(170)
    batch.table = batch.table.long()
    batch.table[0, 0] = batch.table[2, 0] = page  # the third sequence has no query
    batch.check(batch.attend(mask_mod=window), mask_mod=window)
    if usual_backend.device == "cpu":
        with pytest.raises(IndexError, match=rf"block_table\[0, 0\] is {page}, and the pool has"):
            batch.attend()
    else:
        assert batch.attend()[0].isnan().flatten(1).any(1).nonzero().tolist() == [[0]]


@pytest.mark.usefixtures("fixed_shapes")
def test_an_unread_length_past_the_table_is_an_index_out_of_range():
    batch = Batch(CPU)
    batch.seqused_k[0] = 305
    with pytest.raises(IndexError):
        batch.attend()


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda x: {"seqused_k": None}, ValueError, "seqused_k gives"),
        (lambda x: {"cu_seqlens_k": x.cu_seqlens_q}, ValueError, "cu_seqlens_k must be None"),
        (lambda x: {"block_table": None}, ValueError, "either cu_seqlens_k, or block_table"),
        (lambda x: {"block_table": x.table[1:]}, ValueError, "block_table must have an entry for each of the 6"),
        (lambda x: {"block_table": x.table.float()}, ValueError, r"block_table must be \[sequences, pages\] of int"),
        (lambda x: {"seqused_k": LENGTHS}, TypeError, "seqused_k must be a tensor"),
        (lambda x: {"seqused_k": x.seqused_k + 5}, ValueError, "from 0 to a sequence's 304 slots"),
        (lambda x: {"seqused_k": x.seqused_k - 1}, ValueError, "seqused_k must be from 0"),
        (lambda x: {"pools": x.pools[:, 0]}, ValueError, r"\[pages, page size, heads, head size\]"),
        (lambda x: {"pools": (x.pools[0], x.pools[1, 1:])}, ValueError, "key and value both"),
        (lambda x: {"pools": x.pools[:, :0]}, ValueError, "at least one page"),
        (lambda x: {"score_mod": 3}, TypeError, "score_mod must be a function"),
    ],
)
def test_bad_arguments_are_named(change, error, cause):
    batch = Batch(CPU)
    with pytest.raises(error, match=cause):
        batch.attend(**change(batch))
