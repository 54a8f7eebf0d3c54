"""Times transformers' models with `attn_implementation="pliant"` against `"sdpa"`, on random weights."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from tables import row, table

import pliant

IMPLEMENTATIONS = ("sdpa", "pliant")
HEADS = {"llama": "AutoModelForCausalLM", "bert": "AutoModelForMaskedLM", "vit": "AutoModelForImageClassification"}
LLAMA = {"num_hidden_layers": 12, "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}
LLAMA |= {"intermediate_size": 2816, "max_position_embeddings": 16384, "pad_token_id": 0, "eos_token_id": None}
TINY = {"num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 64, "vocab_size": 1000}
TOLERANCE = 0.05  # of the logits' norm: both sides round to bfloat16 in every layer


class Workload(NamedTuple):
    family: str
    batch: int
    length: int  # of the text, or of an image's side
    inputs: Callable[[int, int], dict]
    new_tokens: int = 0  # a training step if there are none


def text(batch: int, length: int) -> dict:
    return {"input_ids": torch.randint(3, 1000, (batch, length))}


def right_padded(batch: int, length: int) -> dict:
    lengths = torch.linspace(length // 2, length, batch).long()
    return text(batch, length) | {"attention_mask": (torch.arange(length) < lengths[:, None]).long()}


def left_padded(batch: int, length: int) -> dict:
    return {name: x.flip(1) for name, x in right_padded(batch, length).items()}


def packed(batch: int, length: int) -> dict:
    document = 1111 * length // 16384
    return text(batch, length) | {"position_ids": (torch.arange(length) % document).expand(batch, -1)}


def images(batch: int, side: int) -> dict:
    return {"pixel_values": torch.randn(batch, 3, side, side, dtype=torch.bfloat16)}


WORKLOADS = {
    "llama_8x512": Workload("llama", 8, 512, text),
    "bert_32x128": Workload("bert", 32, 128, right_padded),
    "vit_64": Workload("vit", 64, 224, images),
    "generate_32": Workload("llama", 8, 500, left_padded, new_tokens=32),
    "llama_16k": Workload("llama", 1, 16384, text),
    "llama_16k_packed": Workload("llama", 1, 16384, packed),
}


@functools.cache
def model_of(family: str, device: str, is_tiny: bool):
    """One model serves both implementations, so that they share weights and their place in memory."""
    sizes = (LLAMA if family == "llama" else {}) | (TINY if is_tiny else {})
    config = transformers.AutoConfig.for_model(family, **sizes, num_labels=1000, use_cache=False)
    with torch.device(device):
        return getattr(transformers, HEADS[family]).from_config(config, dtype=torch.bfloat16)


def train(model, inputs: dict) -> None:
    labels = inputs["input_ids"] if "input_ids" in inputs else inputs["pixel_values"][:, 0, 0, 0].gt(0).long()
    model(**inputs, labels=labels).loss.backward()
    model.zero_grad()


def generate(model, inputs: dict, new_tokens: int, **options):
    return model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, use_cache=True, **options)


@torch.no_grad()
def logits_of(model, inputs: dict, generates: bool) -> torch.Tensor:
    """Without dropout. Generation is told which token to pick, since a near tie would send the two sides apart."""
    model.eval()
    if not generates:
        return model(**inputs).logits[:, -2048:].float()
    options = {"output_logits": True, "return_dict_in_generate": True, "prefix_allowed_tokens_fn": lambda *_: [5]}
    return torch.stack(generate(model, inputs, 3, **options).logits)


def check(model, inputs: dict, generates: bool) -> float:
    """Returns the relative difference between the implementations' logits, and stops if it is too large."""
    results = []
    for implementation in IMPLEMENTATIONS:
        model.set_attn_implementation(implementation)
        results.append(logits_of(model, inputs, generates))
    difference = ((results[1] - results[0]).norm() / results[0].norm()).item()
    if not difference <= TOLERANCE:
        raise SystemExit(f"pliant's logits differ from SDPA's by {difference:.3g} of their norm")
    return difference


def milliseconds(step: Callable, device: str) -> float:
    """By the wall clock, since most rows are bound by the host."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return 1000 * (time.perf_counter() - start)


def median_milliseconds(model, step: Callable, device: str, seconds: float) -> list[float]:
    """Alternates the implementations for at least three rounds, after one that warms up."""
    times = {implementation: [] for implementation in IMPLEMENTATIONS}
    while len(times["sdpa"]) < 4 or sum(sum(samples[1:]) for samples in times.values()) < 1000 * seconds:
        for implementation in IMPLEMENTATIONS[:: -1 if len(times["sdpa"]) % 2 else 1]:
            model.set_attn_implementation(implementation)
            times[implementation].append(milliseconds(step, device))
    return [statistics.median(samples[1:]) for samples in times.values()]


def measure(workload: Workload, is_tiny: bool, seconds: float) -> list[str]:
    family, batch, length, make_inputs, new_tokens = workload
    device = "cpu" if is_tiny else "cuda"
    if is_tiny:
        batch, length, new_tokens = min(batch, 2), min(length, 224), min(new_tokens, 3)
    model = model_of(family, device, is_tiny)
    inputs = {name: x.to(device) for name, x in make_inputs(batch, length).items()}
    difference = check(model, inputs, new_tokens > 0)
    model.train(not new_tokens)
    step = (lambda: generate(model, inputs, new_tokens)) if new_tokens else lambda: train(model, inputs)
    sdpa, ours = median_milliseconds(model, step, device, seconds)
    return [f"{sdpa:.1f}", f"{ours:.1f}", f"{sdpa / ours:.2f}", f"{difference:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=2.5, help="how long to time each row")
    parser.add_argument("--tiny", action="store_true", help="small models on the CPU, to try the script")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("this needs a GPU, or --tiny")
    torch.manual_seed(0)
    pliant.integrations.transformers.register()
    print("CPU" if arguments.tiny else torch.cuda.get_device_name(), "with transformers", transformers.__version__)
    table("workload", "SDPA, ms", "pliant, ms", "speed over SDPA", "difference in logits")
    for name in arguments.workloads:
        row(name, *measure(WORKLOADS[name], arguments.tiny, arguments.seconds))


if __name__ == "__main__":
    main()
