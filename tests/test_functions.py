"""Element-wise functions over their whole range, against PyTorch in float64: values, edge values and derivatives."""

import contextlib
import functools
import itertools
import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
from conftest import ALL_DTYPES, Backend
from oracle import check
from torch import special

import pliant
from pliant.compiler.ir.ops import OPS
from pliant.compiler.ir.special import EXPANSIONS
from pliant.compiler.stored_mod import StoredMod
from pliant.compiler.trace import serial
from pliant.compiler.trace.tracer import trace
from pliant.errors import UntraceableError

pytestmark = pytest.mark.filterwarnings("error::pliant.errors.FallbackWarning")

REFERENCE, CPU = Backend("REFERENCE", "cpu", ALL_DTYPES), Backend("CPU", "cpu", ALL_DTYPES)
SIZES = 1e-30, 1e-6, 0.003, 0.019, 0.07, 0.3, 0.5, 0.8, 0.99, 1 - 2**-20, 1, 1.3, 2, 2.75, 3, 6, 9.4, 21.5, 41.25, 120.5
EDGES = 0.0, -0.0, math.inf, -math.inf, math.nan
POINTS = [*SIZES, *(-x for x in SIZES), *EDGES]
PAIRS = list(itertools.product([*EDGES, 0.3, -1, 2.75, -41.25], repeat=2))


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = {
    **named(torch, "asin acos atan sinh cosh asinh acosh atanh erfc erfinv lgamma digamma i0 logit sinc"),
    **named(torch, "frac fix deg2rad rad2deg angle signbit isposinf isneginf isreal nan_to_num"),
    **named(special, "erfcx i1 i0e i1e ndtri log_ndtr entr spherical_bessel_j0 modified_bessel_i0 modified_bessel_i1"),
    **named(special, "bessel_j0 bessel_j1 bessel_y0 bessel_y1"),
    **named(F, "elu celu selu rrelu hardtanh relu6 hardsigmoid hardswish hardshrink softshrink softsign mish"),
    "ndtr": lambda x: special.ndtr(x.clamp(min=-2.125)),  # below that, PyTorch's own loses digits
    "tanhshrink": lambda x: F.tanhshrink(x) + x,
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "options": lambda x: F.elu(x, 0.5) + F.celu(x, alpha=2.0) + F.hardtanh(x, -2.0, 0.5) + x.hardshrink(2.0),
    "in place": lambda x: F.elu_(x * 2) + F.selu(x.clone(), inplace=True) + x.clone().atan_(),
    "clipped logit": lambda x: special.logit(x, eps=0.125),
    "decimals": lambda x: torch.round(x * 1.01, decimals=1) + special.round(x, decimals=-1),
    "replacements": lambda x: x.nan_to_num(2.0, neginf=-3.0, posinf=4.0),
    "mvlgamma": lambda x: special.multigammaln(x.nan_to_num(1, 2, 3).abs() + 1.5, 3),
    "mantissa": lambda x: torch.frexp(x).mantissa,
    "exponent": lambda x: x.frexp()[1],
    "aliases": lambda x: x.arctan() + torch.arcsinh(x) + special.gammaln(x * x + 3) + special.psi(x * x + 3),
}
BINARY = {
    **named(torch, "atan2 hypot copysign logaddexp logaddexp2 xlogy fmax fmin isclose"),
    # It has a derivative only in the later releases of PyTorch.
    "nextafter": torch.nextafter if torch.__version__ >= (2, 14) else lambda x, y: x.detach().nextafter(y.detach()),
    "xlog1py": special.xlog1py,
    "ldexp": torch.ldexp,
    "heaviside": lambda x, y: torch.heaviside(x.detach(), y.detach()),
    "float_power": lambda x, y: torch.float_power(x.abs() + 1, y / 8),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25) + x.lerp(y, weight=x.cos()),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2) + torch.addcdiv(y, x, y),
    "prelu": F.prelu,
}
FUNCTIONS = UNARY | BINARY
# In float64, PyTorch cuts trigamma's series short, takes hardsigmoid's slope from float32, and lets sinc's cancel.
PYTORCHS_ERROR = {"digamma": 1e-9, "aliases": 1e-9, "hardsigmoid": 1e-8, "sinc": 1e-10}


def operands(name, dtype):
    """They are float32 numbers in either dtype."""
    columns = [POINTS] if name in UNARY else zip(*PAIRS, strict=True)
    return [torch.tensor(column).to(dtype) for column in columns]


def expected(name, dtype):
    """Values and slopes, from 0-d tensors as a mod has them."""
    xs = [x.requires_grad_() for x in operands(name, torch.float64)]
    y = torch.stack([FUNCTIONS[name](*point) for point in zip(*xs, strict=True)]).double()
    slopes = torch.autograd.grad(y.sum(), xs, materialize_grads=True) if y.requires_grad else [0 * x for x in xs]
    return y.detach().to(dtype), [slope.detach().to(dtype) for slope in slopes]


def bessel(name):
    """PyTorch's own has only seven digits between 5 and 10, in float64 too."""
    function, order = getattr(mpmath, f"bessel{name[-2]}"), int(name[-1])
    pairs = zip(*operands(name, torch.float64), expected(name, torch.float64)[0], strict=True)
    return torch.tensor(
        [float(function(order, x.item()) if y.isfinite() else y) for x, y in pairs], dtype=torch.float64
    )


def finite(y):
    """A score that tells the edge values apart, and that softmax takes."""
    return torch.where(y != y, 1234.5, torch.where(y.abs() > 1e30, y.detach().sign() * 1e30, y))


def computed(backend, names, dtype):
    """With one key, lse is the score. A function has a head, and a point has a query.

    Large values are scaled down, since attention has no usable gradient where a score is near 1e9.
    """
    sizes = torch.stack([finite(expected(name, dtype)[0]).abs().clamp(min=1) for name in names]).to(backend.device)
    tables = torch.stack([torch.stack(operands(name, dtype)) for name in names]).to(backend.device).requires_grad_()

    def score_mod(s, b, h, q, k):
        for head, name in enumerate(names):
            y = FUNCTIONS[name](*torch.where(h == head, tables[h, :, q], 0.5)).to(dtype)
            s = torch.where(h == head, finite(y), s)
        return s / sizes[h, q]

    q, k, v = backend.inputs(1, len(names), tables.shape[2], 1, dtype=dtype)
    _, lse = pliant.flex_attention(q, k, v, score_mod, return_lse=True, kernel_options=backend.options)
    slopes = torch.autograd.grad(lse.sum(), tables)[0] * sizes[:, None]
    return (lse[0].detach() * sizes).cpu(), slopes.cpu()


def assert_right(backend, names, dtype):
    for name, values, slopes in zip(names, *computed(backend, names, dtype), strict=True):
        exact, exact_slopes = expected(name, dtype)
        if name.startswith("bessel") and backend is CPU:
            exact = bessel(name)
        close = functools.partial(torch.testing.assert_close, **tolerance(name, dtype))
        close(values, finite(exact), msg=lambda text, name=name: f"{name}: {text}")
        # Where a value or a slope is not finite, neither is attention's gradient.
        is_ordinary = (exact.abs() < 1e30) & (torch.stack(exact_slopes).abs() < 1e30).all(0)
        is_ordinary &= ~torch.stack(operands(name, dtype)).isnan().any(0)
        for slope, exact_slope in zip(slopes, exact_slopes, strict=True):
            close(slope[is_ordinary], exact_slope[is_ordinary], msg=lambda text, name=name: f"slope of {name}: {text}")


def tolerance(name, dtype):
    if dtype == torch.float32:
        return {"rtol": 1e-4, "atol": 1e-5}
    return dict.fromkeys(("rtol", "atol"), PYTORCHS_ERROR.get(name, 1e-11))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function(name, dtype):
    assert_right(REFERENCE, [name], dtype)


OWN_OPS = {
    arity: [name for name in group if name in OPS | EXPANSIONS] for arity, group in enumerate((UNARY, BINARY), 1)
}


@pytest.mark.parametrize("arity", OWN_OPS)
def test_every_back_end_has_the_functions(backend, arity):
    if torch.float32 not in backend.dtypes:
        pytest.skip("masks are built from the same CUDA functions, and the next two tests cover them")
    assert_right(backend, OWN_OPS[arity], torch.float32)


@pytest.mark.parametrize("arity", OWN_OPS)
def test_the_host_has_them_in_float64(arity):
    assert_right(CPU, OWN_OPS[arity], torch.float64)


def is_right_mod(names, device):
    points = torch.stack([torch.stack(operands(name, torch.float32)) for name in names]).to(device)
    exact = torch.stack([expected(name, torch.float32)[0] for name in names]).to(device)

    def is_right(b, h, q, k):
        y = sum(torch.where(h == head, FUNCTIONS[name](*points[h, :, q]), 0) for head, name in enumerate(names))
        return torch.isclose(finite(y), finite(exact[h, q]), 1e-4, 1e-5)

    return is_right, (1, *exact.shape, 1)


@pytest.mark.parametrize("arity", OWN_OPS)
def test_masks_have_the_functions(device, arity):
    mask_mod, extents = is_right_mod(OWN_OPS[arity], device)
    is_right = pliant.create_block_mask(mask_mod, *extents, device, 1).to_dense()[0, :, :, 0]
    assert [name for name, row in zip(OWN_OPS[arity], is_right, strict=True) if not row.all()] == []


def test_functions_of_the_score(backend):
    score_mod = lambda s, b, h, q, k: s.atan() + torch.logaddexp(s, (q - k) / 64) + F.elu(s).asinh()
    check(backend, *backend.inputs(q_len=40), score_mod)


@pytest.mark.parametrize("arity", OWN_OPS)
def test_they_are_stored_and_replayed(arity):
    mask_mod, extents = is_right_mod(OWN_OPS[arity], "cpu")
    stored = StoredMod(*serial.load(serial.dump(trace(None, mask_mod, torch.float32, torch.device("cpu"))))[:3])
    assert pliant.create_mask(pliant.and_masks(stored), *extents, "cpu").all()


@pytest.mark.filterwarnings("ignore:the in-place operation")
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bfloat16], ids=str)
def test_result_types(dtype):
    wrong = []
    for name, function in FUNCTIONS.items():
        arity, types = 1 if name in UNARY else 2, []
        with contextlib.suppress(RuntimeError, UntraceableError):  # PyTorch has no such kernel, or it is nextafter
            wanted = function(*[torch.ones((), dtype=dtype)] * arity).dtype
            noting = lambda b, h, q, k: types.append(function(*[q.to(dtype)] * arity).dtype) or True  # noqa: B023
            trace(None, noting, torch.float32, torch.device("cpu"))
            wrong += [] if types == [wanted] else [name]
    assert wrong == []
