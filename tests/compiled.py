"""Compares a compiled or transformed model with the eager one, which other tests hold to the oracle."""

import os
import subprocess
import sys

import torch
from torch._dynamo.testing import CompileCounterWithBackend as compile_counter
from torch.utils._pytree import tree_leaves

import pliant

__all__ = ["assert_same", "compile_counter", "outcome", "run_python"]


def outcome(model, *arguments):
    """The outputs, and their gradients by every tensor argument and parameter that has one."""
    outputs = tree_leaves(model(*arguments))
    leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    leaves += model.parameters() if isinstance(model, torch.nn.Module) else ()
    loss = sum(x.float().sin().sum() for x in outputs if x.requires_grad)
    return outputs, torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_same(candidate, model, *arguments):
    """Outputs come from the same kernels. Gradients may be summed in another order."""
    got, expected = outcome(candidate, *arguments), outcome(model, *arguments)
    roundoff = max(2 * torch.finfo(expected[0][0].dtype).eps, 1e-5)
    for x, y in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=roundoff * y.nan_to_num(neginf=0).abs().max().item())


def run_python(source, *arguments, **environment):
    """In a new process, which finds this pliant and the tests' helpers. Returns what it prints."""
    path = os.pathsep.join([os.path.dirname(pliant.__path__[0]), os.path.dirname(__file__)])
    environment = os.environ | environment | {"PYTHONPATH": path}
    done = subprocess.run([sys.executable, "-c", source, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
