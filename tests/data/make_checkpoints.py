#!/usr/bin/env python3
"""Makes the tiny checkpoints in checkpoints/, with what transformers and tokenizers say of them."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_PATTERN

HERE = Path(__file__).parent
VOCABULARY = 384
TOKENS = 150
OUTPUTS = 6

TEXTS = [
    "",
    "The ferry had no engine, and they'd say it's the river's work. I'LL GO, WE'RE LATE.",
    "1234567 apples, 3.14159, 2024-01-02, x86_64, \u0663\u0664\u0665\u0666 \u00bd \u2167",
    "a  b   c\t\td \n\n  e\r\n\r\nf   ",
    "wait... (what?!)\n\n-- [yes] {no} <tag>\\n",
    "\U0001f642\U0001f642 \U0001f468\u200d\U0001f467 \u4f60\u597d\uff0c\u4e16\u754c \u0434\u0430",
    "caf\u00e9 cafe\u0301 A\u030a \u212b \u1100\u1161 '\u017f",
    "a\u00a0b\u180e c\u0085 d\u2028e\u3000 f\x1c g\x00h \u180e\u180e x",
    "one<|end|>two <|end|> <think>three<think><thinker>four<thin",
    " " * 70 + "a" * 70 + "\n" * 9,
]


def make_tokenizer(kind: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    bytes_only = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = {
        "gpt-2": pre.ByteLevel(add_prefix_space=False),
        "smollm": pre.Sequence(
            [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]
        ),
        "llama-bpe": pre.Sequence(
            [pre.Split(Regex(TikTokenConverter().pattern), "isolated"), bytes_only]
        ),
        "qwen2": pre.Sequence([pre.Split(Regex(QWEN_PATTERN), "isolated"), bytes_only]),
    }[kind]
    # Merges are learned across the cuts, so that a cut in the wrong place changes the ids.
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = bytes_only
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8, initial_alphabet=pre.ByteLevel.alphabet(), max_token_length=3
    )
    learner.train_from_iterator(TEXTS, trainer)
    learned = json.loads(learner.to_str())["model"]
    tokenizer.model = models.BPE(
        {**learned["vocab"], "\u0120ferry": len(learned["vocab"])},
        [tuple(merge) for merge in learned["merges"]],
        ignore_merges=kind == "llama-bpe",
    )
    tokenizer.add_special_tokens(["<|begin|>", "<|end|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "<thinker>")])
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if kind == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|begin|> $A",
            special_tokens=[("<|begin|>", tokenizer.token_to_id("<|begin|>"))],
        )
    return tokenizer


def make(
    name: str, config: transformers.PretrainedConfig, kind: str, dtype: torch.dtype, shard: str
) -> None:
    torch.manual_seed(len(name))
    config.bos_token_id = config.eos_token_id = None
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and key.endswith("weight")
            parameter.normal_(1.0 if is_gain else 0.0, 0.2)
    folder = HERE / "checkpoints" / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (folder / "generation_config.json").unlink()

    tokenizer = make_tokenizer(kind)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"bos_token": "<|begin|>", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(VOCABULARY, (1, TOKENS))
    logits = model(tokens).logits[0, -OUTPUTS:].flatten().tolist()
    expected = {
        "pre": kind,
        "texts": [{"text": text, "ids": tokenizer.encode(text).ids} for text in TEXTS],
        "tokens": tokens[0].tolist(),
        "logits": [round(logit, 5) for logit in logits],
    }
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main() -> None:
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
    }
    llama_3 = {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    linear = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}
    llama, bf16, whole = transformers.LlamaConfig, torch.bfloat16, "1GB"
    make("llama", llama(**shape, tie_word_embeddings=True), "smollm", bf16, whole)
    make("llama-3", llama(**shape, head_dim=16, rope_parameters=llama_3), "llama-bpe", bf16, "50KB")
    biased = llama(**shape, rope_parameters=linear, attention_bias=True, mlp_bias=True)
    make("llama-linear", biased, "gpt-2", torch.float16, whole)
    make("qwen2", transformers.Qwen2Config(**shape), "qwen2", bf16, whole)
    qwen3 = transformers.Qwen3Config(**shape, head_dim=24, tie_word_embeddings=True)
    make("qwen3", qwen3, "qwen2", bf16, whole)
    gpt2 = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=2, n_positions=160, n_inner=48
    )
    make("gpt2", gpt2, "gpt-2", torch.float32, whole)


if __name__ == "__main__":
    main()
