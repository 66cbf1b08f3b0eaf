#!/usr/bin/env python3
"""Runs tileq on llama.cpp's vocabulary tests: each ggml-vocab-*.gguf with its .inp and .out.

Needs a built tileq. Exits with 1 if any ids differ. A refusal is listed with its reason.
"""

import argparse
import struct
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

from programs import TILEQ, print_headings, print_row

BETWEEN_TEXTS = "\n__ggml_vocab_test__\n"
# No token spans a control token, so one run can take all the texts with one of these between.
CONTROL_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<EOS_TOKEN>", "<eos>", "</s>", "[SEP]"),
)


def control_token(vocabulary: Path) -> str:
    data = vocabulary.read_bytes()
    for token in CONTROL_TOKENS:
        if struct.pack("<Q", len(token.encode())) + token.encode() in data:
            return token
    sys.exit(f"{vocabulary} has none of the tokens {', '.join(CONTROL_TOKENS)}")


def result_of(vocabulary: Path, work: Path) -> str:
    whole = Path(f"{vocabulary}.inp").read_bytes().decode()
    texts = whole.removesuffix(BETWEEN_TEXTS).split(BETWEEN_TEXTS)
    lines = Path(f"{vocabulary}.out").read_text().splitlines()
    separator = control_token(vocabulary)
    work.write_bytes("".join(separator + text for text in texts).encode())
    command = [str(word) for word in (TILEQ, "tokenize", "-m", vocabulary, "-f", work, "--no-bos")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 1:
        return "refused: " + done.stderr.splitlines()[-1].split(";")[0]
    done.check_returncode()
    ids = done.stdout.split()
    ours: list[list[str]] = []
    for each in ids:
        if each == ids[0]:
            ours.append([])
        else:
            ours[-1].append(each)
    wrong = [text for text, a, b in zip(texts, ours, lines, strict=True) if a != b.split()]
    if not wrong:
        return f"ok, {len(texts)} texts"
    # The engines' ids for Qwen 3.5 leave out the NFC that its tokenizer has.
    if "qwen35" in vocabulary.name and not any(unicodedata.is_normalized("NFC", t) for t in wrong):
        return f"ok, {len(texts) - len(wrong)} texts; NFC changes the other {len(wrong)}"
    return f"FAILED on {len(wrong)}, such as {wrong[0]!a}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="models/ in either engine's source")
    folder = parser.parse_args().folder
    vocabularies = [
        path for path in sorted(folder.glob("ggml-vocab-*.gguf")) if Path(f"{path}.out").exists()
    ]
    if not vocabularies:
        sys.exit(f"{folder} has no ggml-vocab-*.gguf with an .out file")
    print_headings("vocabulary", "result")
    failed = False
    with tempfile.TemporaryDirectory() as work:
        for path in vocabularies:
            result = result_of(path, Path(work) / "texts")
            print_row(path.stem.removeprefix("ggml-vocab-"), result)
            failed |= result.startswith("FAILED")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
