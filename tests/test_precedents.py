"""A repeated call skips its checks. Whatever differs from the earlier calls must still take effect."""

import pytest
import torch
from oracle import dense_attention
from torch.utils._python_dispatch import TorchDispatchMode

import pliant
from pliant import attention
from pliant.torch_ops import precedents

LENGTH = 96
causal = lambda b, h, q, k: q >= k


class Repeated:
    """Arguments that have been passed often enough to take the short way."""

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
        inputs = [given[name].double() for name in ("query", "key", "value")]
        expected = dense_attention(*inputs, self.score_mod, given["block_mask"].mask_mod, given.get("scale"))[0]
        for _ in range(3):
            torch.testing.assert_close(self.attend(**changes).double(), expected, atol=2e-2, rtol=2e-2)


@pytest.fixture
def repeated(device):
    return Repeated(device)


def test_a_repeat_is_not_checked_again(repeated, monkeypatch):
    monkeypatch.setattr(attention, "check_call", None)
    monkeypatch.setattr(precedents, "attend", None)
    repeated.assert_right(value=-repeated.arguments["value"])
    assert repeated.attend(return_lse=True)[1].isfinite().all()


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
