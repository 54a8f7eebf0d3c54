"""Times short rows of many shapes beside SDPA, from CUDA graphs, and prints pliant's speed over SDPA's."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from tables import row, table
from timing import median_milliseconds

import pliant

LENGTHS = [(16, 16), (40, 40), (77, 77), (128, 128), (144, 144), (300, 300), (1024, 1024), (2048, 32), (32, 1024)]
WIDTHS, RULES = (32, 40, 72, 128), ("dense", "causal", "padded")
HEADS, TOKENS = 8, 2**15
LAYERS = 6  # calls in a graph, which share a mask as a model's layers do
sdpa = torch.nn.functional.scaled_dot_product_attention


def both_ways(rule: str, batch: int, q_len: int, kv_len: int) -> dict:
    ends = torch.randint(kv_len // 4, kv_len + 1, (batch,), device="cuda")
    visible = (torch.arange(kv_len, device="cuda") < ends[:, None])[:, None, None]
    mask_mod, arguments = {
        "dense": (None, {}),
        "causal": (pliant.masks.causal, {"is_causal": True}),
        "padded": (lambda b, h, q, k: k < ends[b], {"attn_mask": visible}),
    }[rule]
    mask = mask_mod and pliant.create_block_mask(mask_mod, batch, None, q_len, kv_len)
    return {"pliant": lambda *x: pliant.flex_attention(*x, block_mask=mask), "SDPA": lambda *x: sdpa(*x, **arguments)}


def replayed(call, pool) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    for _ in range(LAYERS):
        call()
    graph.capture_end()
    return graph


def prepare(rule: str, width: int, q_len: int, kv_len: int) -> tuple[dict, list]:
    """Returns the graphs' replays, and what they read."""
    batch, pool = TOKENS // max(q_len, kv_len), torch.cuda.graph_pool_handle()
    like = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
    inputs = [torch.randn(batch, n, HEADS, width, **like).transpose(1, 2) for n in (q_len, kv_len, kv_len)]
    ways, calls, results = both_ways(rule, batch, q_len, kv_len), {}, []
    for name, attend in ways.items():
        out = attend(*inputs)
        backward = lambda out=out: torch.autograd.grad(out, inputs, inputs[0].detach(), retain_graph=True)
        results.append([out, *backward()])
        calls[name, "forward"] = replayed(lambda attend=attend: attend(*inputs), pool).replay
        calls[name, "backward"] = replayed(backward, pool).replay
    for ours, theirs in zip(*results, strict=True):
        if not (ours - theirs).norm() < 2e-2 * theirs.norm():
            raise ValueError(f"pliant and SDPA disagree on {rule}, {width}, {q_len} by {kv_len}")
    return calls, [ways, inputs, [x[0] for x in results]]


def measure(rule: str, width: int, all_prepared, card) -> list[str]:
    torch.cuda.set_stream(torch.cuda.Stream())
    try:
        prepared = [prepare(rule, width, *lengths) for lengths in LENGTHS]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        all_prepared.wait()
    with card:
        times = [median_milliseconds(calls, 3) for calls, _ in prepared]
    return [" / ".join(f"{x['SDPA', way] / x['pliant', way]:.1f}" for way in ("forward", "backward")) for x in times]


def main() -> None:
    cases, context = [(rule, width) for rule in RULES for width in WIDTHS], multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = manager.Barrier(len(cases)), manager.Lock()
        futures = [pool.submit(measure, *case, *shared) for case in cases]
        print(torch.cuda.get_device_name(), "with torch", torch.__version__)
        table("rule", "head size", *[str(q) if q == kv else f"{q} by {kv}" for q, kv in LENGTHS])
        for case, future in zip(cases, futures, strict=True):
            row(*case, *future.result())


if __name__ == "__main__":
    main()
