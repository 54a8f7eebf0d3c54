"""The mod language, against PyTorch running the same mod on 0-d tensors, one position at a time."""

# ruff: noqa: E501, SIM300

import functools
import itertools
import math
import os
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import HALF_DTYPES, Backend, on_hopper
from oracle import check

import pliant
from pliant.errors import FallbackWarning

REFERENCE = Backend("REFERENCE", "cpu", (torch.float64,))
BATCH, Q_LEN, KV_LEN = 2, 3, 5


class Tables:
    """What the mods below capture. `w` is trained."""

    def __init__(self, device, w=None):
        on = functools.partial(torch.tensor, device=device)
        self.w = w = torch.arange(60.0, device=device).sin().view(2, 2, 3, 5) if w is None else w
        self.scalar = w[0, 0, 1, 1]
        self.transposed = w[1, 0].T
        self.strided = w.flatten()[3::7]
        self.expanded = w[0, 0, 0].expand(3, 5)
        self.doc = on([0, 0, 1, 2, 2])
        self.offsets = on([0, 2, 3, 5], dtype=torch.int32)
        self.two = on(2)
        self.bytes = on([250, 3, 128, 0, 77], dtype=torch.uint8)
        self.small = on([120, -128, 5, -3, 0], dtype=torch.int8)
        self.halves = on([0.1, -2.5, 3.0, 0.7, 1.25], dtype=torch.bfloat16)
        self.flags = on([[(q * k + q) % 3 == 0 for k in range(5)] for q in range(3)])
        self.chosen = on([[[q, (2 * q + b) % 5] for q in range(3)] for b in range(2)])


def in_place(s, b, h, q, k, t):
    distance = q - k
    alias = distance
    distance += 2
    distance *= distance
    total = s * 1
    total -= alias / 8
    total /= 2
    return total.add_(t.scalar).clamp_(max=1.0)


def accumulates(s, b, h, q, k, t):
    total = torch.zeros((), device=s.device)
    for power in range(3):
        total = total + t.w[b, h, q, power] * s**power
    count = 0
    for step in 1, 2:
        count += k % (step + 1)
    return total + count


def split(index):
    return index // 2, index % 2


def unpacks(s, b, h, q, k, t):
    (row, column), (other_row, other_column) = split(q), split(k)
    return s * (row - other_row) + (column - other_column)


def branches(s, b, h, q, k, t):
    if q > k:
        return s * 2
    elif s > 0 and not b:
        return s * t.w[b, h, q, k]
    return 0.5 if k == 4 or h == 1 else -s


def guards_its_index(s, b, h, q, k, t):
    if k < 4:
        s = s + t.offsets[k] / 4
    return s


class Scaled:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, s, b, h, q, k, t):
        return s * self.gain + t.scalar


# fmt: off
OPERATORS = {
    "arithmetic": lambda s, b, h, q, k, t: (s + q - k) * (b + 1) / (h + 2) - -s,
    "number on the left": lambda s, b, h, q, k, t: (1 + s) * (2 - s) + 3 * s + 2 / (s * s + 1) + 1.5**s,
    "tensor on the left": lambda s, b, h, q, k, t: t.scalar * s + (t.two - q) + t.two / (k + 1) + (t.two > k),
    "floor division": lambda s, b, h, q, k, t: s + (q - k) // 2 + (k - q) // -3 + 7 // (k + 1) + t.two // (q - 3),
    "remainder": lambda s, b, h, q, k, t: s + (q - k) % 3 + (k - q) % -2 + 7 % (k + 1) + t.two % (q - 3),
    "float division": lambda s, b, h, q, k, t: s.detach() // 0.75 + s % 0.75 + s % -1.25 + (q - k) // 1.5 + 2.5 % (k + 1),
    "powers": lambda s, b, h, q, k, t: s**2 + s**3 / 8 + (s * s + 1) ** -0.5 + (s * s + 1) ** t.scalar + s**0,
    "integer powers": lambda s, b, h, q, k, t: s + (q - k) ** 2 / 8 + 2**q - (k - 2) ** 5 / 32 + (q + 1) ** (k % 3),
    "comparisons": lambda s, b, h, q, k, t: s + (q < k) + 2 * (q <= 1) - (k > 2) * s + (s >= 0.25) + (q == b) - (k != h) * 1,
    "float against int": lambda s, b, h, q, k, t: s + (q < 1.5) + (k >= s) + (2.5 > k),
    "bits": lambda s, b, h, q, k, t: s + ((q & k) + (q | 4) + (5 ^ k) + ~(q - k) + (6 & k) + (1 | q)) / 4,
    "shifts": lambda s, b, h, q, k, t: s + ((q << 2) + ((q - k) >> 1) + (1 << k) + (64 >> k) + (k << q)) / 16,
    "logic": lambda s, b, h, q, k, t: s + (((q > k) | (b == 1)) & ~(h == 1) ^ (k == 2)) + (True & (q > 0)),
    "abs": lambda s, b, h, q, k, t: abs(s) - abs(q - k) + +s,
    "bool arithmetic": lambda s, b, h, q, k, t: (q > k) + s + ((q > 0) + (k > 0)) + (q > 1) * (k > 1) + (q > k) / 2,
    "int over int": lambda s, b, h, q, k, t: s + q / (k + 1) + k / 4,
    "narrow integers wrap": lambda s, b, h, q, k, t: s + (t.bytes[k] + 10) / 64 + (t.small[k] * t.small[q]) / 64,
    "narrow integers promote": lambda s, b, h, q, k, t: s + (t.bytes[k] + t.small[q]) / 64 + (t.bytes[k] * k) / 256,
    "in place": in_place,
}

FUNCTIONS = {
    "where": lambda s, b, h, q, k, t: torch.where(q > k, s, -1.0) + torch.where(s > 0, 2, k) + s.where(k > 1, s * s),
    "where of numbers": lambda s, b, h, q, k, t: s + torch.where(q > k, 0.5, -1) + torch.where(k > 2, 1, 0),
    "clamp": lambda s, b, h, q, k, t: s.clamp(-0.55, 0.7) + torch.clamp(q - k, min=-1) + k.clamp(max=2.5) + s.clip(t.scalar),
    "clamp one side": lambda s, b, h, q, k, t: s.clamp_min(0.1) + torch.clamp_max(s, 0.3) + k.clamp(q, q + 1),
    "extrema": lambda s, b, h, q, k, t: torch.minimum(s, t.scalar) + s.maximum(q - k) + torch.max(q, k) + s.min(-s),
    "abs and sign": lambda s, b, h, q, k, t: s.abs() + torch.abs(q - k) + torch.sign(s) + (q - k).sign(),
    "rounding": lambda s, b, h, q, k, t: s * s.floor() + torch.ceil(s) + torch.round(k / 2) + s.trunc() + k.floor(),
    "exponentials": lambda s, b, h, q, k, t: torch.exp(s / 2) + s.exp2() + torch.expm1(s / 2) + torch.exp2(-k),
    "logarithms": lambda s, b, h, q, k, t: (s * s + 1).log() + torch.log2(k + 1) + torch.log1p(s * s) + (s * s + 2).log10(),
    "roots": lambda s, b, h, q, k, t: torch.sqrt(s * s + 1) + (s * s + k + 1).rsqrt() + q.sqrt(),
    "pow": lambda s, b, h, q, k, t: torch.pow(2, s) + torch.pow(s, 2) + s.pow(k) / 16 + s.square() + (k + 1).reciprocal(),
    "python types": lambda s, b, h, q, k, t: (q / 3).to(int) + (q - k).to(bool) + s.to(float).type_as(other=s),
    "trigonometry": lambda s, b, h, q, k, t: torch.sin(s) + (s * k).cos() + torch.tan(s / 2) + torch.sin(q),
    "sigmoids": lambda s, b, h, q, k, t: torch.tanh(s) + s.sigmoid() + torch.erf(s) + F.sigmoid(s) + F.tanh(s),
    "relu": lambda s, b, h, q, k, t: torch.relu(s) + F.relu(s - 0.5) + (q - k).relu() + F.leaky_relu(s, 0.25),
    "gelu and silu": lambda s, b, h, q, k, t: F.gelu(s) + F.gelu(s, approximate="tanh") + F.silu(s),
    "softplus": lambda s, b, h, q, k, t: F.softplus(s) + F.softplus(s * 16, beta=2) / 16 + F.logsigmoid(s),
    "logical": lambda s, b, h, q, k, t: s + torch.logical_and(q, k > 1) + q.logical_or(s) + torch.logical_xor(b, h) + k.logical_not(),
    "div": lambda s, b, h, q, k, t: torch.div(s, k + 1) + torch.div(q - k, 2, rounding_mode="floor") + (q - k).div(2, rounding_mode="trunc"),
    "float div": lambda s, b, h, q, k, t: s + torch.div(s, 0.75, rounding_mode="trunc") + torch.floor_divide(q - k, 2),
    "remainders": lambda s, b, h, q, k, t: torch.remainder(s, 0.75) + (q - k).remainder(3) + torch.fmod(q - k, 3) + s.fmod(0.75),
    "by name": lambda s, b, h, q, k, t: torch.add(s, q, alpha=2).sub(k).mul(other=0.5) + q.ge(k) + torch.neg(input=s),
    "like": lambda s, b, h, q, k, t: s + torch.ones_like(q) + torch.zeros_like(s) + torch.full_like(k, 2.5) + torch.ones_like(k, dtype=torch.bool),
    "masked_fill": lambda s, b, h, q, k, t: s.masked_fill(q > k, -math.inf),
    "lowest float": lambda s, b, h, q, k, t: torch.where(q <= k, s, torch.finfo(s.dtype).min),
}

MANNERS = {
    "new": lambda s, b, h, q, k, t: s * b.new_ones(()) + q.new_zeros((), dtype=torch.bool) + s.new_full((), 0.5) + s.new_tensor(2),
    "new by keyword": lambda s, b, h, q, k, t: s + b.new_ones(size=(), dtype=torch.bool, device=b.device) + q.new_zeros([]),
    "to": lambda s, b, h, q, k, t: s * k.to(s.dtype) + (s * 2).to(torch.int32) + q.to(s.device) + k.to(s) + q.to(device=s.device, dtype=torch.bool),
    "conversions": lambda s, b, h, q, k, t: s + s.int() + (s * 3).long() + q.float() / 2 + k.bool() + (q > k).double() + q.type_as(s),
    "16-bit conversions": lambda s, b, h, q, k, t: s + (k / 3).bfloat16() + (q / 7).half() + t.halves[k],
    "detach": lambda s, b, h, q, k, t: s * s.detach() + t.w[b, h, q, k].detach() * t.scalar + s.clone(),
    "attributes": lambda s, b, h, q, k, t: s * (len(q.shape) + 1) + s.dim() + t.w.shape[2] + (q.dtype == torch.int64) + t.w[b].shape[0],
    "tensor inside": lambda s, b, h, q, k, t: s * torch.tensor(1.5) + torch.tensor(2, device=s.device) * q + torch.tensor([1.0, 3.0], device=s.device)[b],
    "numpy numbers": lambda s, b, h, q, k, t: s * np.float32(0.5) + q * np.int64(2),
    "work on captures": lambda s, b, h, q, k, t: s * t.w.mean() + t.w.exp()[b, h, q, k] + torch.arange(5, device=s.device)[k],
    "a number": lambda s, b, h, q, k, t: 1.5,
    "an integer": lambda s, b, h, q, k, t: q * k,
}

INDEXING = {
    "tuple": lambda s, b, h, q, k, t: s * t.w[b, h, q, k],
    "chain": lambda s, b, h, q, k, t: s + t.w[b][0][q][k] + t.w[1][h, q][k],
    "nested": lambda s, b, h, q, k, t: s + t.w[b, h, t.doc[k], t.offsets[t.doc[q] + 1] - 1],
    "ints and 0-d tensors": lambda s, b, h, q, k, t: s + t.w[0, h, t.two, k] + t.w[b, -1, q, t.two] + t.doc[t.two],
    "negative": lambda s, b, h, q, k, t: s + t.w[b - 1, h, -q, q - k] + t.strided[-k - 1],
    "0-d capture": lambda s, b, h, q, k, t: s * t.scalar + (k - t.two),
    "views": lambda s, b, h, q, k, t: s * t.transposed[k, q] + t.strided[k + q] + t.expanded[q, k],
    "bool table": lambda s, b, h, q, k, t: torch.where(t.flags[q, k], s, -s) + t.flags[q][4 - k],
    "slices": lambda s, b, h, q, k, t: s + t.w[:, 0, q, k][b] + t.w[..., k][b, h, q] + t.w[b, h, 1:, ::2][1, 2],
    "slice by position": lambda s, b, h, q, k, t: s + t.w[b, h, q, 1:][q] + t.w[b, h, q, ::2][-q],
    "embedding": lambda s, b, h, q, k, t: s + F.embedding(k, t.transposed)[q],
    "element of a vector": lambda s, b, h, q, k, t: s + t.w[b, h, q][0] + t.chosen[b, q][1],
    "any and all": lambda s, b, h, q, k, t: s + (t.chosen[b, q] == k.unsqueeze(-1)).any(-1) + 2 * torch.all(t.chosen[b, q] < k, dim=-1),
    "sum": lambda s, b, h, q, k, t: s + (t.w[b, h, q] * s).sum(-1) + (t.doc <= k).sum() + t.w[b, :, :, k].sum(0)[q],
    "dot": lambda s, b, h, q, k, t: s + torch.dot(t.w[b, h, q], t.w[0, 0, k % 3]),
    "matmul": lambda s, b, h, q, k, t: s + t.w[b, h, q] @ t.w[0, 0, k % 3],
    "one element": lambda s, b, h, q, k, t: s + t.w[b, h, q, k, None].squeeze(-1) + t.w[b, h, q, :1],
    "unpacked": lambda s, b, h, q, k, t: s + sum(x * k for x in t.chosen[b, q]) / 4,
}

PYTHON = {
    "loops": accumulates,
    "tuples": unpacks,
    "numpy on the left": lambda s, b, h, q, k, t: np.float64(2) * s + np.int64(3) * k,
    "partial": functools.partial(lambda gain, s, b, h, q, k, t, *, shift: s * gain + shift * k, 2, shift=0.25),
    "callable object": Scaled(0.5),
    "max and min": lambda s, b, h, q, k, t: max(s, t.scalar) + min(q, k, 1) + max(0, q - k),
    "if": branches,
    "if around an index": guards_its_index,
    "and, or, not": lambda s, b, h, q, k, t: s + ((q > 0 and k > 1) or not h) + (q and k),
    "chained comparison": lambda s, b, h, q, k, t: s * (0 < k < 3) + (q <= k <= q + 1),
    "in": lambda s, b, h, q, k, t: s + (k in (1, 3)),
}
# fmt: on

GROUPS = {"operators": OPERATORS, "functions": FUNCTIONS, "manners": MANNERS, "indexing": INDEXING, "python": PYTHON}
MODS = {name: mod for group in GROUPS.values() for name, mod in group.items()}


def by_position(mod, scores):
    at = lambda position: mod(scores[position].clone(), *torch.tensor(position, device=scores.device))
    values = [at(position) for position in itertools.product(*map(range, scores.shape))]
    values = [torch.as_tensor(x, device=scores.device).to(scores.dtype).reshape(()) for x in values]
    return torch.stack(values).view(scores.shape) + 0 * scores


def check_mods(backend, mods, dtype):
    """Each mod has two heads of one call. The scores are multiples of 1/8, exact in every dtype, with ties and zeros."""

    def score_mod(s, b, h, q, k, w):
        is_oracle = type(s) is torch.Tensor and s.dim()  # whose many tiny operations are quickest on a CPU
        t = Tables("cpu", w.cpu()) if is_oracle else Tables(w.device, w)
        bound = [lambda *position, mod=mod: mod(*position, t) for mod in mods]
        if is_oracle:
            pairs = zip(bound, s.cpu().split(2, 1), strict=True)
            return torch.cat([by_position(*pair) for pair in pairs], 1).to(s.device)
        result = bound[0](s.clone(), b, h % 2, q, k)
        for number, mod in enumerate(bound[1:], 1):
            result = torch.where(h // 2 == number, mod(s.clone(), b, h % 2, q, k), result)
        return result

    q, k, v = backend.inputs(BATCH, 2 * len(mods), Q_LEN, KV_LEN, dtype=dtype)
    q, k = ((x * 2).round().clamp(-4, 4) * (torch.arange(64, device=x.device) == 0) for x in (q, k))
    w = Tables(backend.device).w.to(torch.promote_types(dtype, torch.float32))
    # In 16 bits, steep mods on five keys magnify the output's rounding (docs/limits.md). lse alone shows their slopes.
    check(backend, q, k, v, score_mod, trained=[w], use_lse=True, use_out=dtype.itemsize > 2 or len(mods) > 1)


@pytest.mark.parametrize("name", MODS)
def test_values_and_derivatives(name):
    check_mods(REFERENCE, [MODS[name]], torch.float64)


@pytest.mark.parametrize("group", ["operators", "functions", "manners", "indexing"])
def test_every_back_end_speaks_the_language(backend, group):
    if (backend.name, group) == ("TRITON", "indexing"):
        pytest.skip("Triton takes minutes to compile this many gathers in one mod; the interpreter runs each of them")
    if backend.name == "FLASH" and group != "manners":
        pytest.skip("too large as one mod; the next test takes them one by one")
    dtype = torch.float32 if torch.float32 in backend.dtypes else backend.dtypes[0]
    check_mods(backend, list(GROUPS[group].values()), dtype)


@on_hopper
@pytest.mark.parametrize("name", [name for group in ("operators", "functions", "indexing") for name in GROUPS[group]])
def test_hopper_speaks_the_language(name):
    check_mods(Backend("FLASH", "cuda", HALF_DTYPES), [MODS[name]], torch.bfloat16)


def test_the_gradient_of_clamp_on_a_tie():
    """PyTorch 2.14's, which differs from 2.11's."""
    x, table = torch.zeros(1, 1, 1, 4), torch.zeros(3, requires_grad=True)
    score_mod = lambda s, b, h, q, k: table[k].clamp(0, 1) + table[k + 1].clamp(min=table[k + 2])
    pliant.flex_attention(x, x, x, score_mod, return_lse=True)[1].sum().backward()
    assert table.grad.tolist() == [0, 0.5, 0.5]


def test_a_module_and_its_attributes():
    class Bias(torch.nn.Module):
        def __init__(self, table):
            super().__init__()
            self.table, self.reach = table, 2

        def forward(self, s, b, h, q, k):
            return s + self.table[h, 0, 0, (q - k).clamp(-self.reach, self.reach)]

    check_mods(REFERENCE, [lambda s, b, h, q, k, t: Bias(t.w)(s, b, h, q, k)], torch.float64)


@pytest.mark.parametrize("name", ["comparisons", "bits", "float division", "rounding", "if", "any and all", "nested"])
def test_a_mask_speaks_the_same_language(device, name):
    t = Tables(device)
    mask_mod = lambda b, h, q, k: torch.as_tensor(MODS[name]((q - k) / 4, b, h, q, k, t)) % 2 < 1
    expected = by_position(lambda s, *position: mask_mod(*position), torch.zeros(2, 2, 3, 5, device=device)).bool()
    assert torch.equal(pliant.create_mask(mask_mod, 2, 2, 3, 5, device), expected)
    assert torch.equal(pliant.create_block_mask(mask_mod, 2, 2, 3, 5, device, 1).to_dense().bool(), expected)


# ---- Valid tensor code that is outside the language


@torch.library.custom_op("pliant_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class StraightThrough(torch.autograd.Function):
    """Its backward is not its forward's derivative, so tracing through the forward would be wrong."""

    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def without_grad(s, b, h, q, k, t):
    with torch.no_grad():
        frozen = s * t.w[b, h, q, k]
    return s + frozen


UNTRACEABLE = {
    "cube": lambda s, b, h, q, k, t: cube(s * t.w[b, h, q, k]),
    "autograd.Function": lambda s, b, h, q, k, t: StraightThrough.apply(s * t.w[b, h, q, k]),
    "grad mode": without_grad,
    "zeta": lambda s, b, h, q, k, t: torch.special.zeta(k + 2, s * s + t.scalar + 2),
    "polygamma": lambda s, b, h, q, k, t: (s * s + 1).polygamma(2) if q > k else s,
    "cumsum": lambda s, b, h, q, k, t: s + t.w[b, h, q].cumsum(0)[k],
    "stack": lambda s, b, h, q, k, t: torch.stack([s, -s]).logsumexp(0),
    "nextafter": lambda s, b, h, q, k, t: s + k.half().nextafter(q.half()),
    "softplus": lambda s, b, h, q, k, t: torch.ops.aten.softplus(s),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_other_tensor_code_is_right_with_one_warning(name):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            check_mods(REFERENCE, [UNTRACEABLE[name]], torch.float64)
    (warning,) = (x for x in said if x.category is FallbackWarning)
    what, where = str(warning.message).split(" at ", 1)
    assert name in what and where.startswith(os.path.dirname(__file__))


def test_a_mask_outside_the_language(device):
    backend = Backend("AUTO", device, (torch.float32,))
    mask_mod = lambda b, h, q, k: torch.gcd(q + 1, k + b + 1) == 1
    with pytest.warns(FallbackWarning, match="gcd") as said:
        check(backend, *backend.inputs(q_len=40), mask_mod=mask_mod, block_size=16)
    assert len(said) == 1


def test_a_forced_back_end_does_not_fall_back(backend):
    if backend.name != "REFERENCE":
        with pytest.raises(ValueError, match=r"cannot compile `\.polygamma`"):
            pliant.flex_attention(*backend.inputs(), lambda s, *_: s.polygamma(2), kernel_options=backend.options)
    else:
        with pytest.warns(FallbackWarning):
            pliant.flex_attention(
                *backend.inputs(q_len=3), lambda s, *_: s.polygamma(2), kernel_options=backend.options
            )
