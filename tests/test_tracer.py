"""State in mods: tensors that change in place, values that are kept, and stored tapes."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from conftest import ALL_DTYPES, Backend
from oracle import check, dense_attention, grid
from test_mods import by_position
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pliant
from pliant.compiler.dense import DenseMod
from pliant.compiler.stored_mod import StoredMod
from pliant.compiler.trace.tracer import trace
from pliant.errors import ModError

REFERENCE, CPU = Backend("REFERENCE", "cpu", ALL_DTYPES), torch.device("cpu")


def attend(score_mod=None, mask_mod=None):
    x = torch.randn(1, 1, 4, 8)
    mask = mask_mod and pliant.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 4, 4, "cpu")
    if mask_mod:
        mask.mask_mod = mask_mod
    return pliant.flex_attention(x, x, x, score_mod, mask, kernel_options=REFERENCE.options)


def assert_exact(score_mod):
    """Against PyTorch, one position at a time."""
    scores = torch.randn(1, 1, 4, 4)
    mod = DenseMod(trace(score_mod, None, torch.float32, CPU), scores.shape, CPU)
    got = mod.score(scores, grid(*scores.shape, CPU), torch.tensor(True))
    torch.testing.assert_close(got.expand_as(scores), by_position(score_mod, scores))


# ---- Tensors that change in place


@torch.library.custom_op("pliant_tests::halve", mutates_args=("x",))
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


WRITES = {
    "operator": lambda w: w.__imul__(0.5),
    "method": lambda w: w.mul_(0.5),
    "item": lambda w: w.__setitem__(1, 7.0),
    "view": lambda w: w.view(2, 2).T[1].zero_(),
    "detached": lambda w: w.detach().neg_(),
    "data": lambda w: w.data.add_(1),
    "new data": lambda w: setattr(w, "data", torch.ones(4)),
    "out": lambda w: torch.mul(w, 3, out=w),
    "inplace": lambda w: F.hardtanh(w, inplace=True),
    "foreach": lambda w: torch._foreach_add_([w], 1),
    "init": lambda w: torch.nn.init.constant_(w, 2),
    "aten": lambda w: torch.ops.aten.mul_.Scalar(w, 2),
    "custom op": halve,
    "custom op by name": torch.ops.pliant_tests.halve,
    "numpy": lambda w: w.numpy().fill(3),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_each_read_sees_the_value_of_its_moment(name, mode):
    def score_mod(s, b, h, i, j):
        w = torch.arange(1.0, 5.0)
        element, through_view, vector = w[j].clone(), w[1] * (i == j), w * s
        WRITES[name](w)
        return element + through_view + vector.sum() + w[i] * s

    with mode():
        assert_exact(score_mod)


def test_a_weight_that_decays_in_place(backend):
    def score_mod(s, b, h, i, j, table):
        w = table[0] * 1
        for distance in range(3):
            s = s + w * (i == j + distance)
            w *= 0.5
        return s

    table = torch.ones(1, device=backend.device)
    check(backend, *backend.inputs(q_len=40), score_mod, trained=[table])


def test_a_number_in_a_tensor_on_the_host_decays_in_place(usual_backend):
    def score_mod(s, b, h, i, j):
        w = torch.ones(())
        s = s + w * (i == j)
        w *= 0.5
        return s + w * (i == j + 1)

    check(usual_backend, *usual_backend.inputs(q_len=40), score_mod)


def test_a_write_under_transforms_and_compile():
    def score_mod(s, b, h, i, j, table):
        w = table * 1
        s = s + w * (i == j)
        w *= 0.5
        return s + w * (i == j + 1)

    x, table = torch.randn(1, 1, 4, 8), torch.tensor(2.0)
    bound = lambda w: lambda s, b, h, i, j: score_mod(s, b, h, i, j, w)
    ours = lambda w: pliant.flex_attention(x, x, x, bound(w), kernel_options=REFERENCE.options).square().sum()
    dense = lambda w: dense_attention(x, x, x, bound(w))[0].square().sum()
    torch.testing.assert_close(torch.func.grad(ours)(table), torch.func.grad(dense)(table))
    torch.testing.assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True)(table), dense(table))


def test_a_real_tensor_stands_for_the_score_that_was_put_in_it():
    def score_mod(s, b, h, i, j):
        w = alias = torch.ones(())
        s = s + w * (i == j)
        w.mul_(s)
        w += j
        alias.add_(1)
        return s + alias * 2 + w if i > j else alias

    assert_exact(score_mod)


def test_a_change_that_cannot_be_followed_raises():
    shared = torch.ones(())

    def through_a_view(s, b, h, i, j):
        w = torch.ones(4)
        w[0].add_(s)
        return w[j]

    def in_each_branch(s, b, h, i, j):
        s = s * shared
        shared.mul_(0.5)
        return s if i > j else -s

    for score_mod in through_a_view, in_each_branch:
        with pytest.raises(ModError, match="changed in place"):
            attend(score_mod)


# ---- Values that are kept

TABLE = torch.randn(4, 4)
USES = {
    "result": lambda kept, s, j: kept,
    "left": lambda kept, s, j: kept + s,
    "right": lambda kept, s, j: s - kept,
    "alone": lambda kept, s, j: kept * 2,
    "general operator": lambda kept, s, j: s % (kept + 1),
    "function": lambda kept, s, j: torch.maximum(s, kept),
    "condition": lambda kept, s, j: s.where(kept, 0),
    "choice": lambda kept, s, j: torch.where(j > 0, s, kept),
    "tensor on the left": lambda kept, s, j: s + TABLE[0, 0] * kept,
    "tensor compared": lambda kept, s, j: s + (TABLE[0, 0] == kept),
    "index": lambda kept, s, j: s + TABLE[j, kept],
    "index of a vector": lambda kept, s, j: s + TABLE[j][kept],
    "branch": lambda kept, s, j: s if kept else -s,
    "in place": lambda kept, s, j: s.add_(kept),
    "fill": lambda kept, s, j: s + torch.full_like(s, kept),
}
KEPT = {"integer": lambda i, j: (i - j).abs(), "bool": lambda i, j: i > j, "vector": lambda i, j: TABLE[i, :1].long()}


@pytest.mark.parametrize("kind", KEPT)
@pytest.mark.parametrize("use", USES)
def test_a_value_kept_from_an_earlier_call_raises(use, kind):
    memo = []
    attend(lambda s, b, h, i, j: memo.append(KEPT[kind](i, j)) or s)
    with pytest.raises(ModError, match=r"after the mod returned, at .*test_tracer\.py"):
        attend(lambda s, b, h, i, j: USES[use](memo[0], s, j))


def test_a_value_kept_for_the_other_mod_or_another_path_raises():
    memo = []
    with pytest.raises(ModError, match="after the mod returned"):
        attend(lambda s, b, h, i, j: memo.append(s) or s, lambda b, h, i, j: i > memo[0])

    def first_path_decides(s, b, h, i, j):
        memo.append(i if i > j else j)
        return s + memo[1]

    with pytest.raises(ModError, match="after the mod returned"):
        attend(first_path_decides)


# ---- Stored tapes


def stored_documents():
    ids = torch.tensor([0.0, 0.0, 1.0, 1.001])
    return StoredMod(*trace(None, lambda b, h, i, j: (ids[i] == ids[j]) & (i - j < 2), torch.float32, CPU)[:3])


def test_a_stored_mod_is_not_replayed():
    stored = stored_documents()
    assert trace(None, stored, torch.float32, CPU).entries is stored.entries
    assert torch.equal(pliant.create_mask(stored, 1, 1, 4, 4, "cpu")[0, 0], stored(*grid(1, 1, 4, 4, CPU))[0, 0])


@pytest.mark.parametrize("change", [torch.Tensor.bfloat16, torch.Tensor.double, lambda x: x[:, None]])
def test_a_stored_mod_whose_capture_has_changed_is_replayed(change):
    entries, numbers, (ids,) = vars(stored_documents()).values()
    stored = StoredMod(entries, numbers, [change(ids)])
    expected = by_position(lambda s, *position: stored(*position), torch.zeros(1, 1, 4, 4)).bool()
    assert torch.equal(pliant.create_block_mask(stored, 1, 1, 4, 4, "cpu", 1).to_dense().bool(), expected)


def test_a_stored_mod_in_a_float64_call():
    check(REFERENCE, *REFERENCE.inputs(q_len=4, dtype=torch.float64), mask_mod=stored_documents())


def test_a_changing_float_never_reaches_the_device_as_float64():
    """The meta device stands in for Apple's MPS, which refuses float64."""
    made, meta = set(), torch.device("meta")

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            made.update(x.dtype for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_meta)
            return result

    for c in 1.5, 2.5, -0.0:
        mod = DenseMod(
            lambda s, b, h, i, j, c=c: s * c + (i > c) + s.logical_and(s.new_full((), c)),
            (1, 1, 4, 4),
            meta,
            torch.float32,
        )
        with Noting():
            mod.score(torch.empty(4, 4, device=meta), grid(1, 1, 4, 4, meta), torch.ones((), dtype=torch.bool))
    assert torch.float32 in made and torch.float64 not in made


FREED = {
    "indexed": lambda t: lambda s, b, h, q, k: s + t[k],
    "computed with first": lambda t: lambda s, b, h, q, k: s + t.clone()[k],
    "in a list": lambda t: lambda s, b, h, q, k: s + torch.cat([t, t])[k],
    "outside the language": lambda t: lambda s, b, h, q, k: s.cumsum(0) + t.clone()[k],
}


@pytest.mark.filterwarnings("ignore::pliant.errors.FallbackWarning")
@pytest.mark.parametrize("name", FREED)
def test_a_capture_whose_storage_was_freed(backend, name):
    table = torch.nn.Parameter(backend.randn(9))
    table.untyped_storage().resize_(0)
    score_mod, inputs = FREED[name](table), backend.inputs(q_len=9)
    options = None if name == "outside the language" else backend.options
    with pytest.raises(RuntimeError, match=r"shape \(9,\) whose storage has been freed"):
        pliant.flex_attention(*inputs, score_mod, kernel_options=options)
    for create in pliant.create_mask, pliant.create_block_mask:
        with pytest.raises(RuntimeError, match="storage has been freed"):
            create(lambda b, h, q, k: score_mod(q.float(), b, h, q, k) > 0, 1, 1, 9, 9, backend.device)


def test_a_capture_that_is_freed_before_the_backward_pass(backend):
    table, (q, k, v) = backend.randn(9), backend.inputs(q_len=9)
    out = pliant.flex_attention(q.requires_grad_(), k, v, FREED["indexed"](table), kernel_options=backend.options)
    table.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        out.sum().backward()
