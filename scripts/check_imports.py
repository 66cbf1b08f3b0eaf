#!/usr/bin/env python3
"""Quantizes a real llama or qwen model with the real producers, and checks tileq's import of it.

Needs the packages in scripts/requirements-producers.txt, GNU time and a built tileq. Exits with 1
if a check fails.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import producers
import torch
import transformers
from checking import CONTEXT, Report, perplexity, reference_perplexity
from programs import TILEQ, number_in, print_row, run
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

KINDS = ("GPTQ4", "GPTQ8", "NF4")
GGUF_NAMES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


def produce(kind: str, source: Path, out: Path) -> producers.Weights:
    if kind == "NF4":
        nested = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        return producers.bitsandbytes(source, out, 64, nested)
    if kind == "GPTQ8":
        return producers.auto_round(source, out, "auto_gptq", {"bits": 8, "group_size": 64})
    prose = Path(__file__).with_name("sample.txt").read_text()
    ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(prose).ids
    calibration = [ids[first : first + 256] for first in range(0, 1024, 256)]
    settings = {"bits": 4, "group_size": 128, "sym": False}
    act_order = {"desc_act": True, "act_group_aware": False}
    return producers.gptqmodel(source, out, calibration, settings | act_order)


def load_in_transformers(kind: str, folder: Path) -> Any:
    if kind != "NF4":
        # Its layers load only as fp16, which a CPU multiplies very slowly.
        return torch.nn.Module.float(producers.load_gptq(folder))
    load = transformers.AutoModelForCausalLM.from_pretrained
    # Out of training mode, bitsandbytes rounds scales and activations to BF16 on some CPUs.
    return load(folder, device_map="cpu", dtype=torch.float32).train()


def count_equal(weights: producers.Weights, config: Any, model: Path, dump: Path) -> int:
    equal = 0
    for module, theirs in weights.items():
        _, _, layer, _, name = module.split(".")
        run(TILEQ, "dump", model, f"blk.{layer}.{GGUF_NAMES[name]}.weight", dump)
        ours = torch.from_numpy(np.fromfile(dump, np.float32))
        if config.model_type == "llama" and name in ("q_proj", "k_proj"):
            ours = ours.reshape(-1, config.head_dim // 2, 2, theirs.shape[1]).transpose(1, 2)
        rounded = ours.to(theirs.dtype).flatten()
        equal += torch.equal(rounded.view(torch.uint8), theirs.flatten().view(torch.uint8))
    return equal


def check(kind: str, folder: Path, decoded: Path, text: Path, chunks: int, work: Path) -> bool:
    report = Report(kind)
    model, base = work / "model.gguf", work / "base.logits"
    peak = number_in("peak", "time", "-f", "peak %M", TILEQ, "convert", folder, model) / 1000
    report.report("MB to convert, limit", round(peak), 1000, peak < 1000)
    size = sum(file.stat().st_size for file in folder.iterdir())
    report.report_close("MB, checkpoint", model.stat().st_size / 1e6, size / 1e6, 0.1)

    weights = load_file(decoded)
    equal = count_equal(weights, transformers.AutoConfig.from_pretrained(folder), model, base)
    report.report("equal matrices, producer", equal, len(weights), equal == len(weights))
    base.unlink()

    theirs = reference_perplexity(load_in_transformers(kind, folder), folder, text, chunks)
    exact = (TILEQ, "perplexity", "--precision", "exact", "--kl-divergence-base", base)
    report.report_close(
        "exact, transformers", perplexity(model, text, chunks, *exact), theirs, 0.002
    )
    fast = perplexity(model, text, chunks, TILEQ, "perplexity")
    print_row(
        kind, "fast, transformers", f"{fast:.4f} ({fast / theirs - 1:+.3%})", f"{theirs:.4f}", ""
    )
    for label, batch in (("prompts", CONTEXT), ("8 tokens", 8)):
        against_exact = ("--kl-divergence-base", base, "--kl-divergence", "-ub", batch)
        divergence = number_in("Mean +KLD:", TILEQ, "perplexity", "-m", model, *against_exact)
        print_row(kind, f"KL of fast from exact, {label}", divergence, "", "")
    return not report.failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a Hugging Face folder")
    parser.add_argument("store", type=Path, help="where the checkpoints are made, and kept")
    parser.add_argument("--text", type=Path, required=True, help="such as wiki.test.raw")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--make", choices=KINDS, help="only make this checkpoint")
    arguments = parser.parse_args()
    store = arguments.store
    store.mkdir(exist_ok=True)
    if kind := arguments.make:
        weights = produce(kind, arguments.source, store / kind)
        save_file(weights, store / f"{kind}.decoded")
        return 0

    Report.print_headings()
    passed = True
    for kind in arguments.kinds:
        decoded = store / f"{kind}.decoded"
        if not decoded.exists():
            run(sys.executable, *sys.argv, "--make", kind)
        with tempfile.TemporaryDirectory() as work:
            passed &= check(
                kind, store / kind, decoded, arguments.text, arguments.chunks, Path(work)
            )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
