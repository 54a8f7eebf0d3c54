"""Gives the tokens a second of transformers' continuous batching, on pliant and on SDPA."""

import argparse
import functools

import torch
import transformers
from models import IMPLEMENTATIONS, milliseconds, model_of
from tables import row, table

import pliant


def serve(model, prompts: list[list[int]], new_tokens: int, uses_graphs: bool) -> None:
    generation = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    engine = transformers.ContinuousBatchingConfig(num_blocks=512, max_batch_tokens=2048, use_cuda_graph=uses_graphs)
    results = model.generate_batch(prompts, generation, engine, progress_bar=False)
    if [len(result.generated_tokens) for result in results.values()] != [new_tokens] * len(prompts):
        raise SystemExit("the engine did not finish every request")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", action="store_true", help="let the engine capture CUDA graphs")
    parser.add_argument("--tiny", action="store_true", help="a small model on the CPU, to try the script")
    arguments = parser.parse_args()
    device, requests, new_tokens = ("cpu", 3, 2) if arguments.tiny else ("cuda", 64, 64)
    torch.manual_seed(0)
    pliant.integrations.transformers.register()
    model = model_of("llama", device, arguments.tiny).eval()
    prompts = [torch.randint(3, 1000, (int(length),)).tolist() for length in torch.randint(100, 1500, (requests,))]
    step = functools.partial(serve, model, prompts, new_tokens, arguments.graphs)
    table("implementation", "new tokens a second")
    for name in IMPLEMENTATIONS:
        paged = f"paged|{name}"  # as transformers 5.17 has it
        model.set_attn_implementation(paged if paged in transformers.AttentionInterface() else name)
        fastest = min(milliseconds(step, device) for _ in range(2))  # the first compiles
        row(name, f"{1000 * requests * new_tokens / fastest:.0f}")


if __name__ == "__main__":
    main()
