"""Five kinds of fault that have been seen where FlexAttention meets `torch.compile`."""

import pytest
import torch
from compiled import assert_same, run_python
from oracle import assert_accurate, check, dense_attention

import pliant

causal = lambda b, h, q, k: q >= k


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def trained(tensors):
    return [x.requires_grad_() for x in tensors]


def test_a_capture_is_not_freed_while_a_kernel_reads_it(backend):
    """Each table is dead, but for the kernel, when a later one of its size is made, so Inductor would reuse it."""

    def model(q, k, v, noise):
        rules = noise > 0
        mask = pliant.create_block_mask(lambda b, h, i, j: rules[i, b, j], 2, None, 150, 200, q.device)
        others = noise < rules.sum(-1, keepdim=True) / 200
        other_mask = pliant.create_block_mask(lambda b, h, i, j: others[i, b, j], 2, None, 150, 200, q.device)
        out = pliant.flex_attention(q, k, v, block_mask=mask, kernel_options=backend.options)
        return out, pliant.flex_attention(out, k, v, block_mask=other_mask, kernel_options=backend.options)

    inputs, noise = trained(backend.inputs(q_len=150, kv_len=200)), backend.randn(150, 2, 200, dtype=torch.float32)
    assert_same(torch.compile(model, fullgraph=True), model, *inputs, noise)
    check(backend, *inputs, mask_mod=lambda b, h, i, j: noise[i, b, j] > 0)


@pytest.fixture
def unusual_defaults(backend):
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device(backend.device)
    yield
    torch.set_default_device(None)
    torch.set_default_dtype(torch.float32)


def test_no_size_is_left_over_from_another_mask(backend, unusual_defaults):
    create = torch.compile(pliant.create_block_mask, fullgraph=True)
    create(causal, None, None, 712, 712, backend.device)
    mask = create(causal, None, None, 1478, 1478, backend.device)
    inputs = backend.inputs(1, 1, 1478, dtype=torch.bfloat16)
    check(backend, *inputs, block_mask=mask, visible=causal)
    model = lambda q, k, v, mask: pliant.flex_attention(q, k, v, block_mask=mask, kernel_options=backend.options)
    assert_same(torch.compile(model, fullgraph=True), model, *trained(inputs), mask)


def test_no_kernel_is_reused_for_another_layout(backend):
    base = backend.randn(131, 260, dtype=torch.float32)
    views = base[:130, :130].T, base[:130, ::2], base[1:, 3:133], base[0, :130].expand(130, 130)
    score_mod = lambda s, b, h, i, j, table: s + table[i, j] - table[j, i] / 2

    def model(q, k, v, table):
        return pliant.flex_attention(q, k, v, lambda *at: score_mod(*at, table), kernel_options=backend.options)

    compiled, inputs = torch.compile(model, fullgraph=True), trained(backend.inputs(1, 1, 130))
    for table in views * 2:
        check(backend, *inputs, score_mod, trained=[table])
        assert_same(compiled, model, *inputs, table.detach().requires_grad_())


def test_an_exported_program_takes_any_layout(backend):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, table):
            return pliant.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[i, j], kernel_options=backend.options)

    inputs, table = trained(backend.inputs(1, 1, 130)), backend.randn(130, 130, dtype=torch.float32)
    assert_same(torch.export.export(Model(), (*inputs, table)).module(), Model(), *inputs, table.T.requires_grad_())


# ---- Differences between devices. Each back end is held to one answer, eager and compiled.


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (3, 1, 0, 2)], ids=str)
def test_stride_order(backend, order):
    laid_out = lambda x, order: torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
    orders = order, (0, 1, 2, 3), (1, 0, 2, 3)
    inputs = trained(list(map(laid_out, backend.inputs(q_len=40), orders)))
    model = lambda q, k, v: pliant.flex_attention(q, k, v, kernel_options=backend.options)
    for candidate in model, torch.compile(model, backend="aot_eager", fullgraph=True):
        out = candidate(*inputs)
        results = out, *torch.autograd.grad(out, inputs, torch.ones_like(out))
        assert [x.stride() for x in results] == [x.stride() for x in (inputs[0], *inputs)]


@pytest.mark.parametrize("length", [1, 2, 140])
def test_biases_new_ones_and_lse_without_autograd(backend, length):
    by_batch, by_head, by_position = (backend.randn(n, dtype=torch.float32) for n in (2, 2, length))
    score_mod = lambda s, b, h, i, j: s * by_batch[b] + by_head[h] * by_position[j] + by_position[i]
    mask_mod = lambda b, h, i, j: b.new_ones((), dtype=torch.bool)

    def model(q, k, v):
        mask = pliant.create_block_mask(mask_mod, None, None, length, length, q.device)
        return pliant.flex_attention(q, k, v, score_mod, mask, return_lse=True, kernel_options=backend.options)

    inputs = backend.inputs(q_len=length)
    exact, plain = (dense_attention(*x, score_mod) for x in ([x.double() for x in inputs], inputs))
    with torch.no_grad():
        for candidate in model, torch.compile(model, backend="aot_eager", fullgraph=True):
            for row in zip(("out", "lse"), candidate(*inputs), exact, plain, strict=False):
                assert_accurate(*row, inputs[0].dtype)


def test_paged_lists_that_are_rewritten_in_place(backend):
    counts = torch.tensor([[[2]], [[1]]], device=backend.device)
    pages = torch.tensor([[[[3, 0, -1]]], [[[2, -1, -1]]]], device=backend.device)
    mask = pliant.BlockMask.from_kv_blocks(counts, pages, BLOCK_SIZE=(1, 64), seq_lengths=(1, 256))
    model = lambda q, k, v: pliant.flex_attention(q, k, v, block_mask=mask, kernel_options=backend.options)
    compiled, (q, k, v) = torch.compile(model, fullgraph=True), backend.inputs(q_len=1, kv_len=256)
    for _ in range(2):
        check(
            backend,
            q,
            k[:1],
            v[:1],
            block_mask=mask,
            visible=lambda b, h, i, j: (pages[b, 0, 0] == j[..., None] // 64).any(-1),
        )
        assert torch.equal(compiled(q, k[:1], v[:1]), model(q, k[:1], v[:1]))
        counts[1], pages[1, 0, 0, 1] = 2, 1


def test_the_first_call_of_a_process_is_compiled_and_tuned(backend, tmp_path):
    source = """if True:
        import sys, warnings, torch, pliant
        name, device, dtype = sys.argv[1:]

        @torch.compile(fullgraph=True)
        def model(q, k, v):
            mask = pliant.create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256, device)
            return pliant.flex_attention(q, k, v, block_mask=mask, kernel_options={"BACKEND": name, "AUTOTUNE": True})

        warnings.simplefilter("error", pliant.errors.FallbackWarning)
        inputs = [torch.randn(1, 2, 256, 64, device=device, dtype=getattr(torch, dtype)) for _ in range(3)]
        grad_out = torch.randn_like(inputs[0])

        import oracle
        dense = lambda *x: oracle.dense_attention(*x, visible=lambda b, h, i, j: i >= j)
        runs = (lambda *x: [model(*x)] * 2, inputs), (dense, [x.double() for x in inputs]), (dense, inputs)
        results = [oracle.outputs_and_gradients(*run, [(grad_out, None)])[0] for run in runs]
        for i in 0, 2, 3, 4:
            oracle.assert_accurate(i, *(result[i] for result in results), inputs[0].dtype)
        print("right")
    """
    dtype = str(backend.dtypes[0]).removeprefix("torch.")
    printed = run_python(
        source, backend.name, backend.device, dtype, PLIANT_CACHE_DIR=str(tmp_path), PLIANT_AUTOTUNE="1"
    )
    assert printed.strip() == "right"
