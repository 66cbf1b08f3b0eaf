#!/usr/bin/env python3
"""Checks that models give one perplexity in transformers, in tileq and in the peers' programs.

`tests/data/make_families.py --large FOLDER` makes a model of each family for it. It needs the
packages in scripts/requirements.txt and a built tileq, and exits with 1 if a check fails.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from checking import Report, perplexity, reference_perplexity
from programs import TILEQ, run

CHUNKS = 4
EXACT = (TILEQ, "perplexity", "--precision", "exact")
# The peers round activations to 16 bits, and to 8 before quantized weights.
PEER_LIMIT, PEER_INT8_LIMIT = 0.003, 0.01


def check(folder: Path, text: Path, peers: dict[str, Path], work: Path) -> bool:
    report = Report(folder.name)
    # transformers knows Kimi-K2 only as the DeepSeek-V3 that it is.
    is_kimi = json.loads((folder / "config.json").read_text())["model_type"] == "kimi_k2"
    config_class = transformers.DeepseekV3Config if is_kimi else transformers.AutoConfig
    config = config_class.from_pretrained(folder)
    config.model_type = type(config).model_type
    has_vision = hasattr(config, "vision_config")
    loader = "AutoModelForImageTextToText" if has_vision else "AutoModelForCausalLM"
    model, loaded = getattr(transformers, loader).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    if loaded["missing_keys"]:
        sys.exit(f"transformers would make up {loaded['missing_keys']} for {folder}")
    base, quant = work / "base.gguf", work / "quant.gguf"
    warnings = run(TILEQ, "convert", folder, base, "--outtype", "f16").stderr
    ours = perplexity(base, text, CHUNKS, *EXACT)
    report.report_close(
        "transformers", ours, reference_perplexity(model, folder, text, CHUNKS), 0.0005
    )
    for name, peer in peers.items():
        theirs = perplexity(base, text, CHUNKS, peer / "llama-perplexity")
        if f" {name} ignores" in warnings or "other engines" in warnings:
            report.report(f"{name}, warned to differ", ours, theirs, True)
            continue
        report.report_close(name, ours, theirs, PEER_LIMIT)
        preset = "IQ4_K" if name == "ik_llama.cpp" else "Q4_K_M"
        run(TILEQ, "quantize", folder, quant, preset)
        report.report_close(
            f"{preset}, {name}",
            perplexity(quant, text, CHUNKS, *EXACT),
            perplexity(quant, text, CHUNKS, peer / "llama-perplexity"),
            PEER_INT8_LIMIT,
        )
    return not report.failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="Hugging Face folders")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent / "sample.txt")
    parser.add_argument("--ik", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    named = {"ik_llama.cpp": arguments.ik, "llama.cpp": arguments.llama_cpp}
    peers = {name: peer for name, peer in named.items() if peer}

    Report.print_headings()
    passed = True
    for folder in arguments.folders:
        with tempfile.TemporaryDirectory() as work:
            passed &= check(folder, arguments.text, peers, Path(work))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
