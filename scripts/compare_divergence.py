#!/usr/bin/env python3
"""Checks that `--precision fast` diverges from the 16-bit model no more than ik_llama.cpp does.

Both programs score the same quantized files against one base file. Exits with 1 if tileq's KL
divergence, for prompts or token by token, is over 3% above that of the peer's prompts.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from compare_speed import TYPES
from programs import TILEQ, number_in, print_headings, print_row, run

OURS = (TILEQ, "perplexity")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("model", type=Path, help="a Hugging Face folder, or a 16-bit GGUF file")
    parser.add_argument("--text", type=Path, required=True, help="such as wiki.test.raw")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    failed = False
    with tempfile.TemporaryDirectory() as work:
        base, quant = Path(work) / "base.logits", Path(work) / "quant.gguf"
        flags = ("-f", arguments.text, "-c", 512, "-t", arguments.threads)
        saved = ("--chunks", arguments.chunks, "--kl-divergence-base", base)
        run(*OURS, "-m", arguments.model, *flags, *saved)

        def divergence(*program: object) -> float:
            compared = ("--kl-divergence-base", base, "--kl-divergence")
            return number_in(r"Mean +KLD:", *program, "-m", quant, *flags, *compared)

        print_headings("type", "exact", "ik", "fast", "/ ik", "fast, token by token", "/ ik")
        for name in arguments.types:
            run(TILEQ, "quantize", arguments.model, quant, name, arguments.threads)
            theirs = divergence(arguments.peer / "llama-perplexity")
            cells = [f"{divergence(*OURS, '--precision', 'exact'):.5f}", f"{theirs:.5f}"]
            for batch in (512, 1):
                ours = divergence(*OURS, "-ub", batch)
                cells += [f"{ours:.5f}", f"{ours / theirs:.3f}"]
                failed |= ours > 1.03 * theirs
            print_row(name, *cells)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
