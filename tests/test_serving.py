"""The paged cache, packed sequences and merging."""

import contextlib
import itertools
import math

import pytest
import torch
from conftest import NEEDS_GPU, Backend
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from oracle import assert_accurate, dense_attention
from torch.nn.attention.experimental._paged_attention import PagedAttention

import pliant
from pliant import masks, scores
from pliant.serving import OutOfPagesError, PagedCache, Step, merge, varlen_attention

CPU = Backend("AUTO", "cpu", (torch.float32,))
HEADS, KV_HEADS, WIDTH = 4, 2, 32


def assert_matches(got, q, k, v, score_mod=None, mask_mod=masks.causal, b=0):
    """For one sequence, whose queries are its last tokens."""
    start = k.shape[2] - q.shape[2]
    mods = (
        score_mod and (lambda s, _, h, i, j: score_mod(s, b, h, i + start, j)),
        lambda _, h, i, j: mask_mod(b, h, i + start, j),
    )
    exact, plain = (dense_attention(*(x.to(dtype) for x in (q, k, v)), *mods)[0] for dtype in (torch.float64, q.dtype))
    assert_accurate("out", got, exact, plain, q.dtype)


class Server:
    """A cache, beside a plain copy of each sequence."""

    def __init__(self, backend, pages, page_size=16):
        self.backend, self.history = backend, {}
        shape = {"kv_heads": KV_HEADS, "head_size": WIDTH, "layers": 2}
        self.cache = PagedCache(
            pages, page_size, max_length=500, **shape, dtype=backend.dtypes[0], device=backend.device
        )

    def start(self, *names):
        for name in names:
            self.cache.reserve(name)
            self.history[name] = self.backend.randn(2, 1, KV_HEADS, 0, WIDTH)

    def fork(self, parent, child):
        self.cache.fork(parent, child)
        self.history[child] = self.history[parent]

    def inputs(self, tokens, rows, width):
        """Their padding is NaN."""
        tensors = self.backend.inputs(rows, HEADS, width, width=WIDTH, kv_heads=KV_HEADS)
        for x, (row, count) in itertools.product(tensors[1:], enumerate([*tokens.values(), *[0] * rows][:rows])):
            x[row, :, count:] = math.nan
        return tensors

    def run(self, score_mod=None, mask_mod=masks.causal, **tokens):
        step = Step(self.cache, len(tokens) + 1, max(tokens.values()))
        q, k, v = self.inputs(tokens, *step.positions.shape)
        step.plan(tokens)
        step.append(k, v, 1)
        out = step.attend(q, step.block_mask(mask_mod), 1, score_mod=score_mod, kernel_options=self.backend.options)
        self.check(tokens, step, out, q, k, v, score_mod, mask_mod)

    def check(self, tokens, step, out, q, k, v, *mods):
        for row, (name, count) in enumerate(tokens.items()):
            new = torch.stack([k, v])[:, row, None, :, :count]
            keys, values = self.history[name] = torch.cat([self.history[name], new], 3)
            assert step.positions[row, :count].tolist() == list(range(keys.shape[2] - count, keys.shape[2]))
            assert_matches(out[row, None, :, :count], q[row, None, :, :count], keys, values, *mods, b=row)
            assert not out[row, :, count:].any()
        assert not out[len(tokens) :].any()


def test_sequences_join_fork_and_leave(backend, page_size=16):
    server = Server(backend, 5 + 800 // page_size, page_size)
    server.start("a", "b")
    server.run(a=300, b=47)
    server.fork("a", "c")
    server.run(b=1, c=1, a=1)
    server.cache.free("a")
    server.start("d")
    server.run(d=140, c=20, b=1)
    server.run(c=1, d=1)


@pytest.mark.parametrize("page_size", [48, 256])
def test_pages_may_have_any_size(page_size):
    test_sequences_join_fork_and_leave(CPU, page_size)


def test_mods_see_positions_in_the_sequence(backend):
    server, reach = Server(backend, 40), torch.tensor([150, 9, 0], device=backend.device)
    mods = scores.alibi(HEADS), lambda b, h, q, kv: (kv <= q) & (q - kv <= reach[b])
    server.start("a", "b")
    for tokens in {"a": 130, "b": 200}, {"b": 140, "a": 3}, {"a": 1, "b": 1}:
        server.run(*mods, **tokens)


def test_a_scattered_pool_holds_no_trace_of_earlier_nan(backend):
    server = Server(backend, 19)
    step, junk = Step(server.cache, 1, 16), backend.randn(1, KV_HEADS, 16, WIDTH) * math.nan
    for name in range(19):
        server.cache.reserve(name)
        step.plan({name: 16})
        step.append(junk, junk, 1)
    for name in range(19):
        server.cache.free(name)
    server.start(*"abcdef")
    for count in 13, 17, 1, 5:
        server.run(**dict.fromkeys("abcdef", count))
    assert server.cache.free_pages == 1


@pytest.mark.parametrize("junk", [math.nan, -math.inf])
def test_one_sequence_cannot_spoil_its_neighbours(backend, junk):
    """The pool is one tile, so the two share it."""
    server = Server(backend, 8)
    server.start("sound", "spoilt")
    for count in 65, 1:
        step, tokens = Step(server.cache, 2, count), {"sound": count, "spoilt": min(count, 40)}
        q, k, v = server.inputs(tokens, 2, count)
        k[1, 0, 3:4], v[1, 1, 5:6, 7] = junk, junk
        step.plan(tokens)
        step.append(k, v, 1)
        out = step.attend(q, step.block_mask(), 1, kernel_options=backend.options)
        server.check({"sound": count}, step, out[:1], q, k, v)
        assert out[1, 2:, : tokens["spoilt"]].isnan().any(-1).tolist() == [([False] * 5 + [True] * 35)[-count:]] * 2


def test_nor_with_values_of_another_size(device):
    cache = PagedCache(2, 16, max_length=16, kv_heads=1, head_size=16, value_size=24, device=device)
    cache.reserve("sound"), cache.reserve("spoilt")
    step, (q, k), v = (
        Step(cache, 2),
        torch.randn(2, 2, 1, 1, 16, device=device),
        torch.randn(2, 1, 1, 24, device=device),
    )
    v[1, ..., 20] = math.inf
    step.plan({"sound": 1, "spoilt": 1})
    step.append(k, v)
    out = step.attend(q, step.block_mask())
    torch.testing.assert_close(out[0], v[0])
    assert out[1].isnan().all()


def test_a_batch_that_grows_in_turn_keeps_its_tiles_to_itself():
    server = Server(CPU, 64)
    server.start(*"abcd")
    step = Step(server.cache, 4, 16)
    for _ in range(16):
        step.plan(dict.fromkeys("abcd", 16))
    assert step.block_mask().to_dense().sum(-1).flatten().tolist() == [256 // 128] * 4


def test_decoding_asks_the_mask_only_about_the_last_tile():
    server = Server(CPU, 64)
    server.start("a")
    server.run(a=300)
    step = Step(server.cache, 1)
    step.plan({"a": 1})
    mask = step.block_mask()
    assert (mask.full_kv_num_blocks.item(), mask.kv_num_blocks.item()) == (2, 1)


def test_forks_share_their_filled_pages():
    server = Server(CPU, 10)
    server.start("a")
    server.run(a=40)
    server.fork("a", "b")
    assert server.cache.free_pages == 10 - 3 - 1
    server.cache.free("a")
    assert server.cache.free_pages == 10 - 3
    server.run(b=1)
    server.cache.free("b")
    assert server.cache.free_pages == 10


def test_running_out_of_pages_changes_nothing():
    server = Server(CPU, 4)
    cache = server.cache
    server.start("a", "b")
    server.run(a=32, b=16)
    for attempt in lambda: server.run(a=1, b=1), lambda: cache.reserve("c", 17):
        with pytest.raises(OutOfPagesError, match="needs 2 more pages, and 1 of 4"):
            attempt()
    assert (cache.free_pages, cache.length("a"), cache.length("b")) == (1, 32, 16)
    server.run(b=1)
    with pytest.raises(OutOfPagesError):
        cache.fork("b", "c")
    with pytest.raises(KeyError, match="no sequence 'c'"):
        cache.length("c")
    cache.free("b")
    assert cache.free_pages == 2
    server.run(a=1)


def test_misuse_is_named():
    server = Server(CPU, 64)
    server.start("a", "b")
    step, (q, k, v) = Step(server.cache, 1), server.inputs({"a": 1}, 1, 1)
    step.plan({"a": 1})
    stale = step.block_mask()
    step.plan({"a": 1})
    for attempt, cause in [
        (lambda: step.attend(q, stale), "since its last `plan`"),
        (lambda: step.attend(q, None), "this step's `block_mask`"),
        (lambda: step.append(q, v), "key must be"),
        (lambda: step.plan({"a": 2}), "0 to 1 tokens"),
        (lambda: step.plan({"a": 1, "b": 1}), "1 rows"),
        (lambda: server.cache.reserve("a", 501), "max_length=500"),
        (lambda: server.cache.fork("a", "b"), "exists already"),
        (lambda: Server(CPU, 4, 8), "at least 16"),
    ]:
        with pytest.raises(ValueError, match=cause):
            attempt()
    server.cache.free("a")
    with pytest.raises(RuntimeError, match="after the cache's `free`"):
        step.append(k, v)


@pytest.mark.parametrize("page_size", [pytest.param(16, marks=NEEDS_GPU)])
def test_a_decoding_step_replays_in_a_cuda_graph(page_size):
    server = Server(Backend("AUTO", "cuda", (torch.bfloat16,)), 1280 // page_size, page_size)
    server.start("a", "b", "c")
    server.run(a=126, b=255, c=3)
    step, tensors, alibi = Step(server.cache, 3), server.inputs({}, 3, 1), scores.alibi(HEADS)

    def decode():
        step.append(*tensors[1:], 1)
        return step.attend(tensors[0], step.block_mask(), 1, score_mod=alibi)

    step.plan({})
    decode()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode()
    for names in "ab", "ba", "cab", "a", "bc":
        tokens = dict.fromkeys(names, 1)
        step.plan(tokens)
        torch._foreach_copy_(tensors, server.inputs(tokens, 3, 1))
        graph.replay()
        server.check(tokens, step, out, *tensors, alibi)


def test_pytorchs_paged_attention(backend):
    paged, rows = PagedAttention(24, 32, 2, backend.device), torch.arange(2, device=backend.device)
    for length, row in itertools.product((32, 100, 200), rows):
        paged.reserve(row, torch.tensor(length, device=backend.device))
    q, k, v = backend.inputs(2, 2, 200)
    pools = k.new_zeros(2, 1, 2, 24 * 32, 64)
    paged.assign(rows, torch.arange(200, device=backend.device).expand(2, -1), k, v, *pools)
    logical = pliant.create_block_mask(masks.causal, 2, None, 200, 200, backend.device, 32)
    mask = paged.convert_logical_block_mask(logical)
    out = pliant.flex_attention(q, *pools, paged.get_score_mod(scores.alibi(2)), mask, kernel_options=backend.options)
    assert_matches(out, q, k, v, scores.alibi(2))


def test_packed_sequences_match_separate_calls(backend):
    q_edges, kv_edges = [0, 150, 150, 151, 200], [0, 150, 160, 300, 340]
    packed = [
        backend.randn(*shape, WIDTH).requires_grad_() for shape in ((210, HEADS), (345, KV_HEADS), (345, KV_HEADS))
    ]
    score_mod = lambda s, b, h, q, kv: s + (q - 2 * kv).abs() * b / 64
    edges = [torch.tensor(x, dtype=torch.int32, device=backend.device) for x in (q_edges, kv_edges)]
    out = varlen_attention(*packed, *edges, mask_mod=masks.causal, score_mod=score_mod, kernel_options=backend.options)
    assert out.shape == (210, HEADS, WIDTH) and not out[200:].any()
    for b in 0, 2, 3:
        spans = q_edges, q_edges, kv_edges, kv_edges
        parts = [x[at[b] : at[b + 1]].transpose(0, 1)[None] for x, at in zip((out, *packed), spans, strict=True)]
        assert_matches(*parts, score_mod, b=b)
    grad_value = torch.autograd.grad(out[150].sum(), packed[2])[0]
    assert grad_value.flatten(1).any(1).nonzero()[:, 0].tolist() == list(range(160, 300))


@pytest.mark.parametrize("edges", [[1, 8], [0, 9], [0, 5, 3], [0.0, 8.0], [0]])
def test_bad_cu_seqlens_are_named(edges):
    tokens, edges = torch.zeros(8, 1, 16), torch.tensor(edges)
    with pytest.raises(ValueError, match="cu_seqlens_q must"):
        varlen_attention(tokens, tokens, tokens, edges, edges)


def test_merged_parts_equal_the_whole_in_value_and_gradient():
    q, k, v = (x.requires_grad_() for x in CPU.inputs(1, 2, 12, dtype=torch.float64))
    visible = torch.ones(12, 12, dtype=torch.bool).tril(-1)  # the first query sees nothing, and others only some parts
    parts = [dense_attention(q, k[:, :, x], v[:, :, x], visible=visible[:, x])[:2] for x in torch.arange(12).split(5)]
    results = []
    for out, lse in merge(*zip(*parts, strict=True)), dense_attention(q, k, v, visible=visible)[:2]:
        results.append([out, lse, *torch.autograd.grad(out.square().sum() + lse.exp().sum(), (q, k, v))])
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="an lse for each output"):
        merge([parts[0][0]], [])


def test_a_step_takes_sinks(usual_backend):
    server, sinks = Server(usual_backend, 8), usual_backend.randn(HEADS)
    server.start("a")
    step, (q, k, v) = Step(server.cache, 1, 20), server.inputs({"a": 20}, 1, 20)
    step.plan({"a": 20})
    step.append(k, v)
    exact, plain = (
        dense_attention(*x, None, masks.causal, sinks=sinks)[0] for x in ([y.double() for y in (q, k, v)], (q, k, v))
    )
    assert_accurate("out", step.attend(q, step.block_mask(), sinks=sinks), exact, plain, q.dtype)


def test_an_accepted_path_follows_its_context(usual_backend):
    server = Server(usual_backend, 8)
    server.start("a")
    server.run(a=40)
    server.fork("a", "b")
    server.cache.truncate("a", 13, keep=torch.tensor([15, 16, 39]))
    server.history["a"] = server.history["a"][:, :, :, [*range(13), 15, 16, 39]]
    server.run(a=3, b=3)


@pytest.mark.parametrize(("length", "keep"), [(-1, ()), (21, ()), (5, [4]), (5, [7, 7]), (5, [20])])
def test_a_truncation_out_of_range_is_refused(length, keep):
    server = Server(CPU, 8)
    server.start("a")
    server.run(a=20)
    with pytest.raises(ValueError, match="has 20 tokens"):
        server.cache.truncate("a", length, keep)
    server.run(a=1)


class CacheBesideLists(RuleBasedStateMachine):
    """Each token holds a number of its own, and a list for each sequence says which. Pages often run out."""

    def __init__(self):
        super().__init__()
        self.cache = PagedCache(7, 16, max_length=200, kv_heads=1, head_size=1, dtype=torch.float32)
        self.lists, self.numbers = {}, itertools.count(1)

    @rule(name=st.sampled_from("abc"), count=st.integers(1, 40))
    def append(self, name, count):
        self.cache.reserve(name)
        self.lists.setdefault(name, [])
        step, numbers = Step(self.cache, 1, count), list(itertools.islice(self.numbers, count))
        with contextlib.suppress(OutOfPagesError):
            step.plan({name: count})
            tokens = torch.tensor(numbers).float().view(1, 1, -1, 1)
            step.append(tokens, -tokens)
            self.lists[name] += numbers

    @rule(parent=st.sampled_from("abc"), child=st.sampled_from("abc"))
    def fork(self, parent, child):
        if parent in self.lists and child not in self.lists:
            with contextlib.suppress(OutOfPagesError):
                self.cache.fork(parent, child)
                self.lists[child] = list(self.lists[parent])

    @rule(name=st.sampled_from("abc"), length=st.integers(0, 112), gaps=st.sets(st.integers(0, 40)))
    def truncate(self, name, length, gaps):
        if name in self.lists:
            tokens = self.lists[name]
            length %= len(tokens) + 1
            keep = sorted(length + gap for gap in gaps if length + gap < len(tokens))
            with contextlib.suppress(OutOfPagesError):
                self.cache.truncate(name, length, keep)
                self.lists[name] = tokens[:length] + [tokens[position] for position in keep]

    @rule(name=st.sampled_from("abc"))
    def free(self, name):
        if self.lists.pop(name, None) is not None:
            self.cache.free(name)

    @invariant()
    def the_pool_holds_the_lists_and_otherwise_zeros(self):
        expected, used = torch.zeros(8, 16), set()
        for name, tokens in self.lists.items():
            pages = list(self.cache._sequences[name].pages)
            assert self.cache.length(name) == len(tokens)
            assert self.cache._keys[0, 0, pages].flatten()[: len(tokens)].tolist() == tokens
            expected[pages] = torch.tensor(tokens + [0] * (-len(tokens) % 16)).float().view(-1, 16)
            used.update(pages)
        assert self.cache.free_pages == 7 - len(used)
        assert torch.equal(self.cache._keys.view(8, 16), expected) and torch.equal(
            self.cache._values.view(8, 16), -expected
        )


test_the_cache_beside_lists = CacheBesideLists.TestCase
test_the_cache_beside_lists.settings = settings(max_examples=40, deadline=None, derandomize=True, database=None)
