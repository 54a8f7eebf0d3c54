"""Packed steps, trees of draft tokens, and latent and float8 caches."""

import importlib
import math
from pathlib import Path

import pytest
import torch
from conftest import NEEDS_GPU, Backend
from test_serving import CPU, HEADS, KV_HEADS, WIDTH, assert_matches
from test_serving_packed import fixed_shapes, keys_given_to_kernels, slanted  # noqa: F401

from pliant import masks
from pliant.serving import OutOfPagesError, PagedCache, Step

FLOAT8 = {"dtype": torch.float8_e4m3fn, "key_scale": torch.tensor([[9.0, 9.0], [0.03, 0.2]])}
KINDS = {
    "plain": {},
    "latent": {"latent": True, "value_size": 16},
    "float8": FLOAT8 | {"value_scale": 0.05},
    "float8 latent": FLOAT8 | {"latent": True, "value_size": 16},
    "unscaled float8": {"dtype": torch.float8_e5m2},
}


class Server:
    """A cache of any kind, beside the real numbers that its second layer should hold. Tokens are given packed."""

    def __init__(self, backend, kind="plain", pages=40):
        self.backend, self.options = backend, {"dtype": backend.dtypes[0]} | KINDS[kind]
        shape = {"max_length": 400, "kv_heads": KV_HEADS, "head_size": WIDTH, "layers": 2}
        self.cache, self.history = PagedCache(pages, 16, **shape, **self.options, device=backend.device), {}
        for name in "abc":
            self.cache.reserve(name)
            self.history[name] = backend.randn(2, 0, KV_HEADS, WIDTH).double()

    def inputs(self, counts, tokens):
        tensors = [self.backend.randn(tokens, heads, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS)]
        for x in tensors:
            x[sum(counts.values()) :] = math.nan
        return tensors

    def layer(self, step, q, k, v, score_mod=None, **mask):
        step.append(k, None if "latent" in self.options else v, 1)
        return step.attend(q, step.block_mask(**mask), 1, score_mod=score_mod, kernel_options=self.backend.options)

    def run(self, counts, step=None, score_mod=None, expected=masks.causal, **mask):
        step = step or Step(self.cache, len(counts) + 1, sum(counts.values()) + 3, packed=True)
        tensors = self.inputs(counts, len(step.positions))
        step.plan(counts)
        self.check(counts, step.positions, self.layer(step, *tensors, score_mod, **mask), *tensors, score_mod, expected)

    def real(self, x, scale_name):
        scale = torch.as_tensor(self.options.get(scale_name, 1.0), device=x.device).expand(2, KV_HEADS)[1, :, None]
        return (x / scale).to(self.options["dtype"]).double() * scale

    def check(self, counts, positions, out, q, k, v, *mods):
        sizes = [*counts.values(), len(q) - sum(counts.values())]
        k = self.real(k, "key_scale")
        new = torch.stack([k, k if "latent" in self.options else self.real(v, "value_scale")]).split(sizes, 1)
        positions, outs, queries = (x.split(sizes) for x in (positions, out, q))
        for b, name in enumerate(counts):
            before = self.history[name].shape[1]
            keys, values = self.history[name] = torch.cat([self.history[name], new[b]], 1)
            assert positions[b].tolist() == list(range(before, len(keys)))
            parts = outs[b], queries[b], keys, values[..., : self.options.get("value_size")]
            if counts[name]:
                assert_matches(*(x.transpose(0, 1)[None] for x in parts), *mods, b=b)
        assert not outs[-1].any() and not positions[-1].any()


def test_a_packed_step_mixes_chunks_and_single_tokens(backend):
    server = Server(backend)
    server.run({"a": 200, "b": 17}, score_mod=slanted)
    server.run({"b": 1, "a": 0, "c": 70}, score_mod=slanted)
    server.run({"c": 1, "a": 1, "b": 1}, score_mod=slanted)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_cache_forks_truncates_and_frees(usual_backend, kind):
    server = Server(usual_backend, kind)
    server.run({"a": 150, "b": 20})
    server.cache.free("c")
    server.cache.fork("a", "c")
    server.cache.truncate("a", 100, keep=[103, 149])
    server.history |= {"c": server.history["a"], "a": server.history["a"][:, [*range(100), 103, 149]]}
    server.run({"c": 2, "a": 1, "b": 30}, score_mod=slanted)
    server.run({})


@pytest.mark.parametrize("kind", ["latent", "float8"])
def test_a_rectangular_step_takes_each_kind(usual_backend, kind):
    server, counts = Server(usual_backend, kind), {"a": 5, "b": 2}
    server.run({"a": 140})
    step, tensors = Step(server.cache, 2, 5), server.inputs(counts, 10)
    step.plan(counts)
    out = server.layer(step, *(x.unflatten(0, (2, 5)).transpose(1, 2) for x in tensors))
    server.check(counts, step.positions.flatten(), out.transpose(1, 2).flatten(0, 1), *tensors)


def attend_to_picks(server, counts, block_size, packed):
    """Each token lists five blocks for each head of keys, some of them negative, repeated or past its sequence."""
    step = Step(server.cache, len(counts), 10 if packed else 5, packed=packed)
    step.plan(counts)
    q, k, v = server.inputs(counts, 10)
    picks = torch.randint(-2, 170 // block_size + 2, (10, KV_HEADS, 5), device=q.device, dtype=torch.int16)
    arrange = lambda x: x if packed else x.unflatten(0, (2, 5)).transpose(1, 2)
    step.append(arrange(k), None if "latent" in server.options else arrange(v), 1)
    mask = step.index_mask(arrange(picks), BLOCK_SIZE=block_size)
    out = step.attend(arrange(q), mask, 1, score_mod=slanted, kernel_options=server.backend.options)
    contexts = [server.history[name].shape[1] for name in counts]

    def is_visible(b, h, i, j):
        listed = picks[5 * b + i - torch.tensor(contexts, device=q.device)[b], h // (HEADS // KV_HEADS)]
        return (listed == j[..., None] // block_size).any(-1) & (j <= i)

    out = out if packed else out.transpose(1, 2).flatten(0, 1)
    server.check(counts, step.positions.flatten(), out, q, k, v, slanted, is_visible)


@pytest.mark.parametrize(
    ("kind", "block_size", "packed"),
    [("plain", 24, True), ("latent", 1, False), ("plain", 8, False), ("float8", 3, True)],
)
def test_tokens_pick_their_keys_among_the_pages(usual_backend, kind, block_size, packed):
    server = Server(usual_backend._replace(name="AUTO"), kind)
    server.run({"a": 100, "b": 30})
    server.run({"b": 110, "a": 50})
    attend_to_picks(server, {"b": 5, "a": 2}, block_size, packed)


def test_picks_in_shapes_that_do_not_follow_the_lengths(fixed_shapes):
    server = Server(CPU, "float8")
    server.run({"a": 100, "b": 130})
    attend_to_picks(server, {"b": 5, "a": 2}, 16, True)


def test_bad_picks_are_named():
    step, picks = Step(Server(CPU).cache, 1, 3, packed=True), torch.zeros(3, 1, 2, dtype=torch.int32)
    step.plan({"a": 3})
    for arguments, error, message in [
        ({"indices": picks.float()}, TypeError, "integer dtype"),
        ({"indices": picks[None]}, ValueError, r"\[tokens, heads, count\]"),
        ({"indices": picks[:2]}, ValueError, r"indices must be .*\(3, 1, 2\)"),
        ({"indices": picks, "BLOCK_SIZE": 0}, ValueError, "BLOCK_SIZE must be positive"),
    ]:
        with pytest.raises(error, match=message):
            step.index_mask(**arguments)


def test_a_latent_cache_is_stored_once_and_read_in_place():
    server = Server(CPU, "latent")
    with keys_given_to_kernels() as given:
        server.run({"a": 20})
    assert len({x.untyped_storage().data_ptr() for x in (server.cache._keys, server.cache._values, *given)}) == 1


def test_a_float8_step_copies_only_its_tokens():
    server = Server(CPU, "float8")
    server.run({"a": 20, "b": 30})
    with keys_given_to_kernels() as given:
        server.run({"a": 1, "b": 0})
    assert given[0].shape[2] == 21


def test_a_scaled_float8_step_compiles_whole(usual_backend):
    server, counts = Server(usual_backend, "float8"), {"a": 3, "b": 1}
    server.run({"a": 40, "b": 20})
    step, tensors = Step(server.cache, 2, 6, packed=True), server.inputs(counts, 6)
    step.plan(counts)
    step.append(*tensors[1:], 1)
    attend = torch.compile(lambda q: step.attend(q, step.block_mask(), 1), fullgraph=True, backend="aot_eager")
    server.check(counts, step.positions, attend(tensors[0]), *tensors)


def test_float8_saturates(device):
    cache = PagedCache(
        1, 16, max_length=1, kv_heads=1, head_size=16, dtype=FLOAT8["dtype"], value_scale=0.5, device=device
    )
    cache.reserve("a")
    step, ones = Step(cache, 1, packed=True), torch.ones(1, 1, 16, device=device)
    step.plan({"a": 1})
    step.append(ones, -1000 * ones)
    assert torch.equal(step.attend(ones, step.block_mask()), -448 * 0.5 * ones)


@pytest.mark.parametrize("kind", ["latent", "float8", "float8 latent", "unscaled float8"])
def test_an_infinity_spoils_only_the_queries_that_see_it(usual_backend, kind):
    server, counts = Server(usual_backend, kind), {"a": 4, "b": 4, "c": 4}
    step, (q, k, v) = Step(server.cache, 3, 12, packed=True), server.inputs(counts, 12)
    k[6, :, 3] = v[6, :, 3] = math.inf
    step.plan(counts)
    is_nan = server.layer(step, q, k, v).isnan().flatten(1)
    assert is_nan[6:8].all() and not is_nan[:6].any() and not is_nan[8:].any()


def test_a_tree_of_drafts_follows_each_sequences_own_context(usual_backend):
    """The third sequence is a chunk of a prompt, and is longer than the tree."""
    server, parents = Server(usual_backend), [-1, 0, 0, 1, 2, 2]
    server.run({"a": 126, "b": 3, "c": 9})
    tree, seen = masks.tree(torch.tensor(parents, device=usual_backend.device)), torch.ones(3, 140, 140).tril().bool()
    for b, context in enumerate([126, 3]):
        nodes = seen[b, context : context + 6, context : context + 6].copy_(torch.eye(6))
        for node, parent in enumerate(parents[1:], 1):
            nodes[node] |= nodes[parent]
    expected = lambda b, h, q, kv: seen.to(q.device)[b, q, kv]
    server.run({"a": 6, "b": 4, "c": 20}, expected=expected, draft=lambda b, *at: (b == 2) | tree(b, *at))


PLANS = {"a": 40, "b": 1}, {"b": 17, "c": 17, "a": 1}, {}, {"c": 1}


@pytest.mark.usefixtures("fixed_shapes")
@pytest.mark.parametrize("kind", ["plain", "float8"])
def test_where_values_cannot_be_read_a_plan_refills_the_same_memory(kind):
    server, places = Server(CPU, kind), set()
    step, earlier = Step(server.cache, 3, 41, packed=True), []
    for counts in PLANS:
        with torch.inference_mode(len(earlier) % 2 == 0):
            server.run(counts, step)
        tensors = [x for x in torch.utils._pytree.tree_leaves(step._planned) if isinstance(x, torch.Tensor)]
        places.add(tuple((x.data_ptr(), x.shape) for x in tensors))
        earlier.append(step.block_mask())
    assert len(places) == 1
    with pytest.raises(ValueError, match="since its last `plan`"):
        step.attend(server.inputs({}, 41)[0], earlier[-2])


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=NEEDS_GPU) for kind in ("plain", "latent", "float8")])
def test_a_packed_step_replays_in_a_cuda_graph(kind):
    server, graph = Server(Backend("AUTO", "cuda", (torch.bfloat16,)), kind), torch.cuda.CUDAGraph()
    step, tensors = Step(server.cache, 3, 41, packed=True), server.inputs({}, 41)
    step.plan({})
    server.layer(step, *tensors)
    with torch.cuda.graph(graph):
        out = server.layer(step, *tensors)
    for counts in PLANS:
        step.plan(counts)
        torch._foreach_copy_(tensors, server.inputs(counts, 41))
        graph.replay()
        server.check(counts, step.positions, out, *tensors)


def test_a_refused_plan_changes_nothing():
    server = Server(CPU, pages=2)
    step = Step(server.cache, 2, 40, packed=True)
    with pytest.raises(ValueError, match="0 to 40 tokens in all"):
        step.plan({"a": 21, "b": 20})
    with pytest.raises(OutOfPagesError):
        step.plan({"a": 17, "b": 1})
    server.run({"a": 16, "b": 16}, step)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"latent": True}, "value_size below head_size=32"),
        (KINDS["float8 latent"] | {"value_scale": 1.0}, "latent cache takes no value_scale"),
        ({"key_scale": 2.0}, "need a float8 dtype"),
        (FLOAT8 | {"value_scale": torch.ones(3)}, r"value_scale must broadcast to \[layers, kv_heads\]"),
        (FLOAT8 | {"key_scale": 0.0}, "key_scale must be positive"),
    ],
)
def test_a_bad_cache_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        PagedCache(4, 16, max_length=64, kv_heads=KV_HEADS, head_size=WIDTH, layers=2, **options)


@pytest.mark.parametrize("kind", ["plain", "latent"])
def test_bad_tokens_are_named(kind):
    server = Server(CPU, kind)
    step, (_, k, v) = Step(server.cache, 1, 2, packed=True), server.inputs({}, 2)
    step.plan({"a": 1})
    with pytest.raises(ValueError, match="value must be None for a latent cache"):
        step.append(k, v if kind == "latent" else None)
    with pytest.raises(ValueError, match=r"key must be \[tokens, heads, head size\], \(2, 2, 32\)"):
        step.append(k[:1], None if kind == "latent" else v)


def test_the_benchmarks_mixed_step_agrees_with_contiguous_calls(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    paged = importlib.import_module("paged")
    monkeypatch.setattr(paged, "LAYERS", 1)
    calls = paged.mixed_calls([(3, 1, 64), (2, 20, 160)], torch.randn)
    for name in "Step", "VarlenPlan":
        torch.testing.assert_close(calls[name]()[0], paged.packed(calls["contiguous"]()[0]))
