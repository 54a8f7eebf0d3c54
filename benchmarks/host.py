"""Times the host: 48 tiny calls, as in the layers of a model, and then their one backward pass."""

import statistics
import time

import torch
from tables import row, table

import pliant

LAYERS, SHAPE, ROUNDS = 48, (2, 4, 128, 64), 60
sdpa = torch.nn.functional.scaled_dot_product_attention


def plain() -> dict:
    return {"SDPA": lambda: sdpa, "pliant": lambda: pliant.flex_attention}


def padded() -> dict:
    """Each side builds its mask anew for every step, as a model does."""
    (batch, _, length, _), ends = SHAPE, torch.tensor([100, 77], device="cuda")

    def theirs():
        mask = (torch.arange(length, device="cuda") < ends[:, None])[:, None, None]
        return lambda *x: sdpa(*x, attn_mask=mask, dropout_p=0.1)

    def ours():
        mask = pliant.create_block_mask(lambda b, h, q, k: k < ends[b], batch, None, length, length)
        return lambda *x: pliant.flex_attention(*x, block_mask=mask, dropout_p=0.1)

    return {"SDPA": theirs, "pliant": ours}


def microseconds(make_attention, inputs: list[torch.Tensor]) -> tuple[float, float]:
    """Returns the time a layer of the forward and of the backward pass."""
    out, key, value = inputs
    torch.cuda.synchronize()
    start = time.perf_counter()
    attend = make_attention()
    for _ in range(LAYERS):
        out = attend(out, key, value)
    middle = time.perf_counter()
    torch.autograd.grad(out, inputs, value)
    torch.cuda.synchronize()
    return (middle - start) * 1e6 / LAYERS, (time.perf_counter() - middle) * 1e6 / LAYERS


def main() -> None:
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    table("workload", "SDPA, µs", "pliant, µs", "speed over SDPA")
    inputs = [torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    for name, sides in ("host_plain", plain()), ("host_padded", padded()):
        rounds = [[microseconds(side, inputs) for side in sides.values()] for _ in range(ROUNDS)]
        medians = [[statistics.median(x) for x in zip(*side, strict=True)] for side in zip(*rounds, strict=True)]
        cells = [f"{forward:.0f} / {backward:.0f}" for forward, backward in medians]
        row(name, *cells, f"{sum(medians[0]) / sum(medians[1]):.2f}")


if __name__ == "__main__":
    main()
