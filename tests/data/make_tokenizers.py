#!/usr/bin/env python3
"""Makes tokenizers.json: small tokenizers in the form of each family's, with the ids that the
tokenizers package gives, or tiktoken for Kimi's."""

import base64
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tiktoken
from tokenizers import Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

Json = dict[str, Any]

CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
LEAD = r"[^\r\n\p{L}\p{N}]?"
IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def cased(restriction: str, ending: str) -> str:
    upper = LEAD + r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + restriction + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + restriction + "]"
    return f"{upper}*{lower}+{ending}|{upper}+{lower}*{ending}"


def either(*patterns: str) -> str:
    return "|".join([*patterns, SPACES])


SLASHED = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
LLAMA_3 = either(CONTRACTIONS, LEAD + r"\p{L}+", r"\p{N}{1,3}", SYMBOLS)
QWEN_2 = either(CONTRACTIONS, LEAD + r"\p{L}+", r"\p{N}", SYMBOLS)
QWEN_3_5 = either(
    CONTRACTIONS, LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
GPT_4O = either(cased("", CONTRACTIONS + "?"), r"\p{N}{1,3}", SLASHED)
KIMI = either(r"[\p{Han}]+", cased(r"&&[^\p{Han}]", CONTRACTIONS + "?"), r"\p{N}{1,3}", SYMBOLS)
GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# DeepSeek's files have the line ends themselves, not their escapes.
DEEPSEEK_3 = either(
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
).replace(r"\r\n", "\r\n")
PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"


@dataclass(frozen=True)
class Family:
    name: str  # tokenizer.ggml.pre.
    patterns: list[str]
    nfc: bool = False
    ignore_merges: bool = False
    # The first is the EOS of the settings. The others end a reply too.
    endings: list[str] = field(default_factory=lambda: ["<|endoftext|>"])
    others: list[str] = field(default_factory=list)


FAMILIES = [
    Family("gpt-2", [GPT_2]),
    Family("smollm", [r"\p{N}", GPT_2]),
    Family("dbrx", [LLAMA_3], endings=["<|endoftext|>", "<|end|>"]),
    Family("tekken", [either(cased("", ""), r"\p{N}", SLASHED)], ignore_merges=True),
    Family("deepseek-coder", ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", IDEOGRAPHS, r"\p{N}"]),
    Family(
        "deepseek-llm", ["[\r\n]", rf"\s?[{LETTERS}]+", PUNCTUATION, r"\s+$", IDEOGRAPHS, r"\p{N}"]
    ),
    Family(
        "deepseek-v3",
        [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", DEEPSEEK_3],
        endings=["<\uff5cend\u2581of\u2581sentence\uff5c>"],
        others=["<\uff5cUser\uff5c>"],
    ),
    Family(
        "glm4",
        [LLAMA_3],
        ignore_merges=True,
        endings=["<|endoftext|>", "<|user|>", "<|observation|>"],
        others=["[gMASK]", "<|assistant|>"],
    ),
    Family("qwen2", [QWEN_2], nfc=True, endings=["<|im_end|>", "<|endoftext|>"]),
    Family("qwen35", [QWEN_3_5], nfc=True, endings=["<|im_end|>", "<|endoftext|>"]),
    Family(
        "gpt-4o",
        [GPT_4O],
        endings=["<|return|>", "<|endoftext|>", "<|call|>"],
        others=["<|start|>", "<|end|>"],
    ),
    Family("minimax-m2", [GPT_4O], nfc=True, endings=["[e~["], others=["]~b]"]),
    Family(
        "llama4",
        [GPT_4O],
        ignore_merges=True,
        endings=["<|end_of_text|>", "<|eot|>", "<|eom|>"],
        others=["<|header_start|>"],
    ),
]

PARTS = [
    *(
        " ferry",
        "The",
        "theRiver",
        "HTTPServer",
        "'s",
        "'LL",
        "'Re",
        "'\u017f",
        "\u01c5a",
        "\u02b0",
    ),
    *("1", "12345", "\u0663\u0664", "\u00bd", "\u2167", "\u3007"),
    *(" ", " ", "   ", "\t", "\n", "\n\n", "\r\n", " \n", "\u00a0", "\u180e", "\u3000", "\x00"),
    *(".", "?!", "/", "_x", "(a", "$+", "\u3002", "\uff0c", "\u2581", "\U0001f642"),
    *("\u4f60\u597d", "\u3005", "\u2f00", "\u3400", "\u3072\u30ab", "\ud55c", "\u1100\u1161"),
    *("e\u0301", "\u00e9", "\u0301", "\u0939\u093f", "\u0e44\u0e17\u0e48", "\u0414\u0430"),
    # Newer than some libraries' Unicode: an emoji, an ideograph, a letter, a digit and marks.
    *("\U0001fa77", "\U00031350", "\ua7cb", "\U00011f50", "\u0cf3", "a\u1df6\u0334"),
]
MARK = "\u2581"


def make_texts() -> list[str]:
    chance = random.Random(1)
    return ["", "zq", *("".join(chance.choices(PARTS, k=16)) for _ in range(40))]


def learn(texts: list[str], step: Any, size: int, **settings: Any) -> Json:
    """Merges are learned across the cuts, so that a cut in the wrong place changes the ids."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = step
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **settings)
    learner.train_from_iterator(texts, trainer)
    model = json.loads(learner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": model["merges"]}


def bpe(model: Json, **settings: Any) -> Tokenizer:
    return Tokenizer(models.BPE(model["vocab"], [tuple(m) for m in model["merges"]], **settings))


def record(name: str, tokenizer: Tokenizer, endings: list[str], texts: list[str]) -> Json:
    """The test puts the vocabulary and the merges back, which several tokenizers share."""
    whole = json.loads(tokenizer.to_str())
    del whole["model"]["vocab"], whole["model"]["merges"]
    return {
        "name": name,
        "tokenizer": whole,
        "settings": {"eos_token": endings[0]},
        "endings": endings,
        "ids": [tokenizer.encode(text).ids for text in texts],
    }


def cuts(patterns: list[str], text: str) -> list[int]:
    """The bytes in each word."""
    steps = pre.Sequence([pre.Split(Regex(pattern), "isolated") for pattern in patterns])
    return [len(word.encode()) for word, _ in steps.pre_tokenize_str(text)]


def byte_level_records(model: Json, texts: list[str]) -> Iterator[Json]:
    for family in FAMILIES:
        tokenizer = bpe(model, ignore_merges=family.ignore_merges)
        steps = [pre.Split(Regex(pattern), "isolated") for pattern in family.patterns]
        last = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre.Sequence([*steps, last])
        if family.nfc:
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_special_tokens(family.endings + family.others)
        yield record(family.name, tokenizer, family.endings, texts) | {
            "patterns": family.patterns,
            "cuts": [cuts(family.patterns, text) for text in texts],
        }


def unspelled(token: str) -> bytes:
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return bytes(code if code < 256 else hidden[code - 256] for code in map(ord, token))


def kimi_record(model: Json, texts: list[str]) -> Json:
    """The ranks are shuffled, so that many tokens come before their parts or cannot be made."""
    tokens = [unspelled(token) for token in model["vocab"]]
    random.Random(2).shuffle(tokens)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    endings = ["[EOS]", "<|im_end|>", "[EOT]"]
    named = dict(enumerate(["[BOS]", *endings], len(ranks))) | {len(ranks) + 5: "<|im_middle|>"}
    ids = range(len(ranks), len(ranks) + 256)
    special = {named.get(each, f"<|reserved_token_{each}|>"): each for each in ids}
    encoding = tiktoken.Encoding(
        "kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens=special
    )
    chat = f"[BOS]a<|im_middle|> b<|reserved_token_{len(ranks) + 4}|>[EOS]"
    return {
        "name": "kimi-k2",
        "ranks": "".join(f"{base64.b64encode(t).decode()} {rank}\n" for t, rank in ranks.items()),
        "settings": {
            "added_tokens_decoder": {i: {"content": t, "special": True} for i, t in named.items()},
            "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
            "tokenizer_class": "TikTokenTokenizer",
            "bos_token": "[BOS]",
            "eos_token": "[EOS]",
        },
        "endings": endings,
        "ids": [encoding.encode(text) for text in texts],
        "chat": {"text": chat, "ids": encoding.encode(chat, allowed_special="all")},
        "patterns": [KIMI],
        "cuts": [cuts([KIMI], text) for text in texts],
    }


def gemma_record(texts: list[str]) -> Json:
    """Characters that the first texts lack fall back to bytes."""
    marked = [text.replace(" ", MARK) for text in texts[:6]]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    model = learn(marked, None, 420, special_tokens=["<unk>", *fallback], max_token_length=5)
    tokenizer = bpe(model, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", MARK)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    endings = ["<eos>", "<turn|>", "<|tool_response>"]
    tokenizer.add_special_tokens(["<unk>", "<bos>", *endings, "<|turn>", "<|channel>"])
    result = record("gemma4", tokenizer, endings, texts)
    result["tokenizer"]["model"] |= model
    result["settings"]["bos_token"] = "<bos>"
    chat = "<|turn>The ferry\n<|channel> a<turn|> \n"
    return result | {"chat": {"text": chat, "ids": tokenizer.encode(chat).ids}}


def main() -> None:
    texts = make_texts()
    spelling = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    model = learn(
        texts[2:] + PARTS * 9,
        spelling,
        700,
        initial_alphabet=pre.ByteLevel.alphabet(),
        max_token_length=8,
    )
    # No merge makes it, so only a tokenizer that ignores merges gives it.
    model["vocab"]["zq"] = len(model["vocab"])
    records = [*byte_level_records(model, texts), kimi_record(model, texts), gemma_record(texts)]
    assert len({json.dumps(each["ids"]) for each in records}) == len(records)
    whole = {"texts": texts, "model": model, "tokenizers": records}
    path = Path(__file__).with_name("tokenizers.json")
    path.write_text(json.dumps(whole, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
