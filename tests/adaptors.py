"""What the tests of both adaptors share."""

import contextlib

import torch
from oracle import assert_accurate


def assert_agrees(ours, dense, tensors):
    """Holds an output and its gradients to those of `dense` in float64."""

    def results(attention, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = attention(*leaves)
        seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(tensors[0]).to(out.dtype)
        return out.detach(), *torch.autograd.grad(out, leaves, seed)

    got, exact, plain = results(ours, tensors), results(dense, [x.double() for x in tensors]), results(dense, tensors)
    assert got[0].dtype == tensors[0].dtype
    for place, ways in enumerate(zip(got, exact, plain, strict=True)):
        assert_accurate(f"gradient {place - 1}" if place else "output", *ways, tensors[0].dtype)


def calls_of(monkeypatch, module, name):
    """Returns a list that gains the arguments of each call of a module's function."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@contextlib.contextmanager
def without_waiting():
    """Makes it an error for the host to wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
