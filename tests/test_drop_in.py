"""What code written for PyTorch's FlexAttention uses besides its public names."""

import pytest
import torch
from compiled import compile_counter, run_python
from oracle import assert_accurate, dense_attention, outputs_and_gradients
from torch._dynamo.decorators import mark_unbacked
from torch.utils.flop_counter import FlopCounterMode

import pliant

causal = lambda b, h, q, k: q >= k


def test_private_names_can_be_imported():
    from pliant import _DEFAULT_SPARSE_BLOCK_SIZE, _identity, _mask_mod_signature, _score_mod_signature

    assert _DEFAULT_SPARSE_BLOCK_SIZE == 128 and _mask_mod_signature != _score_mod_signature
    x = torch.randn(1, 1, 5, 4).double()
    torch.testing.assert_close(pliant.flex_attention(x, x, x, _identity), dense_attention(x, x, x)[0])
    with pytest.raises(AttributeError, match="'pliant' has no attribute '_nothing'"):
        _ = pliant._nothing


def test_flops_are_those_of_dense_attention(backend):
    q, k, _ = backend.inputs(2, 4, 24, 40, kv_heads=2)
    tensors = [x.requires_grad_() for x in (q, k, backend.randn(2, 2, 40, 32))]
    mask = pliant.create_block_mask(causal, None, None, 24, 40, backend.device)

    def flops(attend):
        with FlopCounterMode(display=False) as counter:
            out = attend(*tensors)
            forward = counter.get_total_flops()
            out.sum().backward()
        return forward, counter.get_total_flops() - forward

    forward, backward = flops(lambda *xs: dense_attention(*xs)[0])
    recomputed_scores = 2 * 2 * 4 * 24 * 40 * 64
    ours = flops(lambda *xs: pliant.flex_attention(*xs, None, mask, enable_gqa=True, kernel_options=backend.options))
    assert ours == (forward, backward + recomputed_scores)


def test_the_first_call_is_counted_when_pliant_was_imported_first():
    source = """if True:
        import torch, pliant
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            pliant.flex_attention(*torch.ones(3, 1, 1, 5, 4))
        print(counter.get_total_flops())
    """
    assert int(run_python(source)) == 2 * 2 * 5 * 5 * 4


def shifted(b, h, q, k):
    return q + b >= k


def biased(q, k, v, table):
    mask = pliant.create_block_mask(shifted, q.shape[0], None, q.shape[2], k.shape[2], q.device, 8)
    score_mod = lambda s, b, h, i, j: s + table[j] * i / k.shape[2]
    return pliant.flex_attention(q, k, v, score_mod, mask, return_lse=True)


def unbacked(model, dim):
    def marked(*tensors):
        for x in tensors:
            mark_unbacked(x, dim if x.dim() == 4 else 0)
        return model(*tensors)

    return marked


@pytest.mark.parametrize(("dim", "compiler"), [(2, "inductor"), (0, "aot_eager")], ids=["length", "batch"])
def test_unbacked_sizes_compile_once(device, dim, compiler):
    torch.compiler.reset()
    counter = compile_counter(compiler)
    model = unbacked(torch.compile(biased, backend=counter, fullgraph=True), dim)
    for size in 20, 1, 37:
        batch, length = (2, size) if dim else (size, 9)
        tensors = [torch.randn(batch, length, 2, 16, device=device).transpose(1, 2) for _ in range(3)]
        tensors.append(torch.randn(length, device=device))
        dense = lambda q, k, v, t, n=length: dense_attention(q, k, v, lambda s, b, h, i, j: s + t[j] * i / n, shifted)
        seeds = [(torch.randn_like(tensors[0]), None)]
        with torch._functorch.config.patch(donated_buffer=False):  # the oracle's helper keeps the graph
            (got,) = outputs_and_gradients(model, tensors, seeds)
        (exact,) = outputs_and_gradients(dense, [x.double() for x in tensors], seeds)
        for name, x, y in zip(("out", "lse", "dq", "dk", "dv", "dtable"), got, exact, strict=True):
            assert_accurate(name, x, y, y, torch.float32)
    assert counter.frame_count == 1


@pytest.mark.parametrize("lengths", [(7, 7, 6), (6, 7, 7)], ids=["values", "mask"])
def test_unbacked_sizes_that_disagree_raise(lengths):
    torch.compiler.reset()
    mask = pliant.create_block_mask(causal, None, None, 7, 7, "cpu")
    attend = lambda *xs: pliant.flex_attention(*xs, block_mask=mask)
    model = unbacked(torch.compile(attend, backend="aot_eager", fullgraph=True), 2)
    model(*[torch.ones(1, 1, 7, 4) for _ in range(3)])
    with pytest.raises((RuntimeError, AssertionError), match=r"Runtime assertion failed|Guard failed"):
        model(*[torch.ones(1, 1, length, 4) for length in lengths])
