"""A repeated call reuses its plan. Whatever differs from the earlier calls must still take effect."""

import pytest
import torch
from oracle import assert_accurate, dense_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import pliant
from pliant.backends import plans

LENGTH = 96
causal = lambda b, h, q, k: q >= k


class Repeated:
    """Arguments that have been passed before."""

    def __init__(self, device):
        q, k, v = torch.randn(3, 2, 2, LENGTH, 64, device=device).bfloat16()
        self.table, self.gain = torch.randn(2, LENGTH, device=device), 0.5
        self.arguments = {"query": q, "key": k, "value": v, "block_mask": self.mask(causal, device)}
        for _ in range(3):
            self.attend()

    def mask(self, mask_mod, device, batch=None, length=LENGTH):
        return pliant.create_block_mask(mask_mod, batch, None, length, length, device, 32)

    def score_mod(self, s, b, h, q, k):
        return s * self.gain + self.table[h, k]

    def attend(self, **changes):
        return pliant.flex_attention(**{"score_mod": self.score_mod} | self.arguments | changes)

    def assert_right(self, **changes):
        given = self.arguments | changes
        inputs, rest = (
            [given[name] for name in ("query", "key", "value")],
            (given["block_mask"].mask_mod, given.get("scale")),
        )
        exact = dense_attention(*[x.double() for x in inputs], self.score_mod, *rest)[0]
        plain = dense_attention(*inputs, self.score_mod, *rest)[0]
        for _ in range(2):
            assert_accurate("out", self.attend(**changes), exact, plain, torch.bfloat16)


@pytest.fixture
def repeated(device):
    return Repeated(device)


def test_no_repeat_is_planned_again(backend, monkeypatch):
    """With gradients, dropout, sinks and a trained table, under a new mask each time, and in two layouts by turns."""
    inputs = backend.inputs(q_len=LENGTH)
    layouts = inputs, [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    table, sinks = (torch.randn(size, device=backend.device, requires_grad=True) for size in (LENGTH, 2))

    def step(tensors):
        ends = torch.randint(LENGTH, (2,), device=backend.device)
        mask = pliant.create_block_mask(lambda b, h, q, k: k <= ends[b], 2, None, LENGTH, LENGTH, backend.device)
        arguments = *[x.requires_grad_() for x in tensors], lambda s, b, h, q, k: s + table[k], mask
        out = pliant.flex_attention(*arguments, kernel_options=backend.options, dropout_p=0.1, sinks=sinks)
        out.backward(torch.ones_like(out))

    step(layouts[0]), step(layouts[1])
    monkeypatch.setattr(plans, "_planned", lambda *_: pytest.fail("it planned again"))
    step(layouts[0]), step(layouts[1])


@pytest.fixture
def schedules(monkeypatch):
    """For each call, where its back end would keep the mask's schedules."""
    found, run = [], plans.forward
    monkeypatch.setattr(plans, "forward", lambda *call: found.append(call[1].tiles.schedules()) or run(*call))
    return found


def test_a_mask_keeps_its_schedules_after_a_look_at_its_leaves(repeated, schedules):
    mask = repeated.arguments["block_mask"]
    tree_leaves(mask)
    for same in mask, tree_map(lambda x: x, mask):
        repeated.attend(block_mask=same), repeated.attend(block_mask=same)
        assert schedules[-1] is schedules[-2]


def test_a_write_to_a_masks_leaves_takes_effect(repeated, schedules):
    (planes,) = tree_leaves(repeated.arguments["block_mask"])
    repeated.assert_right()
    planes.zero_()
    assert not repeated.attend().any() and not repeated.attend().any()
    assert schedules[-1] is not schedules[-2]  # a graph could repeat the write unseen


def test_other_tensors_numbers_and_masks(repeated, device):
    q, k, v, _ = repeated.arguments.values()
    repeated.assert_right(key=k.mT.contiguous().mT)
    repeated.assert_right(value=v[..., :32])
    repeated.assert_right(key=q, value=q)
    repeated.assert_right(query=torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q))
    repeated.assert_right(value=torch._neg_view(v))
    repeated.assert_right(scale=0.3, kernel_options={})
    repeated.assert_right(block_mask=repeated.mask(lambda b, h, q, k: k >= q, device))
    repeated.gain = 1.5
    repeated.assert_right()
    repeated.table = torch.randn(LENGTH + 5, 2, device=device).T
    repeated.assert_right()


def test_other_arguments_are_still_refused(repeated, device):
    with pytest.raises(ValueError, match="same batch size"):
        repeated.attend(value=repeated.arguments["value"][:, :, 1:])
    with pytest.raises(ValueError, match="other lengths"):
        repeated.attend(block_mask=repeated.mask(causal, device, length=LENGTH - 1))
    with pytest.raises(ValueError, match="B=None"):
        repeated.attend(block_mask=repeated.mask(lambda b, h, q, k: q + b >= k, device))
    with pytest.raises(TypeError, match="must be a function"):
        repeated.attend(score_mod=3)


def test_a_mask_edited_in_place(repeated):
    mask = repeated.arguments["block_mask"]
    mask.kv_num_blocks.zero_(), mask.full_kv_num_blocks.zero_()
    assert not repeated.attend().any()


def test_a_capture_that_starts_to_train(repeated):
    repeated.table.requires_grad_()
    with torch.no_grad():
        repeated.assert_right()
    for _ in range(3):
        assert torch.autograd.grad(repeated.attend().sum(), repeated.table)[0].any()


def test_autocast_and_modes_still_apply(repeated, device):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    seen = []
    with Watcher():
        repeated.attend()
    assert "pliant.attention.default" in seen
    for dtype in [torch.bfloat16] * 3 + [torch.float16]:
        with torch.autocast(device, dtype):
            assert repeated.attend().dtype == dtype


def test_a_trained_scale_is_not_dropped_in_silence():
    x = torch.randn(1, 1, 8, 16)
    with pytest.warns(UserWarning, match="`scale` gets no gradient"):
        pliant.flex_attention(x, x, x, scale=torch.ones((), requires_grad=True))
