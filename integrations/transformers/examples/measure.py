#!/usr/bin/env python3
"""Compares a model's speed, memory and perplexity with and without tileq. It needs Linux.

Each form of the model has a process to itself, and they take turns.
"""

import argparse
import math
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from tileq.transformers import TileqConfig

CHUNK = 512  # Tokens, of which the second half is scored, as in `tileq perplexity`.

model: Any = None


def memory() -> list[float]:
    """In MB: what is private to this process, and its mapped files' resident pages."""
    status = Path("/proc/self/status").read_text()
    return [int(kb) * 1024 / 1e6 for kb in re.findall(r"Rss(?:Anon|File):\s*(\d+)", status)]


def load(name: str, dtype: str, type: str | None) -> list[float]:
    """Returns the memory that loading the model and running a token have added."""
    global model
    before = memory()
    options = {"quantization_config": TileqConfig(type)} if type else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
    torch.set_grad_enabled(False)
    model(torch.tensor([[0]]))
    return [now - then for now, then in zip(memory(), before, strict=True)]


def speeds(prompt: int, generated: int) -> tuple[float, float]:
    start = time.perf_counter()
    model(torch.arange(prompt)[None], logits_to_keep=1)
    middle = time.perf_counter()
    first = torch.ones((1, 1), dtype=torch.int64)
    counts = {"min_new_tokens": generated, "max_new_tokens": generated}
    model.generate(first, attention_mask=first, do_sample=False, **counts)
    return prompt / (middle - start), generated / (time.perf_counter() - middle)


def perplexity(tokens: list[int]) -> float:
    losses = []
    for chunk in torch.tensor(tokens).view(-1, CHUNK):
        logits = model(chunk[None], logits_to_keep=CHUNK // 2).logits[0, :-1].float()
        losses.append(torch.nn.functional.cross_entropy(logits, chunk[-len(logits) :]).item())
    return math.exp(statistics.mean(losses))


def spread(samples: tuple[float, ...]) -> str:
    return f"{statistics.median(samples):.1f} ({min(samples):.1f}-{max(samples):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on Hugging Face")
    parser.add_argument("--type", default="IQ4_K")
    parser.add_argument("--prompt", type=int, default=256, help="its length in tokens")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--rounds", type=int, default=5, help="0 measures no speed")
    parser.add_argument("-f", "--file", type=Path, help="a text, to measure perplexity")
    parser.add_argument("--chunks", type=int, default=16, help=f"of {CHUNK} tokens of that text")
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    forms = {
        f"{type or 'plain'}, {dtype}": (arguments.model, dtype, type)
        for type in (None, arguments.type)
        for dtype in ("float32", "bfloat16")
    }
    # The model's code is imported before the fork, so that it counts in no form's memory.
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    _ = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config.__class__]
    fork = multiprocessing.get_context("fork")
    workers = {name: ProcessPoolExecutor(1, fork) for name in forms}
    columns: dict[str, dict[str, str]] = {}

    def report(name: str, heading: str, value: str) -> None:
        columns.setdefault(heading, {})[name] = value

    for name, worker in workers.items():
        private, mapped = worker.submit(load, *forms[name]).result()
        report(name, "Private MB", f"{private:.0f}")
        report(name, "Mapped MB", f"{mapped:.0f}")
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in forms}
    for _ in range(arguments.rounds):
        for name, worker in workers.items():
            samples[name].append(worker.submit(speeds, arguments.prompt, arguments.tokens).result())
    for name in forms if arguments.rounds else ():
        prompts, generations = zip(*samples[name], strict=True)
        report(name, "Prompt, tokens/s", spread(prompts))
        report(name, "Generation, tokens/s", spread(generations))
    if arguments.file:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        tokens = tokenizer(arguments.file.read_text()).input_ids[: arguments.chunks * CHUNK]
        if arguments.chunks < 1 or len(tokens) < arguments.chunks * CHUNK:
            parser.error(f"{arguments.file} does not have {arguments.chunks} chunks")
        for name, worker in workers.items():
            report(name, "Perplexity", f"{worker.submit(perplexity, tokens).result():.2f}")

    print("| Weights, activations |", " | ".join(columns), "|")
    print("|---|" + "--:|" * len(columns))
    for name in forms:
        print(f"| {name} |", " | ".join(column[name] for column in columns.values()), "|")


if __name__ == "__main__":
    main()
