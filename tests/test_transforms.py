"""Function transforms, checkpointing, dispatch modes and CUDA graphs."""

import functools

import pytest
import torch
from compiled import assert_same, outcome, run_python
from conftest import NEEDS_GPU
from torch.utils import checkpoint

import pliant

LENGTH = 150


def model_for(backend):
    def model(q, k, v, bias, ids):
        mask_mod = lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j)
        mask = pliant.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, q.device, 64)
        score_mod = lambda s, b, h, i, j: s * (1 + b) + bias[h, j]
        return pliant.flex_attention(q, k, v, score_mod, mask, return_lse=True, kernel_options=backend.options)

    return model


def arguments_for(backend):
    trained = [*backend.inputs(q_len=LENGTH), backend.randn(2, LENGTH, dtype=torch.float32)]
    return [*(x.requires_grad_() for x in trained), (torch.rand(LENGTH, device=backend.device) < 0.02).cumsum(0)]


def loss_of(model):
    return lambda *arguments: sum(x.float().sin().sum() for x in model(*arguments))


def assert_close(got, expected, backend):
    roundoff = max(2 * torch.finfo(backend.dtypes[0]).eps, 1e-5)
    for x, y in zip(got, expected, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=roundoff * y.abs().max().item())


@pytest.mark.parametrize("mapped", [(0, 1, 2), (1,), (3,), (4,), (0, 1, 2, 3, 4)], ids=str)
def test_vmap_and_per_sample_gradients(backend, mapped):
    model, (first, second) = model_for(backend), (arguments_for(backend) for _ in range(2))
    second = [second[i] if i in mapped else x for i, x in enumerate(first)]
    stacked = [torch.stack([x, second[i]], 1) if i in mapped else x for i, x in enumerate(first)]
    vmap = functools.partial(torch.vmap, in_dims=tuple(1 if i in mapped else None for i in range(5)))
    outputs, grads = vmap(model)(*stacked), vmap(torch.func.grad(loss_of(model), (0, 1, 2, 3)))(*stacked)
    for sample, arguments in enumerate((first, second)):
        expected_outputs, expected_grads = outcome(model, *arguments)
        assert_close([x[sample] for x in (*outputs, *grads)], (*expected_outputs, *expected_grads), backend)


@pytest.mark.parametrize("kv_batch", [1, 2])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_vmap_is_one_launch_a_pass(monkeypatch, kv_batch, is_indexed):
    from pliant.backends import plans

    calls = []
    for name in "forward", "backward":
        real = getattr(plans, name)
        monkeypatch.setattr(plans, name, lambda *x, name=name, real=real: calls.append(name) or real(*x))

    def loss(q, k, bias, sinks, ids):
        mask_mod = lambda b, h, i, j: ids[b, i] >= ids[b, j]
        mask = pliant.create_block_mask(mask_mod, 2, None, 9, 9, "cpu", 2)
        mask = pliant.create_index_mask(ids[:, None, :, None] * 2 + torch.arange(3), 9) if is_indexed else mask
        arguments = q, k, k, lambda s, b, h, i, j: s * bias[b, j], mask
        return pliant.flex_attention(*arguments, sinks=sinks, kernel_options={"BACKEND": "REFERENCE"}).sin().sum()

    q, ids = torch.randn(5, 2, 3, 9, 4), torch.randint(4, (5, 2, 9))
    shared, grad = (
        (torch.randn(kv_batch, 3, 9, 4), torch.randn(2, 9), torch.randn(3)),
        torch.func.grad(loss, (0, 1, 2, 3)),
    )
    got = torch.vmap(grad, (0, None, None, None, 0))(q, *shared, ids)
    assert calls == ["forward", "backward"]
    expected = zip(*[grad(q[n], *shared, ids[n]) for n in range(5)], strict=True)
    torch.testing.assert_close(got, tuple(map(torch.stack, expected)))


def test_vmap_checks_a_mask_and_an_index_by_the_sample():
    q, table = torch.randn(3, 2, 1, 4, 2), torch.zeros(3, 3)
    mask = pliant.create_block_mask(lambda b, h, i, j: i >= j + b, None, None, 4, 4, "cpu")
    attend = torch.vmap(lambda q: pliant.flex_attention(q, q, q, None, mask))
    torch.testing.assert_close(attend(q[:, :1])[2], pliant.flex_attention(*[q[2, :1]] * 3, None, mask))
    with pytest.raises(ValueError, match="Pass B=2"):
        attend(q)
    with pytest.raises(IndexError, match=r"index 3 is out of range.*s \+ t\[j\]"):
        torch.vmap(lambda q, t: pliant.flex_attention(q, q, q, lambda s, b, h, i, j: s + t[j]))(q, table)


def test_vmap_over_nothing():
    x = torch.ones(0, 1, 2, 3, 4)
    assert torch.vmap(pliant.flex_attention)(x, x, x).shape == x.shape


def test_autograd_through_vmap(backend):
    model, arguments = model_for(backend), arguments_for(backend)
    twice = lambda q, *rest: torch.vmap(lambda q: model(q, *rest))(torch.stack([q, -q]))
    looped = lambda q, *rest: [torch.stack(pair) for pair in zip(model(q, *rest), model(-q, *rest), strict=True)]
    assert_same(twice, looped, *arguments)


def test_grad_compiled_and_with_lists(backend):
    model, arguments = model_for(backend), arguments_for(backend)
    grad = torch.func.grad(loss_of(model), (0, 1, 2, 3))
    torch.compiler.reset()
    compiled = torch.compile(grad, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*[x.detach() for x in arguments]), outcome(model, *arguments)[1], backend)

    mask = pliant.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 300, 300, backend.device)._adjust(LENGTH, LENGTH)
    listed = lambda q, k, v: [pliant.flex_attention(q, k, v, block_mask=mask, kernel_options=backend.options)]
    assert_close(
        torch.func.grad(loss_of(listed), (0, 1, 2))(*arguments[:3]), outcome(listed, *arguments[:3])[1], backend
    )


def test_a_jacobian():
    q, k, v = torch.randn(3, 1, 1, 3, 2, dtype=torch.float64)
    expected = torch.func.jacrev(lambda k: (q @ k.mT / 2**0.5).softmax(-1) @ v)(k)
    torch.testing.assert_close(torch.func.jacrev(lambda k: pliant.flex_attention(q, k, v))(k), expected)
    vectorised = torch.autograd.functional.jacobian(lambda k: pliant.flex_attention(q, k, v), k, vectorize=True)
    torch.testing.assert_close(vectorised, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    model, arguments = model_for(backend), arguments_for(backend)
    loss_of(functools.partial(checkpoint.checkpoint, model, use_reentrant=reentrant))(*arguments).backward()
    assert_close([x.grad for x in arguments[:4]], outcome(model, *arguments)[1], backend)


@pytest.mark.parametrize(("saved", "forward_passes"), [([], 2), ([torch.ops.pliant.attention.default], 1)])
def test_selective_checkpointing(backend, monkeypatch, saved, forward_passes):
    from pliant.backends import plans

    model, arguments, calls, forward = model_for(backend), arguments_for(backend), [], plans.forward
    monkeypatch.setattr(plans, "forward", lambda *call: calls.append(1) or forward(*call))
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    assert_same(
        functools.partial(checkpoint.checkpoint, model, use_reentrant=False, context_fn=contexts), model, *arguments
    )
    assert len(calls) == forward_passes + 1  # and one for the model without a checkpoint


def test_saved_tensors_may_come_back_in_another_layout(backend):
    model, arguments = model_for(backend), arguments_for(backend)

    def offloaded(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.transpose(0, -1).contiguous(), lambda x: x.transpose(0, -1)
        ):
            return model(*arguments)

    assert_same(offloaded, model, *arguments)


def test_a_mask_from_inference_mode_serves_training(backend):
    with torch.inference_mode():
        mask = pliant.create_block_mask(lambda b, h, i, j: i >= j, None, None, 300, 300, backend.device)
    model = functools.partial(pliant.flex_attention, block_mask=mask, kernel_options=backend.options)
    torch.compiler.reset()
    assert_same(torch.compile(model, backend="aot_eager"), model, *(x.requires_grad_() for x in backend.inputs()))


def test_shapes_alone_on_the_meta_device():
    q, v = torch.empty(2, 10**6, 4, 64, device="meta").transpose(1, 2), torch.empty(2, 4, 10**6, 32, device="meta")
    mask = pliant.create_block_mask(lambda b, h, i, j: i >= j, None, None, 10**6, 10**6, "meta")
    out = pliant.flex_attention(q.requires_grad_(), q, v, block_mask=mask)
    assert out.shape == v.shape and out.transpose(1, 2).is_contiguous()
    assert torch.autograd.grad(out.sum(), q)[0].stride() == q.stride()


def test_eager_calls_do_not_import_dynamo():
    source = """if True:
        import sys, torch, pliant
        assert "pliant.compiler" not in sys.modules and "torch.nn.attention.flex_attention" not in sys.modules
        q = torch.randn(1, 1, 9, 4, requires_grad=True)
        mask = pliant.create_block_mask(lambda b, h, i, j: i >= j, None, None, 9, 9, "cpu")
        pliant.flex_attention(q, q, q, lambda s, b, h, i, j: s + q[0, 0, i, 0], mask).sum().backward()
        print("torch._dynamo" in sys.modules)
    """
    assert run_python(source).strip() == "False"


# ---- CUDA graphs


def overwrite(arguments, backend):
    with torch.no_grad():
        for old, new in zip(arguments, arguments_for(backend), strict=True):
            old.copy_(new)


def needs_gpu(test):
    @functools.wraps(test)
    def on_gpu(backend, **options):
        if backend.device != "cuda":
            pytest.skip("CUDA graphs need a GPU")
        test(backend, **options)

    return functools.reduce(lambda test, mark: mark(test), NEEDS_GPU, on_gpu)


@needs_gpu
def test_a_cuda_graph_rebuilds_its_mask_and_rereads_its_captures(backend):
    model, arguments, graph, stream = (
        model_for(backend),
        arguments_for(backend),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        outcome(model, *arguments)
        with torch.cuda.graph(graph, stream=stream):
            outputs, grads = outcome(model, *arguments)
    for _ in range(2):
        overwrite(arguments, backend)
        graph.replay()
        expected_outputs, expected_grads = outcome(
            model, *[x.detach().requires_grad_(x.requires_grad) for x in arguments]
        )
        assert_close((*outputs, *grads), (*expected_outputs, *expected_grads), backend)


@needs_gpu
def test_a_graphed_callable_takes_a_new_mask(backend):
    def documents():
        ids = arguments_for(backend)[4]
        return pliant.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], 1, 1, LENGTH, LENGTH, "cuda", 16)

    model = lambda q, k, v, mask: pliant.flex_attention(q, k, v, None, mask, kernel_options=backend.options)
    graphed = torch.cuda.make_graphed_callables(model, (*arguments_for(backend)[:3], documents()))
    assert_same(graphed, model, *arguments_for(backend)[:3], documents())


def reduce_overhead(model):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)

    def check_step(*arguments):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled, model, *arguments)
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]

    return check_step


@needs_gpu
def test_reduce_overhead_replays_after_contents_change(backend):
    check_step, arguments = reduce_overhead(model_for(backend)), arguments_for(backend)
    for _ in range(4):  # a warm-up, a recording and two replays
        overwrite(arguments, backend)
        check_step(*arguments)


@needs_gpu
def test_reduce_overhead_replays_after_a_float_changes(backend):
    mask = pliant.create_block_mask(lambda b, h, i, j: i >= j, None, None, LENGTH, LENGTH, "cuda")

    def model(q, k, v, gain):
        score_mod = lambda s, b, h, i, j: s * gain + torch.tensor(0.5)
        return pliant.flex_attention(q, k, v, score_mod, mask, kernel_options=backend.options)

    check_step, inputs = reduce_overhead(model), arguments_for(backend)[:3]
    for gain in 0.5, 2.0, 0.25, 1.0, 4.0:  # powers of two, which any kernel applies without rounding
        check_step(*inputs, gain)
