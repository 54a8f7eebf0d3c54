"""`dropout_p`. Patterns are read from outputs alone, and `check` holds every back end to the reference's pattern."""

import functools
import math

import pytest
import torch
from compiled import outcome
from conftest import NEEDS_GPU, Backend
from oracle import check, dropout_pattern, same_draws
from torch.utils import checkpoint

import pliant
from pliant.errors import FallbackWarning

REFERENCE = Backend("REFERENCE", "cpu", (torch.float64,))

causal = lambda b, h, i, j: i >= j
ragged = lambda b, h, i, j: (i + 40 * b >= j) & (i % 50 != 7)  # some rows see nothing
relative = lambda s, b, h, i, j, table: s + table[h, (i - j).clamp(-20, 20) + 20]


def dropping(backend, dropout_p=0.3, **options):
    return functools.partial(pliant.flex_attention, kernel_options=backend.options, dropout_p=dropout_p, **options)


def leaves(backend, **shape):
    return [x.requires_grad_() for x in backend.inputs(**shape)]


def assert_share(events, chance, name=""):
    """Within five standard deviations, were they independent."""
    share, deviation = events.double().mean().item(), math.sqrt(chance * (1 - chance) / events.numel())
    assert abs(share - chance) < 5 * deviation, f"{name}: {share}, and not {chance}"


def assert_same_draws(candidate, model, *arguments):
    with same_draws(arguments[0].device.type):
        got = outcome(candidate, *arguments)
    roundoff = max(2 * torch.finfo(arguments[0].dtype).eps, 1e-5)
    for xs, ys in zip(got, outcome(model, *arguments), strict=True):
        for x, y in zip(xs, ys, strict=True):
            torch.testing.assert_close(x, y, rtol=0, atol=roundoff * y.abs().max().item())


# ---- The pattern


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_the_rate_and_independence(backend, rate):
    kept = dropout_pattern(backend, rate, 2, 2, 256, 128)
    assert_share(kept, 1 - rate)
    for shift in (0, 1), (1, 0), (1, 1), (0, 8), (8, 0), (8, 8), (8, -8), (0, 16), (16, 0), (0, 64), (128, 0):
        pairs = kept == kept.roll(shift, (2, 3))
        axis = 2 if shift[0] else 3
        disjoint = torch.arange(kept.shape[axis], device=kept.device) // shift[axis - 2] % 2 == 1
        assert_share(pairs.movedim(axis, 0)[disjoint], rate**2 + (1 - rate) ** 2, shift)
    dropping(backend)(*backend.inputs())
    pairs = {
        "batch entries": kept[0] == kept[1],
        "heads": kept[:, 0] == kept[:, 1],
        "calls": kept == dropout_pattern(backend, rate, 2, 2, 256, 128),
    }
    for name, agree in pairs.items():
        assert_share(agree, rate**2 + (1 - rate) ** 2, name)


@pytest.mark.parametrize(("q_len", "kv_len"), [(300, 333), (1, 700), (11, 200)])
def test_one_pattern_on_every_back_end(backend, q_len, kv_len):
    names = "REFERENCE", backend.name, "AUTO"  # the last one decodes, if the queries are few
    expected, *others = (dropout_pattern(backend._replace(name=name), 0.3, 2, 2, q_len, kv_len) for name in names)
    assert all(torch.equal(x, expected) for x in others)


def test_the_pattern_is_philox(monkeypatch):
    """The published result of seven rounds on a zero counter and key is (0x257a3673, 0xcd26be2a)."""
    monkeypatch.setattr(torch, "randint", lambda low, high, shape, **like: torch.zeros(shape, **like))
    for (i, j), word in {(0, 0): 0x257A3673, (8, 0): 0xCD26BE2A, (0, 8): 0x3673257A, (8, 8): 0xBE2ACD26}.items():
        kept = [dropout_pattern(REFERENCE, 1 - limit / 2**32, 1, 1, 9, 9)[0, 0, i, j] for limit in (word, word + 1)]
        assert kept == [False, True]


# ---- Values


@pytest.mark.parametrize("width", [64, 128, 256])
def test_head_sizes(backend, width):
    check(backend, *backend.inputs(q_len=389, width=width), None, causal, dropout_p=0.1)


def test_with_everything(backend):
    q, k, v = backend.inputs(2, 4, 277, 333, kv_heads=2)
    table, sinks = backend.randn(4, 41, dtype=torch.float32), backend.randn(4, dtype=torch.float32)
    check(backend, q, k, v, relative, ragged, trained=[table], block_size=48, use_lse=True, sinks=sinks, dropout_p=0.4)


@pytest.mark.parametrize("q_len", [1, 13])
def test_decoding(backend, q_len):
    q, k, v = backend.inputs(2, 8, q_len, 2500, kv_heads=2)
    check(backend.decoder, q, k[:1], v[:1], dropout_p=0.2)


def test_an_uncompiled_mod():
    with pytest.warns(FallbackWarning):
        check(
            REFERENCE, *REFERENCE.inputs(q_len=40), lambda s, *_: torch.polygamma(2, s * s + 2), causal, dropout_p=0.3
        )


def test_a_rate_of_one_leaves_only_the_statistics(backend):
    inputs, request = leaves(backend), pliant.AuxRequest(lse=True, max_scores=True)
    out, aux = dropping(backend, 1, return_aux=request)(*inputs)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))
    torch.testing.assert_close(aux, dropping(backend, 0, return_aux=request)(*inputs)[1])


def test_higher_and_forward_derivatives_on_the_reference():
    def model(*inputs):
        torch.manual_seed(1)
        return dropping(REFERENCE)(*inputs)

    inputs = leaves(REFERENCE, batch=1, heads=1, q_len=4, width=2)
    assert torch.autograd.gradcheck(model, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(model, inputs)


@pytest.mark.parametrize("shape", [{"batch": 0}, {"q_len": 0, "kv_len": 5}, {"kv_len": 0}], ids=str)
def test_empty_inputs(shape):
    inputs = leaves(REFERENCE, **shape)
    (out,), grads = outcome(functools.partial(pliant.flex_attention, dropout_p=0.5), *inputs)
    assert out.shape == inputs[0].shape and not any(x.any() for x in (out, *grads))


@pytest.mark.parametrize("rate", [-0.1, 1.1, 2, math.nan, math.inf, None, "0.1", torch.tensor(0.1)], ids=repr)
def test_a_bad_rate(rate):
    with pytest.raises(ValueError if isinstance(rate, int | float) else TypeError, match="dropout_p must be"):
        dropping(REFERENCE, rate)(*REFERENCE.inputs())


# ---- The generator


def test_a_seed_repeats_and_only_dropout_draws(backend):
    attend, inputs = dropping(backend), backend.inputs()
    torch.manual_seed(5)
    first, second = attend(*inputs), attend(*inputs)
    torch.manual_seed(5)
    dropping(backend, 0.0)(*inputs), pliant.explain(*inputs, kernel_options=backend.options, dropout_p=0.3)
    assert torch.equal(attend(*inputs), first) and torch.equal(attend(*inputs), second)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    inputs = leaves(backend)
    with same_draws(backend.device):
        checkpoint.checkpoint(dropping(backend), *inputs, use_reentrant=reentrant).float().sin().sum().backward()
    expected = outcome(dropping(backend), *inputs)[1]
    torch.testing.assert_close([x.grad for x in inputs], list(expected), rtol=0.02, atol=0.002)


@pytest.mark.parametrize("saved", [[], [torch.ops.pliant.attention.default]], ids=["recomputed", "saved"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_selective_checkpointing(saved, compiled):
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    attend = dropping(REFERENCE)
    model = lambda *inputs: checkpoint.checkpoint(attend, *inputs, use_reentrant=False, context_fn=contexts)
    torch.compiler.reset()
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    assert_same_draws(model, attend, *leaves(REFERENCE, q_len=40))


def test_vmap_follows_its_randomness_argument():
    attend, (q, k, v) = dropping(REFERENCE), REFERENCE.inputs(q_len=20)
    loss = lambda v: attend(q, k, v).sum()
    values = torch.stack([v, v])
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(loss)(values)
    for randomness in "same", "different":
        grads, losses = torch.vmap(torch.func.grad_and_value(loss), randomness=randomness)(values)
        assert torch.equal(*grads) == (randomness == "same")
        torch.testing.assert_close((grads * values).flatten(1).sum(1), losses)  # the loss is linear in the values


def assert_draws_anew(step, backend):
    """`step(q, k, v)` attends twice. With one-hot values, an output is the weights that both passes must use."""
    q, k, _ = backend.inputs(kv_len=64)
    v = torch.eye(64).to(q).repeat(2, 2, 1, 1).requires_grad_()
    patterns = []
    for _ in range(4):
        *outputs, grad = (x.detach().to(torch.float32, copy=True) for x in step(q, k, v))
        torch.testing.assert_close(grad[..., 0], sum(outputs).sum(2), rtol=0.02, atol=0)
        patterns += [x != 0 for x in outputs]
    assert_share(torch.stack(patterns), 0.7)
    assert_share(torch.stack(patterns[1:]) == patterns[0], 0.3**2 + 0.7**2)


def twice(backend):
    attend = dropping(backend)
    return lambda *inputs: (attend(*inputs), attend(*inputs))


def with_gradient(model):
    def step(q, k, v):
        first, second = model(q, k, v)
        return first, second, *torch.autograd.grad((first + second).sum(), v)

    return step


def test_each_compiled_call_draws_anew(usual_backend):
    torch.compiler.reset()
    assert_draws_anew(with_gradient(torch.compile(twice(usual_backend), fullgraph=True)), usual_backend)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_call_follows_a_changing_rate(dynamic):
    torch.compiler.reset()
    model = lambda q, k, v, rate: dropping(REFERENCE, rate)(q, k, v)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for rate, length in (0.1, 20), (0.5, 30), (0.0, 30), (0.25, 40):
        assert_same_draws(compiled, model, *leaves(REFERENCE, q_len=length), rate)


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
def test_export(strict, tmp_path):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.sinks = torch.nn.Parameter(torch.randn(2))

        def forward(self, q, k, v):
            return pliant.flex_attention(q, k, v, dropout_p=0.3, sinks=self.sinks)

    layer, inputs = Layer(), leaves(REFERENCE, q_len=20)
    torch.export.save(torch.export.export(layer, tuple(inputs), strict=strict), tmp_path / "layer.pt2")
    assert_same_draws(torch.export.load(tmp_path / "layer.pt2").module(), layer, *inputs)


def test_each_replay_of_a_cuda_graph_draws_anew(gpu_backend):
    step, graph, stream, results = with_gradient(twice(gpu_backend)), torch.cuda.CUDAGraph(), torch.cuda.Stream(), []

    def replay(*inputs):
        if not results:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                step(*inputs)
                with torch.cuda.graph(graph, stream=stream):
                    results.extend(step(*inputs))
        graph.replay()
        return results

    assert_draws_anew(replay, gpu_backend)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
def test_reduce_overhead_draws_anew(usual_backend):
    torch.compiler.reset()
    step = with_gradient(torch.compile(twice(usual_backend), mode="reduce-overhead", fullgraph=True))
    assert_draws_anew(lambda *inputs: torch.compiler.cudagraph_mark_step_begin() or step(*inputs), usual_backend)
