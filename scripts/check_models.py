#!/usr/bin/env python3
"""Checks tileq on real models against tokenizers, transformers, gguf and the peers' programs.

Needs the packages in scripts/requirements.txt and a built tileq. Exits with 1 if a check fails.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from checking import THREADS, Report, perplexity, reference_perplexity
from programs import TILEQ, run
from tokenizers import Tokenizer

FLOAT_CHUNKS = 4  # Float arithmetic agrees token by token, so a few are enough.


class Checks(Report):
    def __init__(self, folder: Path, text: Path, chunks: int, work: Path) -> None:
        super().__init__(folder.name)
        self.folder, self.text, self.chunks = folder, text, chunks
        self.base, self.quant, self.dump = work / "base.gguf", work / "quant.gguf", work / "dump"
        run(TILEQ, "convert", folder, self.base)
        if any(t.tensor_type.name == "F32" for t in gguf.GGUFReader(self.base).tensors[:1]):
            run(TILEQ, "convert", folder, self.base, "--outtype", "f16")

    def perplexity(self, model: Path, chunks: int, *program: object) -> float:
        return perplexity(model, self.text, chunks, *program)

    def token_ids(self) -> None:
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        theirs = tokenizer.encode(self.text.read_bytes().decode("utf-8-sig")).ids
        printed = run(TILEQ, "tokenize", "-m", self.base, "-f", self.text).stdout
        ours = [int(word) for word in printed.split()]
        self.report("token ids, tokenizers", len(ours), len(theirs), ours == theirs)

    def against_transformers(self) -> None:
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
        theirs = reference_perplexity(model, self.folder, self.text, FLOAT_CHUNKS)
        ours = self.perplexity(self.base, FLOAT_CHUNKS, TILEQ, "perplexity")
        self.report_close("16-bit perplexity, transformers", ours, theirs, 0.001)

    def against_gguf_package(self) -> None:
        types = ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "Q3_K", "Q4_K", "Q6_K")
        equal = 0
        for name in types:
            # A mix may bring in types that only ik_llama.cpp has.
            run(TILEQ, "quantize", "--pure", "--effort", 0, self.base, self.quant, name)
            tensors = gguf.GGUFReader(self.quant).tensors
            tensor = next(each for each in tensors if each.name == "blk.0.ffn_down.weight")
            run(TILEQ, "dump", self.quant, tensor.name, self.dump)
            theirs = gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
            equal += np.array_equal(np.fromfile(self.dump, np.float32), theirs)
        self.report("types decoded alike, gguf", equal, len(types), equal == len(types))

    def compare_floats(self, check: str, peer: Path) -> None:
        """The peer decodes the file and runs the result. No int8 noise can hide a wrong bit."""
        run(peer / "llama-quantize", "--allow-requantize", self.quant, self.dump, "F16", THREADS)
        ours = self.perplexity(
            self.quant, FLOAT_CHUNKS, TILEQ, "perplexity", "--precision", "exact"
        )
        theirs = self.perplexity(self.dump, FLOAT_CHUNKS, peer / "llama-perplexity")
        self.report_close(f"{check}, in floats", ours, theirs, 0.003)

    def against_ik(self, peer: Path) -> None:
        for name in ("IQ4_K", "IQ5_K", "IQ6_K"):
            for maker, command in (
                ("our", (TILEQ, "quantize", "--engine", "ik")),
                ("its", (peer / "llama-quantize",)),
            ):
                run(*command, self.base, self.quant, name, THREADS)
                check = f"{maker} {name}, ik_llama.cpp"
                self.compare_floats(check, peer)
                ours = self.perplexity(self.quant, self.chunks, TILEQ, "perplexity")
                theirs = self.perplexity(self.quant, self.chunks, peer / "llama-perplexity")
                self.report_close(f"{check}, in int8", ours, theirs, 0.003)

    def against_llama_cpp(self, peer: Path) -> None:
        for name in ("Q4_0", "Q3_K"):
            run(TILEQ, "quantize", "--pure", self.base, self.quant, name)
            self.compare_floats(f"our {name}, llama.cpp", peer)
            ours = self.perplexity(self.quant, FLOAT_CHUNKS, TILEQ, "perplexity")
            theirs = self.perplexity(self.quant, FLOAT_CHUNKS, peer / "llama-perplexity")
            self.report(f"our {name}, llama.cpp runs it", ours, theirs, math.isfinite(theirs))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="Hugging Face folders")
    parser.add_argument("--text", type=Path, required=True, help="such as wiki.test.raw")
    parser.add_argument("--chunks", type=int, default=32, help="for comparisons in int8")
    parser.add_argument("--ik", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()

    Report.print_headings()
    failed = False
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as work:
            checks = Checks(folder, arguments.text, arguments.chunks, Path(work))
            checks.token_ids()
            checks.against_transformers()
            checks.against_gguf_package()
            if arguments.ik:
                checks.against_ik(arguments.ik)
            if arguments.llama_cpp:
                checks.against_llama_cpp(arguments.llama_cpp)
            failed |= checks.failed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
