#!/usr/bin/env python3
"""Checks where tileq cuts a seeded text, with each pre-tokenizer, against the tokenizers package.

Every word that the package cuts is made a token, so a cut in any other place changes the ids.
Needs the packages in scripts/requirements.txt and a built tileq. Exits with 1 if any ids differ.
"""

import argparse
import json
import random
import sys
import tempfile
import unicodedata
from pathlib import Path
from typing import Any

import gguf
from programs import TILEQ, print_headings, print_row, run
from tokenizers import Regex, normalizers
from tokenizers import pre_tokenizers as pre

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "data" / "tokenizers.json"
CLASSES = ("Lu", "Lt", "Ll", "Lm", "Lo", "M", "N", "P", "S", "Z", "C", "Han")
COMMON = [
    *("a", "the", "A", "THE", "Go", "1", "12", "1234567", ".", "/", "!?", "_", "\u4f60", "\u0301"),
    *("'s", "'S", "'t", "'re", "'RE", "'vE", "'m", "'ll", "'LL", "'d", "'D", "'\u017f", "'"),
    *(" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\r", "\x0b", "\x85", "\x1c"),
    *("\u00a0", "\u180e", "\u2028", "\u3000"),
]


def runs_of_classes() -> list[list[str]]:
    """For each class, as the package knows it, the stretches of codes that are in it."""
    codes = [*range(0xD800), *range(0xF8F0, 0x34000), *range(0xE0000, 0xE0200)]
    everything = "".join(map(chr, codes))
    steps = [pre.Split(Regex(rf"\p{{{name}}}+"), "removed", invert=True) for name in CLASSES]
    return [[word for word, _ in step.pre_tokenize_str(everything)] for step in steps]


def make_text(parts: int, seed: int) -> str:
    classes = runs_of_classes()
    edges = sorted({each[end] for runs in classes for each in runs for end in (0, -1)})
    # These neighbours tell all the classes apart.
    lines = [f"a{c}A{c}a {c}1.{c}!\u4f60{c}\n" for c in edges]
    marks = "".join(classes[CLASSES.index("M")])
    lines += [f" a\u0345{c}\u0334" for c in marks]
    lines += [unicodedata.normalize("NFD", f" {code:c}") for code in range(0x11000, 0x12000)]
    chance = random.Random(seed)
    for _ in range(parts):
        rare = chance.choice(chance.choice(chance.choice(classes)))
        lines.append(rare if chance.random() < 0.4 else chance.choice(COMMON))
    return "".join(lines)


def write_vocabulary(path: Path, name: str, tokens: list[str]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_merges(["\u0100 \u0100"])
    writer.add_add_bos_token(False)
    writer.add_bool("tileq.tokenizer.ignore_merges", True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def check(fixture: dict[str, Any], text: str, work: Path) -> bool:
    if fixture.get("tokenizer", {}).get("normalizer"):
        text = normalizers.NFC().normalize_str(text)
    steps = [pre.Split(Regex(pattern), "isolated") for pattern in fixture["patterns"]]
    steps.append(pre.ByteLevel(add_prefix_space=False, use_regex=False))
    theirs = [word for word, _ in pre.Sequence(steps).pre_tokenize_str(text)]
    tokens = sorted({*pre.ByteLevel.alphabet(), "\u0100\u0100", *theirs})
    write_vocabulary(work / "words.gguf", fixture["name"], tokens)
    ids = run(TILEQ, "tokenize", "-m", work / "words.gguf", "-f", work / "text").stdout.split()
    ours = [tokens[int(each)] for each in ids]
    wrong = next((b for a, b in zip(ours, theirs, strict=False) if a != b), "the end")
    result = "ok" if ours == theirs else f"FAILED at {wrong!a}"
    print_row(fixture["name"], len(ours), len(theirs), result)
    return ours == theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="pre-tokenizers; all, if none is named")
    parser.add_argument("--parts", type=int, default=100_000, help="how many to draw at random")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    fixtures = {
        each["name"]: each
        for each in json.loads(FIXTURES.read_text())["tokenizers"]
        if "patterns" in each
    }
    if unknown := set(arguments.names) - set(fixtures):
        parser.error(f"{unknown.pop()} is not one of {', '.join(fixtures)}")
    text = make_text(arguments.parts, arguments.seed)

    print_headings("pre-tokenizer", "tileq", "tokenizers", "result")
    passed = True
    with tempfile.TemporaryDirectory() as work:
        (Path(work) / "text").write_bytes(text.encode())
        for name in arguments.names or fixtures:
            passed &= check(fixtures[name], text, Path(work))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
