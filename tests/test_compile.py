"""`torch.compile` and `torch.export` give what an eager call gives."""

import functools

import pytest
import torch
from compiled import assert_same, compile_counter, outcome
from random_attention import deterministic
from test_mods import GROUPS, UNTRACEABLE, Tables
from torch.utils.checkpoint import checkpoint

import pliant
from pliant.backends import plans
from pliant.compiler.dense import DenseMod
from pliant.compiler.trace import serial
from pliant.errors import FallbackWarning
from pliant.torch_ops import dynamo

causal = lambda b, h, q, k: q >= k


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def inputs(length=20, device="cpu", width=8):
    return [torch.randn(2, 2, length, width, device=device, requires_grad=True) for _ in range(3)]


def attend(q, k, v, score_mod=None, mask=None, **options):
    return pliant.flex_attention(q, k, v, score_mod, mask, kernel_options={"BACKEND": "REFERENCE"}, **options)


def window(q, width):
    document = torch.arange(q.shape[2], device=q.device) >> 3
    mask_mod = lambda b, h, i, j: (document[j] <= document[i]) & (i - j < width)
    return pliant.create_block_mask(mask_mod, None, None, q.shape[2], q.shape[2], q.device, 8)


class Layer(torch.nn.Module):
    def __init__(self, options):
        super().__init__()
        self.bias, self.options = torch.nn.Parameter(torch.randn(2, 9)), options

    def forward(self, q, k, v, mask=None):
        score_mod = lambda s, b, h, i, j: s + self.bias[h, (i - j).clamp(-4, 4) + 4]
        mask = window(q, 11) if mask is None else mask
        out, aux = pliant.flex_attention(
            q, k, v, score_mod, mask, kernel_options=self.options, return_aux=pliant.AuxRequest(True, True)
        )
        return out * 2, aux.lse, aux.max_scores


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_inductor(backend, dynamic):
    layer = Layer(backend.options).to(backend.device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    for length in (300, 277) if dynamic else (300,):
        assert_same(compiled, layer, *(x.requires_grad_() for x in backend.inputs(q_len=length)))


@pytest.mark.parametrize("group", ["operators", "functions", "manners", "indexing"])
def test_the_mod_language_passes_through_dynamo(group):
    def model(q, k, v, w):
        t = Tables("cpu", w)
        return [attend(q, k, v, functools.partial(mod, t=t)) for mod in GROUPS[group].values()]

    q, k, v = inputs(5)
    w = torch.randn(2, 2, 3, 5, requires_grad=True)
    assert_same(torch.compile(model, backend="eager", fullgraph=True), model, q[:, :, :3].clone(), k, v, w)


STEPS = range(2, 14)
CHANGING = {
    "int": (lambda q, k, v, n: attend(q, k, v, lambda s, b, h, i, j: s * (j % n)), lambda n: (*inputs(), n)),
    "float": (
        lambda q, k, v, c: attend(q, k, v, lambda s, b, h, i, j: c * torch.tanh(s / c)),
        lambda n: (*inputs(), n / 3),
    ),
    "scale": (lambda q, k, v, c: attend(q, k, v, scale=c), lambda n: (*inputs(), n / 7)),
    "length": (
        lambda q, k, v: attend(q, k, v, lambda s, b, h, i, j: s + j / q.shape[2], window(q, 5)),
        lambda n: inputs(n * n * 2 - 3),
    ),
    "closure": (attend, lambda n: (*inputs(), lambda s, b, h, i, j: s + j // n)),
    "mask built inside": (lambda q, k, v, n: attend(q, k, v, None, window(q, n)), lambda n: (*inputs(), n)),
    "mask built outside": (attend, lambda n: (*inputs(n * 5), None, window(inputs(n * 5)[0], n))),
}


@pytest.mark.parametrize("name", CHANGING)
def test_what_changes_at_every_step_does_not_recompile(name):
    model, arguments = CHANGING[name]
    counter = compile_counter("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for step in STEPS:
        assert_same(compiled, model, *arguments(step))
    assert counter.frame_count <= 4


def test_a_compiled_call_runs_the_program_of_an_eager_one(monkeypatch):
    programs, run = [], plans.forward
    monkeypatch.setattr(plans, "forward", lambda *call: programs.append(plans.specify(*call[:2]).program) or run(*call))
    table = torch.randn(2, 20)
    model = lambda q, k, v, c: attend(q, k, v, lambda s, b, h, i, j: c * torch.tanh(s / c) + table[h][j], window(q, 3))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for c in 1.5, 2.5, 3.5:
        compiled(*inputs(), c)
        model(*inputs(), c)
        assert programs[-1] is programs[-2]


def test_under_cuda_graphs_a_changing_float_is_read_from_the_device(monkeypatch):
    """The meta device stands in for a GPU."""
    serials, dump = [], serial.dump
    monkeypatch.setattr(serial, "dump", lambda trace, _: serials.append(dump(trace, "meta")) or dump(trace))
    model = lambda q, c: attend(q, q, q, lambda s, b, h, i, j: s * c)
    with torch.no_grad():
        torch.compile(model, mode="reduce-overhead", fullgraph=True, dynamic=True)(inputs()[0], 1.5)
    assert [x.device.type for x in serials[-1].scalars] == ["meta"]
    traced = serial.load(serials[-1]._replace(scalars=[torch.empty((), dtype=torch.float64, device="meta")]))
    mod = DenseMod(traced._replace(captures=(torch.tensor(2.5).double(),)), (1, 1, 1, 1), torch.device("cpu"))
    assert mod.score(torch.tensor(3.0), [torch.tensor(0)] * 4, torch.tensor(True)) == 7.5


def test_masks_of_every_kind_go_in_and_come_out():
    import torch.nn.attention.flex_attention as theirs

    compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    q, k, v = inputs()
    expected = window(q, 5)
    built = compiled(window)(q, 5)
    assert type(built) is pliant.BlockMask and built.shape == expected.shape
    assert torch.equal(attend(q, k, v, None, built), attend(q, k, v, None, expected))
    assert torch.equal(built.kv_indices, expected.kv_indices)
    for mask in built, theirs.create_block_mask(causal, 2, None, 20, 20, "cpu", 8):
        assert_same(compiled(attend), attend, q, k, v, None, mask)

    def hand_made(q, k, v):
        lists = window(q, 5)
        indices = lists.kv_indices.flip(-1)
        mask = pliant.BlockMask.from_kv_blocks(lists.kv_num_blocks, indices, None, None, 8, causal, (20, 20))
        return attend(q, k, v, None, mask)

    assert_same(compiled(hand_made), hand_made, q, k, v)

    def dense():
        hiding = functools.partial(lambda reach, s, b, h, i, j: torch.where(i - j < reach, s, -torch.inf), 3)
        mods = pliant.and_masks(causal, expected.mask_mod), causal, hiding
        return torch.stack([pliant.create_mask(mod, 2, None, 20, 20, "cpu") for mod in mods])

    assert torch.equal(compiled(dense)(), dense())


def test_a_decoding_step_slices_its_mask():
    def step(q, k, v, whole, position):
        mask = whole[:, :, position // 8]
        mask.mask_mod, mask.seq_lengths = lambda b, h, i, j: whole.mask_mod(b, h, i + position[0], j), (1, 20)
        return attend(q[:, :, :1], k, v, None, mask)

    compiled, whole = torch.compile(step, backend="aot_eager", fullgraph=True), window(inputs()[0], 5)
    for position in 3, 17:
        assert_same(compiled, step, *inputs(), whole, torch.tensor([position]))


def test_checkpointing_and_autocast_inside_the_graph():
    layer = Layer({"BACKEND": "REFERENCE"})

    def model(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(layer, q, k, v, use_reentrant=False)

    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True), model, *inputs())


def test_a_python_branch_breaks_the_graph_and_is_right():
    model = lambda q, k, v: attend(q.sin(), k, v, lambda s, b, h, i, j: s if i > j else -s, window(q, 7)).cos()
    assert_same(torch.compile(model, backend="aot_eager"), model, *inputs())


def test_a_torch_without_the_private_names_breaks_the_graph(monkeypatch):
    monkeypatch.setattr(dynamo, "IS_SUPPORTED", False)
    layer = Layer({"BACKEND": "REFERENCE"})
    assert_same(torch.compile(layer, backend="aot_eager"), layer, *inputs())


def test_mods_outside_the_language():
    def model(q, k, v, w):
        mask = pliant.create_block_mask(lambda b, h, i, j: torch.gcd(i + 1, j + 1) == 1, 1, 1, 3, 5, "cpu", 2)
        return attend(q, k, v, functools.partial(UNTRACEABLE["cumsum"], t=Tables("cpu", w)), mask), mask.to_dense()

    q, k, v = inputs(5)
    arguments = q[:, :, :3].clone(), k, v, torch.randn(2, 2, 3, 5, requires_grad=True)
    with pytest.warns(FallbackWarning):
        torch.testing.assert_close(
            outcome(torch.compile(model, backend="aot_eager", fullgraph=True), *arguments), outcome(model, *arguments)
        )


def test_errors_of_a_compiled_call():
    table = torch.zeros(7)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with pytest.raises(IndexError, match=r"shape \(7,\)"):
        compiled(*inputs(), lambda s, b, h, i, j: s + table[j])
    with pytest.raises(ValueError, match="Pass B=2"):
        compiled(*inputs(), None, pliant.create_block_mask(lambda b, h, i, j: i + b >= j, None, None, 20, 20, "cpu"))
    with pytest.raises(ValueError, match="created for other lengths"):
        torch.compile(attend, backend="aot_eager")(*inputs(21), None, window(inputs()[0], 3))


# ---- Export


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
def test_export_with_a_dynamic_length(strict, tmp_path):
    layer, length = Layer({"BACKEND": "REFERENCE"}), torch.export.Dim("length", min=2)
    program = torch.export.export(layer, tuple(inputs()), dynamic_shapes=[{2: length}] * 3, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    for length in 5, 300:
        assert_same(loaded, layer, *inputs(length))


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
def test_export_with_a_mask_as_input(strict, tmp_path):
    def documents(size):
        ids = torch.arange(20) // size
        return pliant.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 20, 20, "cpu", 8)

    layer = Layer({"BACKEND": "REFERENCE"})
    torch.export.save(torch.export.export(layer, (*inputs(), documents(3)), strict=strict), tmp_path / "layer.pt2")
    assert_same(torch.export.load(tmp_path / "layer.pt2").module(), layer, *inputs(), documents(13))


def test_opcheck(backend):
    calls = []

    class Recording(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "pliant":
                calls.append((func, args))
            return func(*args, **(kwargs or {}))

    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in backend.inputs(q_len=40))
    with Recording():
        mask = window(q, 11)._adjust(40, 40)
        Layer(backend.options).to(backend.device)(q, k, v, mask)[0].sum().backward()
    assert len({func for func, _ in calls}) == 4
    for func, args in calls:
        is_trained = func is torch.ops.pliant.attention.default
        detach = lambda x, is_trained=is_trained: x.detach().requires_grad_(is_trained and x.requires_grad)
        args = torch.utils._pytree.tree_map_only(torch.Tensor, detach, args)
        if is_trained:  # unless the maxima are wanted, the third result is memory that nobody has written
            args = *args[:10], args[10].replace('"wants_max": false', '"wants_max": true'), *args[11:]
        with deterministic(True):  # or the gradients of two runs would be summed in different orders
            torch.library.opcheck(func, args)
