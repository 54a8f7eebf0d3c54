"""Fine-tunes SmolLM2 on documents that are packed into rows, with no attention from one document to another."""

import argparse
import random
import sys
import time
from pathlib import Path

import torch
from corpus import CorpusError, read_texts
from transformers import AutoModelForCausalLM, AutoTokenizer

import pliant

IGNORED = -100  # as a label


def packed_batch(documents: list[list[int]], rows: int, length: int, device: str) -> dict:
    """Random stretches of documents, end to end. A position of 0 is all that tells transformers where one starts."""
    tokens, positions = [], []
    while len(tokens) < rows * length:
        document = random.choice(documents)
        size = min(random.randint(2, length // 2), len(document), length - len(tokens) % length)
        start = random.randint(0, len(document) - size)
        tokens += document[start : start + size]
        positions += range(size)
    input_ids, position_ids = torch.tensor([tokens, positions], device=device).view(2, rows, length)
    labels = input_ids.masked_fill(position_ids == 0, IGNORED)
    return {"input_ids": input_ids, "position_ids": position_ids, "labels": labels, "use_cache": False}


@torch.no_grad()
def loss_with(implementation: str, model, batch: dict) -> float:
    model.set_attn_implementation(implementation)
    return model(**batch).loss.item()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, help="a folder of UTF-8 files; by default, Python's standard library")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--rate", type=float, default=5e-5, help="the learning rate")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    arguments = parser.parse_args()
    if arguments.rows < 1 or arguments.length < 4:
        parser.error("--rows must be at least 1, and --length at least 4")
    return arguments


def main() -> None:
    arguments, device = parse_arguments(), "cuda" if torch.cuda.is_available() else "cpu"
    random.seed(0)
    pliant.integrations.transformers.register()
    try:
        texts = read_texts(arguments.data)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, attn_implementation="pliant")
    except (CorpusError, OSError) as error:
        sys.exit(str(error))
    model.to(device).train()
    documents = tokenizer(texts, verbose=False).input_ids
    shape = arguments.rows, arguments.length, device

    probe = packed_batch(documents, *shape)
    eager, before = loss_with("eager", model, probe), loss_with("pliant", model, probe)
    print(f"{len(documents)} documents. Loss on a fixed batch: {before:.4f}, and {eager:.4f} with eager attention")
    optimizer = torch.optim.AdamW(model.parameters(), arguments.rate, fused=True)
    for step in range(1, arguments.steps + 1):
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(**packed_batch(documents, *shape)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}, {time.perf_counter() - start:.2f} s", flush=True)
    print(f"Loss on the fixed batch: {before:.4f} -> {loss_with('pliant', model, probe):.4f}")
    if arguments.save:
        model.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
