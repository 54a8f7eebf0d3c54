"""Dense attention, written without pliant, and the accuracy rule that holds every back end to it."""

import math

import torch

import pliant


def grid(batch, heads, q_len, kv_len, device):
    sizes = batch, heads, q_len, kv_len
    return [
        torch.arange(n, device=device).view([n if d == axis else 1 for d in range(4)]) for axis, n in enumerate(sizes)
    ]


def dense_attention(q, k, v, score_mod=None, visible=None, scale=None, sinks=None, factors=None, softmax=True):
    """(output, lse, max). Mods run on broadcast index grids. `visible` is a mask mod or a bool tensor.

    `sinks` become one more column of scores. `factors` multiply the weights, as dropout does.
    Both products and the softmax are in the dtype of `q`. The mod and the statistics get at least float32.
    Without a softmax, the statistics are zeros.
    """
    batch, heads, q_len, width = q.shape
    k, v = (x.repeat_interleave(heads // k.shape[1], 1) for x in (k, v))
    positions = grid(batch, heads, q_len, k.shape[2], q.device)
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * (width**-0.5 if scale is None else scale)
    if score_mod is not None:
        scores = score_mod(scores, *positions).to(scores.dtype).expand_as(scores)
    if visible is not None:
        scores = scores.masked_fill(~(visible(*positions) if callable(visible) else visible), -math.inf)
    if not softmax:
        weights = scores.masked_fill(scores.isneginf(), 0) * (1 if factors is None else factors)
        return weights.to(q.dtype) @ v, *[scores.new_zeros(scores.shape[:3])] * 2
    logits = scores
    if sinks is not None:
        logits = torch.cat([scores, sinks.to(scores.dtype).view(-1, 1, 1).expand(batch, -1, q_len, 1)], -1)
    blind = logits.isneginf().all(-1, keepdim=True)
    safe = logits.masked_fill(blind, 0)
    weights = safe.to(q.dtype).softmax(-1).masked_fill(blind, 0)[..., : k.shape[2]]
    out = (weights if factors is None else (weights * factors).to(q.dtype)) @ v
    return out, safe.logsumexp(-1).masked_fill(blind[..., 0], -math.inf), scores.amax(-1)


def outputs_and_gradients(attention, tensors, seeds):
    """`attention(*leaves)` gives (output, lse, ...). The leaves keep the strides of `tensors`.

    Gives one list of results for each seed, a pair of gradients for the output and perhaps for lse.
    """
    leaves = [x.detach().requires_grad_() for x in tensors]
    out, lse, *_ = attention(*leaves)

    def results(grad_out, grad_lse):
        outputs, grads = [out], [grad_out.to(out.dtype)]
        if grad_lse is not None and lse.requires_grad:
            outputs, grads = [out, lse], [*grads, grad_lse.to(lse.dtype)]
        return out.detach(), lse.detach(), *torch.autograd.grad(outputs, leaves, grads, True, materialize_grads=True)

    return [results(*seed) for seed in seeds]


def assert_accurate(name, got, exact, plain, dtype):
    """In 16 bits: at most twice plain PyTorch's error. Otherwise a fixed share of the largest value."""
    assert got.shape == exact.shape, name
    assert torch.equal(got.isneginf(), exact.isneginf()), f"{name}: -inf in the wrong places"
    finite = ~exact.isneginf()
    if not finite.any():
        return
    error = lambda x: (x.double() - exact)[finite].abs().max().item()
    largest = exact[finite].abs().max().item()
    # Where the true value is zero, as dQ is with one key, only the roundoff of terms of size 1 is left.
    allowed = (1e-10 if dtype == torch.float64 else 1e-4) * (largest if largest > 1e-9 else 1)
    if dtype.itemsize == 2:
        allowed = max(allowed, 2 * error(plain))
    assert error(got) <= allowed, f"{name}: error {error(got):.3g}, allowed {allowed:.3g}, largest value {largest:.3g}"


def dropout_pattern(backend, dropout_p, batch, heads, q_len, kv_len, width=64):
    """Which weights the next call of this shape will keep, seen from outside. The generator is left as it was.

    Equal scores and one-hot values show `width` columns at a time.
    """
    like = {"device": backend.device, "dtype": backend.dtypes[0]}
    q, k, v = (torch.zeros(batch, heads, length, width, **like) for length in (q_len, kv_len, kv_len))
    columns = []
    for start in range(0, kv_len, width):
        v.zero_()[:, :, start:].diagonal(0, 2, 3).fill_(1)
        with same_draws(backend.device):
            columns.append(pliant.flex_attention(q, k, v, kernel_options=backend.options, dropout_p=dropout_p) != 0)
    return torch.cat(columns, -1)[..., :kv_len]


def same_draws(device):
    return torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else [])


def contestants(backend, q, k, v, score_mod, mask_mod, trained=(), block_mask=None, visible=None, **options):
    """pliant and the oracle, as functions from `tensors_of` to (output, lse). `check` has the arguments.

    Dropout's pattern holds until something else is drawn.
    """
    sinks, dropout_p, factors = options.get("sinks"), options.get("dropout_p", 0.0), None
    scale, softmax, batch, heads = options.get("scale"), options.get("softmax", True), *q.shape[:2]
    if mask_mod is not None and block_mask is None:
        size = options.get("block_size", 128)
        block_mask = pliant.create_block_mask(mask_mod, batch, heads, q.shape[2], k.shape[2], q.device, size)
    if dropout_p:
        kept = dropout_pattern(backend._replace(name="REFERENCE"), dropout_p, *q.shape[:3], k.shape[2], 256)
        factors = kept.double() / (1 - dropout_p)
    bound = lambda tables: score_mod and (lambda s, b, h, i, j: score_mod(s, b, h, i, j, *tables[: len(trained)]))
    sinks_in = lambda tables: None if sinks is None else tables[-1]

    def ours(q, k, v, *tables):
        arguments = q, k, v, bound(tables), block_mask, scale, True, softmax, backend.options
        with same_draws(backend.device):
            found = pliant.flex_attention(*arguments, dropout_p=dropout_p, sinks=sinks_in(tables), softmax=softmax)
        return found if softmax else (found, found.new_zeros(found.shape[:3]))

    def dense(q, k, v, *tables):
        seen = mask_mod if visible is None else visible
        return dense_attention(q, k, v, bound(tables), seen, scale, sinks_in(tables), factors, softmax)[:2]

    return ours, dense


def tensors_of(q, k, v, options):
    return [q, k, v, *options.get("trained", ()), *([] if options.get("sinks") is None else [options["sinks"]])]


def check_tangents(backend, q, k, v, score_mod=None, mask_mod=None, *, moved=None, **options):
    """Holds the tangents of the output and lse to the oracle. `moved` has the places of the inputs that have one."""
    tensors = tensors_of(q, k, v, options)
    directions = {place: torch.randn_like(tensors[place]) for place in moved or range(len(tensors))}
    ours, dense = contestants(backend, q, k, v, score_mod, mask_mod, **options)

    def tangents(attention, convert=lambda x: x):
        def of_moved(*primals):
            given = dict(zip(directions, primals, strict=True))
            return attention(*[given.get(place, convert(x)) for place, x in enumerate(tensors)])

        primals = tuple(convert(tensors[place]).clone() for place in directions)  # a dual tensor cannot be expanded
        return torch.func.jvp(of_moved, primals, tuple(map(convert, directions.values())))[1]

    ways = tangents(ours), tangents(dense, torch.Tensor.double), tangents(dense)
    for name, got, exact, plain in zip(("tangent of out", "tangent of lse"), *ways, strict=True):
        options.get("judge", assert_accurate)(name, got[None], exact[None], plain[None], q.dtype)


def check(backend, q, k, v, score_mod=None, mask_mod=None, **options):
    """Holds pliant's output, lse and every gradient to the oracle, and returns them.

    `score_mod` takes the `trained` tensors after its five arguments. Options: `block_mask` and what is `visible` under
    it, `scale`, `softmax`, `block_size`, `use_lse`, `use_out` (whether the loss does), `sinks` (whose gradient comes
    last), `dropout_p` (under the reference's pattern), and `judge` for `assert_accurate`.
    """
    sinks, trained = options.get("sinks"), options.get("trained", ())
    tensors = tensors_of(q, k, v, options)
    # The ratio of two rounding errors means little over a few elements, so small problems are sampled again.
    is_small = min(x.numel() for x in tensors) < 16 or q.shape[2] * k.shape[2] < 256
    draws = 16 if q.itemsize == 2 and is_small else 1
    grad_lse = backend.randn(*q.shape[:3]) if options.get("use_lse") else None
    seeds = [(backend.randn(*q.shape[:3], v.shape[3]).to(q.dtype), grad_lse) for _ in range(draws)]
    if not options.get("use_out", True):
        seeds = [(torch.zeros_like(seeds[0][0]), backend.randn(*q.shape[:3])) for _ in range(draws)]
    ours, dense = contestants(backend, q, k, v, score_mod, mask_mod, **options)
    first = outputs_and_gradients(ours, tensors, seeds[:1])[0]
    got = outputs_and_gradients(ours, tensors, seeds)  # a repeat, which finds its plans and its mask's schedules
    for before, after in zip(first[:2], got[0][:2], strict=True):
        torch.testing.assert_close(before, after, rtol=0, atol=0, equal_nan=True)
    exact = outputs_and_gradients(dense, [x.double() for x in tensors], seeds)
    plain = outputs_and_gradients(dense, tensors, seeds) if q.itemsize == 2 else exact
    judge = options.get("judge", assert_accurate)
    names = ["out", "lse", "dq", "dk", "dv", *(f"grad of capture {i}" for i in range(len(trained)))]
    for i, name in enumerate(names if sinks is None else [*names, "grad of sinks"]):
        judge(name, *(torch.stack([draw[i] for draw in way]) for way in (got, exact, plain)), q.dtype)
    assert [x.dtype for x in got[0][2:]] == [x.dtype for x in tensors]
    return list(got[0])
