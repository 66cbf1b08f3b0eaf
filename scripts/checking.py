"""What the checks on real models share."""

import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from programs import number_in, print_headings, print_row
from tokenizers import Tokenizer

CONTEXT = 512
THREADS = len(os.sched_getaffinity(0))
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}


class Report:
    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.failed = False

    @staticmethod
    def print_headings() -> None:
        print_headings("model", "check, reference", "tileq", "reference", "result")

    def report(self, check: str, ours: object, theirs: object, passed: bool) -> None:
        print_row(self.subject, check, ours, theirs, "ok" if passed else "FAILED")
        self.failed |= not passed

    def report_close(self, check: str, ours: float, theirs: float, limit: float) -> None:
        difference = ours / theirs - 1
        self.report(
            check, f"{ours:.4f} ({difference:+.3%})", f"{theirs:.4f}", abs(difference) <= limit
        )


def perplexity(model: Path, text: Path, chunks: int, *program: object) -> float:
    flags = ("-m", model, "-f", text, "-c", CONTEXT, "--chunks", chunks, "-t", THREADS)
    return number_in(r"Final estimate: PPL(?: over .*?)? =", *program, *flags)


def reference_perplexity(model: Any, folder: Path, text: Path, chunks: int) -> float:
    """Of a transformers model, by the same method."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    whole = text.read_bytes().decode("utf-8-sig").removesuffix("\n")
    ids = tokenizer.encode(re.sub(r"\\([nrt'\"\\])", lambda m: ESCAPES[m[1]], whole)).ids
    bos = tokenizer.encode("").ids
    losses = []
    for first in range(0, chunks * CONTEXT, CONTEXT):
        chunk = torch.tensor(bos + ids[first + len(bos) : first + CONTEXT])
        with torch.no_grad():
            logits = model(chunk[None]).logits[0, CONTEXT // 2 : -1].float()
        losses.append(float(torch.nn.functional.cross_entropy(logits, chunk[CONTEXT // 2 + 1 :])))
    return math.exp(sum(losses) / len(losses))
