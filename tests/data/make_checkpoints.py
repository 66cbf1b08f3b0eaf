#!/usr/bin/env python3
"""Makes the tiny checkpoints in checkpoints/, with what the reference packages say of them.

Given names, it makes only those.
"""

import io
import json
import shutil
import sys
from pathlib import Path

import sentencepiece
import torch
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_PATTERN
from transformers.tokenization_utils_base import generate_merges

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
SPACE = "\u2581"
PIECE_TEXTS = [
    " the ferry",
    "the\u2581river <0x41> \u00fe",
    "a".join(" " * count for count in range(1, 20)),
    "<think>",
    "a <x>b<x>",
]
CHAT_TEXTS = ["<s>the<|end|> \n\u3000the</s>the<unk>", "<|end|>\n", "<think>\nthe"]

Samples = dict[str, list[int]]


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


def write_settings(folder: Path, bos: str, eos: str) -> None:
    settings = {"bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")


def write_byte_level(folder: Path, kind: str) -> Samples:
    tokenizer = make_tokenizer(kind)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_settings(folder, "<|begin|>", "<|end|>")
    return {text: tokenizer.encode(text).ids for text in TEXTS}


def train_pieces(user_pieces: list[str], **settings: object) -> ModelProto:
    """With Llama 2's settings. Rare characters get no piece, and so fall back to bytes."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS, *[TEXTS[1], TEXTS[9], PIECE_TEXTS[2]] * 4]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=VOCABULARY - 8,
        byte_fallback=True,
        character_coverage=0.99,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=user_pieces,
        minloglevel=2,
        **settings,
    )
    model = ModelProto.FromString(trained.getvalue())
    for piece in model.pieces:
        if piece.type == piece.NORMAL and not piece.piece.strip(SPACE):
            piece.score = -1e9  # As in Llama's and Mistral's: runs of spaces tie for last place.
    return model


def pieces_as_json(model: ModelProto, kind: str) -> Tokenizer:
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    merges = generate_merges(ids, {piece.piece: piece.score for piece in model.pieces})
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if kind == "legacy":
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        )
    else:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(
        ["<unk>", "<s>", "</s>", AddedToken("<|end|>", rstrip=kind == "legacy", normalized=False)]
    )
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", ids["<s>"])]
    )
    return tokenizer


def write_pieces(folder: Path, kind: str) -> Samples:
    """Ids are sentencepiece's, but for texts with tokens that only tokenizer.json has."""
    model = train_pieces(["<think>", SPACE + "<x>"] if kind == "model-only" else [])
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    samples = {text: processor.encode(text, add_bos=True) for text in TEXTS + PIECE_TEXTS}
    write_settings(folder, "<s>", "</s>")
    if kind != "metaspace":
        (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    if kind != "model-only":
        tokenizer = pieces_as_json(model, kind)
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        for text in [*CHAT_TEXTS, *(text for text in samples if "<think>" in text)]:
            samples[text] = tokenizer.encode(text).ids
    return samples


def write_gemma_pieces(folder: Path, kind: str) -> Samples:
    """As Gemma's are published: no space prefix, and added tokens for runs of white space."""
    turns = ["<start_of_turn>", "<end_of_turn>"]
    runs = ["\n", "\n\n", "\t", *(SPACE * count for count in range(2, 6))]
    roles = {"pad": "<pad>", "eos": "<eos>", "bos": "<bos>", "unk": "<unk>"}
    model = train_pieces(
        turns + runs,
        add_dummy_prefix=False,
        **{f"{role}_id": index for index, role in enumerate(roles)},
        **{f"{role}_piece": text for role, text in roles.items()},
    )
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    merges = generate_merges(ids, {piece.piece: piece.score for piece in model.pieces})
    tokenizer = transformers.GemmaTokenizer(ids, merges, mask_token=None).backend_tokenizer
    tokenizer.add_special_tokens(turns)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in runs])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", ids["<bos>"])]
    )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_settings(folder, "<bos>", "<eos>")
    if kind == "gemma":
        (folder / "tokenizer.model").write_bytes(model.SerializeToString())

    processor = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    texts = [*TEXTS, *PIECE_TEXTS, f"a{SPACE * 3}b", "<start_of_turn>the\n    the<end_of_turn>\n"]
    samples = {text: processor.encode(text, add_bos=True) for text in texts}
    # The two packages cut up a run that is longer than any piece in different ways.
    for text, expected in samples.items():
        assert " " * 6 in text or tokenizer.encode(text).ids == expected, text
    return samples


def spell_as_published(path: Path) -> None:
    """Gemma 3's own configs are those of transformers 4, without the text model's defaults."""
    config = json.loads(path.read_text())
    defaults = transformers.Gemma3TextConfig().to_dict()
    text = {
        key: value for key, value in config["text_config"].items() if value != defaults.get(key)
    }
    text["model_type"] = "gemma3_text"
    scaling = text.pop("rope_parameters")["full_attention"]
    del scaling["rope_theta"], text["layer_types"]
    config["text_config"] = text | {"rope_scaling": scaling}
    path.write_text(json.dumps(config, indent=2) + "\n")


def make(
    name: str, config: transformers.PretrainedConfig, kind: str, dtype: torch.dtype, shard: str
) -> None:
    if sys.argv[1:] and name not in sys.argv[1:]:
        return
    torch.manual_seed(len(name))
    config.bos_token_id = config.eos_token_id = config.pad_token_id = None
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and key.endswith("weight")
            # Gemma's checkpoints hold each gain less one.
            parameter.normal_(1.0 if is_gain and "gemma" not in kind else 0.0, 0.2)
    folder = HERE / "checkpoints" / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(
        folder, max_shard_size=shard, save_original_format=not name.endswith("-fused")
    )
    (folder / "generation_config.json").unlink()

    writers = dict.fromkeys(("legacy", "metaspace", "model-only"), write_pieces)
    writers |= dict.fromkeys(("gemma", "gemma-json"), write_gemma_pieces)
    has_pieces = kind in writers
    samples = writers.get(kind, write_byte_level)(folder, kind)
    if name == "gemma3-vision":
        spell_as_published(folder / "config.json")

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(VOCABULARY, (1, TOKENS))

    def last_logits(length: int, outputs: int) -> list[float]:
        logits = model(tokens[:, :length]).logits[0, -outputs:]
        return [round(logit, 5) for logit in logits.flatten().tolist()]

    expected = {
        "pre": "default" if has_pieces else kind,
        "texts": [{"text": text, "ids": ids} for text, ids in samples.items()],
        "tokens": tokens[0].tolist(),
        "logits": last_logits(TOKENS, OUTPUTS),
    }
    if name == "phi3-long":
        edge = config.original_max_position_embeddings
        expected["prefixes"] = [
            {"length": n, "logits": last_logits(n, 1)} for n in (edge, edge + 1)
        ]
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
    make(
        "mistral", transformers.MistralConfig(**shape, sliding_window=40), "metaspace", bf16, whole
    )
    make("phi3", transformers.Phi3Config(**shape, sliding_window=47), "legacy", bf16, whole)
    long_rope = {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.05, 1.3, 2.0],
        "long_factor": [1.2, 3.0, 7.5],
    }
    phi3_long = transformers.Phi3Config(
        **shape,
        rope_parameters=long_rope,
        original_max_position_embeddings=64,
        sliding_window=100,
        tie_word_embeddings=True,
    )
    make("phi3-long", phi3_long, "model-only", bf16, whole)
    experts = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
    for name in ("qwen3-moe", "qwen3-moe-fused"):
        qwen3_moe = transformers.Qwen3MoeConfig(
            **shape, **experts, head_dim=16, norm_topk_prob=True, tie_word_embeddings=True
        )
        make(name, qwen3_moe, "qwen2", bf16, whole)
    mixtral = transformers.MixtralConfig(**shape, num_local_experts=4, tie_word_embeddings=True)
    make("mixtral", mixtral, "legacy", bf16, whole)

    def gemma(**settings: object) -> transformers.PretrainedConfig:
        return transformers.Gemma3TextConfig(
            **shape | {"num_hidden_layers": 6, "num_attention_heads": 2, "num_key_value_heads": 1},
            head_dim=24,
            query_pre_attn_scalar=24,
            sliding_window=30,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
            **settings,
        )

    make("gemma3", gemma(final_logit_softcapping=4.0), "gemma", bf16, whole)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "image_size": 4, "patch_size": 2}
    vision = {**sizes, "num_hidden_layers": 1, "num_attention_heads": 1, "vision_use_head": False}
    both = transformers.Gemma3Config(
        text_config=gemma(), vision_config=vision, mm_tokens_per_image=4
    )
    make("gemma3-vision", both, "gemma-json", bf16, whole)


if __name__ == "__main__":
    main()
