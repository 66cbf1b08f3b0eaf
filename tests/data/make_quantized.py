#!/usr/bin/env python3
"""Makes the tiny checkpoints in quantized/ with the real producers: all, or the one named.

expected.json has the XXH3 hash of each quantized matrix as its producer decodes it, widened to
fp32, and transformers' logits with those weights.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import xxhash
from safetensors.torch import load_file

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "scripts"))
import producers  # noqa: E402

VOCABULARY = 32
# This one has room for the tokenizer of checkpoints/llama, so that commands can run it on text.
WHOLE_VOCABULARY = {"gptq-4-act-order": 384}
KEPT = ("config.json", "quantize_config.json", "model.safetensors")
F16, BF16 = torch.float16, torch.bfloat16

OVERRIDES = {r"-:.*o_proj": {}, r"+:.*down_proj": {"bits": 8, "group_size": 64, "sym": False}}
WIDE_GATE = {r"+:.*gate_proj": {"bits": 8}}
NF4 = {"bnb_4bit_quant_type": "nf4"}
NESTED = {"bnb_4bit_use_double_quant": True}
ACT_ORDER = {"desc_act": True, "act_group_aware": False}


def gptq(**settings):
    calibration = torch.randint(VOCABULARY, (8, 64), generator=torch.manual_seed(1)).tolist()
    return lambda source, out: producers.gptqmodel(source, out, calibration, settings)


def auto_round(layout, **settings):
    return lambda source, out: producers.auto_round(source, out, layout, settings)


def packed(**settings):
    return lambda source, out: producers.compressed_tensors(source, out, settings)


def bnb(block, **settings):
    return lambda source, out: producers.bitsandbytes(source, out, block, settings)


# The architecture, its type, the rows of its down projection, and the producer.
VARIANTS = {
    "gptq-4": ("phi3", F16, 128, gptq(bits=4, group_size=32)),
    "gptq-4-act-order": ("llama", F16, 160, gptq(bits=4, group_size=64, sym=False, **ACT_ORDER)),
    "gptq-4-v2": ("qwen2", F16, 96, gptq(bits=4, group_size=16, sym=False, format="gptq_v2")),
    "gptq-8": ("llama", F16, 96, gptq(bits=8, group_size=-1, sym=False, act_group_aware=False)),
    "gptq-3": ("llama", F16, 96, gptq(bits=3, group_size=32, sym=False, **ACT_ORDER)),
    "gptq-2": ("llama", F16, 96, gptq(bits=2, group_size=32, sym=False)),
    "gptq-overrides": ("llama", F16, 128, gptq(bits=4, group_size=32, dynamic=OVERRIDES)),
    "gptq-uneven-halves": ("phi3", F16, 64, gptq(bits=4, group_size=32, dynamic=WIDE_GATE)),
    "auto-round": ("phi3", F16, 96, auto_round("auto_gptq", bits=4, group_size=32, sym=True)),
    "awq": ("llama", F16, 96, auto_round("auto_awq", bits=4, group_size=32, sym=False)),
    "pack-quantized-4": ("llama", BF16, 96, packed(num_bits=4, group_size=32, symmetric=False)),
    "pack-quantized-8": ("llama", BF16, 100, packed(num_bits=8, strategy="channel")),
    "nf4": ("gpt2", torch.float32, 128, bnb(64, **NF4)),
    "nf4-nested": ("llama", BF16, 320, bnb(64, **NF4, **NESTED, bnb_4bit_quant_storage=BF16)),
    "nf4-fused": ("phi3", F16, 64, bnb(64, **NF4, **NESTED)),
    "nf4-crossing": ("llama", F16, 75, bnb(128, **NF4, **NESTED)),
    "fp4": ("llama", F16, 80, bnb(32, bnb_4bit_quant_type="fp4")),
}


def seeded_model(architecture, feed_forward, vocabulary):
    shape = {"vocab_size": vocabulary, "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}
    if architecture == "gpt2":
        shape |= {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 32}
        shape |= {"n_inner": feed_forward}
    else:
        shape |= {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
        shape |= {"intermediate_size": feed_forward, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(architecture, tie_word_embeddings=True, **shape)
    torch.manual_seed(feed_forward)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and key.endswith("weight")
            parameter.normal_(1.0 if is_gain else 0.0, 0.15)
            # A row of one sign has zero points of 0, which GPTQ's first format wraps.
            if key.endswith("down_proj.weight"):
                parameter[3].abs_().add_(0.1)
    return model.eval()


def weight_of(model, module):
    if model.config.model_type == "gpt2":
        return model.get_submodule(module).weight.data.T
    # GPTQModel saves the halves of Phi-3's fused matrix apart.
    parent, _, name = module.rpartition(".")
    if model.config.model_type == "phi3" and name in ("gate_proj", "up_proj"):
        return weight_of(model, parent + ".gate_up_proj").chunk(2)[name == "up_proj"]
    return model.get_submodule(module).weight.data


def make(name):
    architecture, dtype, feed_forward, produce = VARIANTS[name]
    model = seeded_model(architecture, feed_forward, WHOLE_VOCABULARY.get(name, VOCABULARY))
    folder = HERE / "quantized" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as work:
        source, out = Path(work) / "source", Path(work) / "out"
        model.to(dtype).save_pretrained(source)
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        producers.copy_tokenizer(HERE / "checkpoints" / "llama", source)
        weights = produce(source, out)
        # auto-round rounds the other tensors to BF16.
        saved = load_file(out / "model.safetensors")
        others = {key: saved[key] for key in model.state_dict().keys() & saved.keys()}
        quantized = {f"{module}.weight" for module in weights}
        model.load_state_dict({k: v for k, v in others.items() if k not in quantized}, strict=False)
        for file in KEPT:
            if (out / file).exists():
                shutil.copyfile(out / file, folder / file)

    matrices = {}
    for module, weight in weights.items():
        values = weight.float().contiguous()
        matrices[module] = {
            "type": {F16: "F16", BF16: "BF16", torch.float32: "F32"}[weight.dtype],
            "xxh3": xxhash.xxh3_64_hexdigest(values.numpy().tobytes()),
        }
        weight_of(model, module).copy_(values)
    tokens = torch.randint(VOCABULARY, (1, 24))
    logits = [round(logit, 4) for logit in model(tokens).logits[0, -1].tolist()]
    expected = {"matrices": matrices, "tokens": tokens[0].tolist(), "logits": logits}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        make(sys.argv[1])
    else:
        for variant in VARIANTS:
            subprocess.run([sys.executable, __file__, variant], check=True)
