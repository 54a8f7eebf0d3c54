"""Under `torch.compile`, a mod with a custom operator or an `autograd.Function` is right, in a graph of fixed size."""

import functools

import pytest
import torch
from compiled import run_python
from oracle import assert_accurate, dense_attention, grid, outputs_and_gradients
from test_mods import StraightThrough
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import pliant

pytestmark = pytest.mark.filterwarnings("ignore::pliant.errors.FallbackWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@torch.library.custom_op("pliant_tests::softsign", mutates_args=())
def softsign(x: torch.Tensor, gain: float) -> torch.Tensor:
    """It is element-wise only on one score, and only NumPy computes it."""
    values = x.cpu().numpy()
    return x.new_tensor(gain * values / (1 + abs(values).sum()))


def save(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.gain = inputs[1]


softsign.register_fake(lambda x, gain: torch.empty_like(x))
softsign.register_autograd(
    lambda ctx, g: (g * ctx.gain / (1 + ctx.saved_tensors[0].abs()) ** 2, None), setup_context=save
)


class Gate(torch.autograd.Function):
    """It has two outputs, a number among its arguments, and a backward that is not its derivative."""

    @staticmethod
    def forward(ctx, x, weight, gain):
        ctx.save_for_backward(x, weight)
        ctx.gain, sign = gain, x.sign()
        ctx.mark_non_differentiable(sign)
        return x * weight, sign

    @staticmethod
    def backward(ctx, grad, _):
        x, weight = ctx.saved_tensors
        return grad * weight * ctx.gain, grad * x, None


def plain_gate(s, b, h, q, k, w):
    return (s.detach() + 3 * (s - s.detach())) * w[h, k] + s.sign()


def approximate_soft_cap():
    mod = pytest.importorskip("attn_gym.mods").generate_tanh_softcap(2, approx=True)
    return lambda s, b, h, q, k, w: mod(s + w[h, k], b, h, q, k)


def frozen_factor(s, b, h, q, k, w):
    with torch.no_grad():
        factor = softsign(s, 1.0)
    return (s + w[h, k]) * factor


MODS = {  # each is made on demand, and stands beside its plain form
    "custom operator": (
        lambda: lambda s, b, h, q, k, w: softsign(s + w[h, k], 3.0),
        lambda s, b, h, q, k, w: 3 * torch.nn.functional.softsign(s + w[h, k]),
    ),
    "straight through": (
        lambda: lambda s, b, h, q, k, w: StraightThrough.apply(s + w[h, k]),
        lambda s, b, h, q, k, w: (x := s + w[h, k]) + (x.round() - x).detach(),
    ),
    "grad mode": (lambda: frozen_factor, lambda s, b, h, q, k, w: (s + w[h, k]) * (s / (1 + s.abs())).detach()),
    "two outputs": (lambda: lambda s, b, h, q, k, w: sum(Gate.apply(s, w[h, k], 3)), plain_gate),
    "attn-gym": (approximate_soft_cap, lambda s, b, h, q, k, w: 2 * torch.tanh((s + w[h, k]) / 2)),
}
causal = lambda b, h, q, k: q >= k


def model_with(mod):
    def model(q, k, v, w):
        mask = pliant.create_block_mask(causal, None, None, q.shape[2], k.shape[2], q.device, 4)
        return pliant.flex_attention(q, k, v, lambda *at: mod(*at, w), mask, return_lse=True)

    return model


def inputs(length, device="cpu"):
    shapes = *[(1, 2, length, 8)] * 3, (2, length)
    return [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]


def assert_right(model, plain, tensors):
    seeds = [(torch.randn_like(tensors[0]), torch.randn_like(tensors[0][..., 0]))]
    dense = lambda q, k, v, w: dense_attention(q, k, v, functools.partial(plain, w=w), causal)
    (got,), (exact,) = (outputs_and_gradients(way, tensors, seeds) for way in (model, dense))
    for name, x, y in zip(("out", "lse", "dq", "dk", "dv", "dw"), got, exact, strict=True):
        assert_accurate(name, x, y, y, torch.float64)
    with torch.inference_mode():
        assert_accurate("out without gradients", model(*tensors)[0], exact[0], exact[0], torch.float64)


@pytest.mark.parametrize("name", MODS)
def test_it_is_right_and_the_graph_does_not_grow(name, device):
    (make, plain), sizes = MODS[name], {7: [], 19: []}
    for length, counts in sizes.items():
        count = lambda graph, _, counts=counts: counts.append(len(graph.graph.nodes)) or make_boxed_func(graph)
        backend = aot_autograd(fw_compiler=count)
        with torch._functorch.config.patch(donated_buffer=False):  # the oracle's helper keeps the graph
            model = torch.compile(model_with(make()), backend=backend, fullgraph=True, dynamic=False)
            assert_right(model, plain, inputs(length, device))
    assert len(sizes[7]) == 3 and sizes[7] == sizes[19]


def test_inductor_with_changing_lengths_and_numbers(device):
    def model(q, k, v, w, cap):
        mod = lambda s, b, h, i, j, w: cap * softsign(s + w[h, j] + j / q.shape[2], 1.0)
        return model_with(mod)(q, k, v, w)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length, cap in (9, 1.5), (14, 2.5):
        plain = lambda s, b, h, i, j, w, n=length, cap=cap: cap * torch.nn.functional.softsign(s + w[h, j] + j / n)
        with torch._functorch.config.patch(donated_buffer=False):
            assert_right(functools.partial(compiled, cap=cap), plain, inputs(length, device))


def test_a_kernel_of_tensor_operations_runs_once_for_all_scores():
    model = torch.compile(model_with(approximate_soft_cap()), backend="aot_eager", fullgraph=True)
    tensors = [x.requires_grad_() for x in inputs(30)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(*tensors)[0].sum().backward()
    assert sum(event.name == "aten::tanh" for event in profile.events()) in range(2, 40)  # of 930 scores


def test_masks():
    mask_mod = lambda b, h, q, k: softsign((q - k).float(), 1.0) > 0.7

    def create():
        blocks = pliant.create_block_mask(mask_mod, None, None, 12, 12, "cpu", 2).to_dense()
        return pliant.create_mask(mask_mod, 1, 1, 12, 12, "cpu"), blocks.bool()

    _, _, q, k = grid(1, 1, 12, 12, "cpu")
    visible, blocks = torch.compile(create, backend="aot_eager", fullgraph=True)()
    assert torch.equal(visible, q - k >= 3)
    assert torch.equal(blocks, (q - k >= 3).view(1, 1, 6, 2, 6, 2).any((3, 5)))


def test_both_passes_draw_the_same_numbers():
    """With one key, lse is the score, and its derivative by `w` is the number that was drawn."""

    def model(x, w):
        score_mod = lambda s, b, h, q, k: StraightThrough.apply(w[q]) * torch.rand_like(s)
        return pliant.flex_attention(x, x[:, :, :1], x[:, :, :1], score_mod, return_lse=True)[1].flatten()

    compiled, w = torch.compile(model, backend="aot_eager", fullgraph=True), torch.ones(9, requires_grad=True)
    first, second = (compiled(torch.zeros(1, 1, 9, 4), w) for _ in range(2))
    assert len({*first.tolist(), *second.tolist()}) == 18
    torch.testing.assert_close(torch.autograd.grad(first.sum(), w)[0], first)


def test_a_second_process_does_not_take_the_first_ones_graph(tmp_path):
    source = """if True:
        import torch, test_custom_ops as t
        torch.manual_seed(0)
        print(torch.compile(t.model_with(t.MODS["custom operator"][0]()))(*t.inputs(3))[0].sum().item())
    """
    assert len({run_python(source, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for _ in range(2)}) == 1


def test_export_names_what_it_cannot_do():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return pliant.flex_attention(x, x, x, lambda s, *_: StraightThrough.apply(s))

    with pytest.raises(TypeError, match=r"must work with torch\.vmap"):
        torch.export.export(Layer(), (torch.ones(1, 1, 3, 4),))
