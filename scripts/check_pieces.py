#!/usr/bin/env python3
"""Checks tileq's token ids against sentencepiece's, on real tokenizer.model files.

Each vocabulary is given to tileq in every form that it reads. Needs the packages in
scripts/requirements.txt and a built tileq. Exits with 1 if any ids differ.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import sentencepiece
import transformers
from programs import TILEQ, print_headings, print_row, run
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

SPACE = "\u2581"


def jumble(pieces: list[str]) -> str:
    """What prose lacks: every piece beside others, long runs of spaces, and rare characters."""
    chance = random.Random(1)
    parts = [piece.replace(SPACE, " ") for piece in pieces] * 3
    parts += [" " * chance.randrange(70) for _ in range(3000)]
    parts += [chr(chance.randrange(0xD800)) + chr(0x1F300 + i % 999) for i in range(3000)]
    chance.shuffle(parts)
    return "".join(parts)


def forms(source: Path, work: Path) -> Iterator[tuple[str, Path]]:
    processor = sentencepiece.SentencePieceProcessor(str(source))
    ids = {processor.id_to_piece(i): i for i in range(len(processor))}
    folder = work / "model"
    config = transformers.LlamaConfig(
        vocab_size=len(ids), hidden_size=32, intermediate_size=32, num_hidden_layers=1, head_dim=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    shutil.copy(source, folder / "tokenizer.model")
    yield "tokenizer.model", folder
    run(TILEQ, "convert", folder, work / "model.gguf")
    yield "GGUF", work / "model.gguf"

    (folder / "tokenizer.model").unlink()
    merges = generate_merges(ids, {piece: processor.get_score(i) for piece, i in ids.items()})
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens([piece for piece, i in ids.items() if processor.is_control(i)])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    yield "tokenizer.json, Metaspace", folder

    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
    )
    legacy = json.loads(tokenizer.to_str()) | {"pre_tokenizer": None}
    legacy["model"]["merges"] = [" ".join(merge) for merge in merges]
    (folder / "tokenizer.json").write_text(json.dumps(legacy))
    yield "tokenizer.json, legacy", folder


def check(source: Path, text: Path, work: Path) -> bool:
    processor = sentencepiece.SentencePieceProcessor(str(source))
    # Mistral's user-defined pieces are in brackets. A tokenizer.json made here would lack them.
    pieces = [processor.id_to_piece(i) for i in range(len(processor))]
    mixed = work / "jumble"
    mixed.write_bytes(jumble([piece for piece in pieces if "[REF" not in piece]).encode())
    expected = {
        file: processor.encode(file.read_bytes().decode("utf-8-sig")) for file in (text, mixed)
    }
    passed = True
    for form, model in forms(source, work):
        for file, theirs in expected.items():
            flags = ("-m", model, "-f", file, "--no-bos", "--no-parse-special")
            ours = [int(word) for word in run(TILEQ, "tokenize", *flags).stdout.split()]
            result = "ok" if ours == theirs else "FAILED"
            print_row(source.name, form, file.name, len(ours), len(theirs), result)
            passed &= ours == theirs
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vocabularies", type=Path, nargs="+", help="tokenizer.model files")
    parser.add_argument("--text", type=Path, required=True, help="such as wiki.test.raw")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()

    print_headings("vocabulary", "read from", "text", "tileq", "sentencepiece", "result")
    passed = True
    for source in arguments.vocabularies:
        with tempfile.TemporaryDirectory() as work:
            passed &= check(source, arguments.text, Path(work))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
