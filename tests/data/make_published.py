#!/usr/bin/env python3
"""Makes the tiny mixtures in published/, in the few-bit forms that large models are published in.

compressed-tensors or transformers decodes each. expected.json has the XXH3 hash of those weights in
fp32, by GGUF name, and transformers' logits with them.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
import xxhash
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8, mxfp4

HERE = Path(__file__).parent
Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]
# From a weight's name and values, to what is stored for it and what that decodes to.
Encode = Callable[[str, torch.Tensor], tuple[Tensors, torch.Tensor]]
EXPERTS = 3
ALL_MATRICES = r"_proj(\.weight)?$"
ONLY_EXPERTS = r"experts\..*_proj(\.weight)?$"


def ranges(weight: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The largest size in each block, of which the last may be partial."""
    pool = torch.nn.functional.max_pool2d
    return pool(weight.float().abs()[None], (rows, columns), ceil_mode=True)[0]


def compressed(layout: str, settings: Json, dtype: torch.dtype, scale_name: str) -> Encode:
    arguments = quantization.QuantizationArgs(**settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def encode(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        rows = len(weight) if settings["strategy"] == "tensor" else 1
        block = settings.get("block_structure", (rows, settings.get("group_size", weight.shape[1])))
        largest = ranges(weight, *block)
        scales = calculate_qparams(-largest, largest, arguments)[0].to(dtype)
        parts = compressor.compress({"weight": weight.float(), "weight_scale": scales}, scheme)
        decoded = compressor.decompress(parts | {"weight_scale": scales.float()}, scheme)["weight"]
        parts[scale_name] = parts.pop("weight_scale").squeeze() if scales.numel() == 1 else scales
        if scale_name != "weight_scale":
            parts.pop("weight_scale", None)
        if settings["strategy"] == "tensor":
            parts["input_scale"] = torch.tensor(0.1)
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, decoded

    return encode


def fine_grained(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    settings = SimpleNamespace(weight_block_size=(16, 32), scale_fmt="ue8m0")
    quantizer = SimpleNamespace(quantization_config=settings)
    parts = finegrained_fp8.Fp8Quantize(quantizer).convert({name: weight})
    decode = finegrained_fp8.Fp8Dequantize(quantizer)._dequantize_one
    return parts, decode(*parts.values(), output_dtype=torch.float32)


def random_mxfp4(name: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    groups = (EXPERTS, weight.shape[2], weight.shape[1] // 32)
    blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, groups, dtype=torch.uint8)
    decoded = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, decoded


def seeded_model(model_type: str, length: int, vocabulary: int) -> Any:
    shape: Json = {"vocab_size": vocabulary, "hidden_size": 64, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    shape |= {"intermediate_size": length, "num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    shape |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if model_type == "qwen3_moe":
        shape |= {"moe_intermediate_size": length, "norm_topk_prob": True}
    config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings=True, **shape)
    torch.manual_seed(length)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for key, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if key.endswith("norm.weight") else 0.0, 0.15)
    return model


def gguf_matrices(model: Any) -> Tensors:
    layer = model.model.layers[0]
    both, down = layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj
    if model.config.model_type == "gpt_oss":
        gate, up, down = both.mT[:, 0::2], both.mT[:, 1::2], down.mT
    else:
        gate, up = both.chunk(2, 1)
    experts = {"ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": down}
    attention = {"attn_k": layer.self_attn.k_proj, "attn_output": layer.self_attn.o_proj}
    return experts | {name: module.weight for name, module in attention.items()}


def expectations(folder: Path) -> Json:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(32, (1, 24))
    return {
        "hashes": {
            f"blk.0.{name}.weight": xxhash.xxh3_64_hexdigest((matrix + 0.0).numpy().tobytes())
            for name, matrix in gguf_matrices(model).items()
        },
        "tokens": tokens[0].tolist(),
        "logits": [round(logit, 4) for logit in model(tokens).logits[0, -1].tolist()],
    }


def make(name: str, model: Any, pattern: str, encode: Encode, settings: Json) -> None:
    folder = HERE / "published" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as work:
        model.save_pretrained(work, save_original_format=encode is not fine_grained)
        decoded = load_file(Path(work, "model.safetensors"))
        stored = dict(decoded)
        for key in sorted(filter(re.compile(pattern).search, decoded)):
            parts, weight = encode(key, stored.pop(key))
            stored |= {part: values.contiguous() for part, values in parts.items()}
            decoded[key] = weight.contiguous()
        decoded = {key: values.float() for key, values in decoded.items()}
        save_file(decoded, Path(work, "model.safetensors"), {"format": "pt"})
        expected = expectations(Path(work))
        config = json.loads(Path(work, "config.json").read_text())
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def described(layout: str, weights: Json, activations: Json | None = None) -> Json:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = quantization.QuantizationConfig(config_groups={"group_0": group}, format=layout)
    return dict(config.model_dump(mode="json"))


def main() -> None:
    fp8: Json = {"num_bits": 8, "type": "float"}
    layout = "float-quantized"
    ragged = seeded_model("qwen3_moe", 40, 32)

    block = fp8 | {"strategy": "block", "block_structure": [24, 48]}
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 48]}
    encode = compressed(layout, block, torch.float32, "weight_scale_inv")
    make("fp8-block", ragged, ALL_MATRICES, encode, settings)

    channel = fp8 | {"strategy": "channel"}
    settings = described(layout, channel, fp8 | {"strategy": "token", "dynamic": True})
    encode = compressed(layout, channel, torch.bfloat16, "weight_scale")
    make("fp8-channel", ragged, ALL_MATRICES, encode, settings)

    encode = compressed(layout, fp8 | {"strategy": "tensor"}, torch.float32, "weight_scale")
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    make("fp8-tensor", ragged, ALL_MATRICES, encode, settings)

    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [16, 32]}
    make("fp8-stacked", seeded_model("qwen3_moe", 32, 32), ALL_MATRICES, fine_grained, settings)

    # These two have room for the tokenizer of checkpoints/llama, so that commands can run them.
    int4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
    encode = compressed("pack-quantized", int4, torch.bfloat16, "weight_scale")
    settings = described("pack-quantized", int4)
    make("int4", seeded_model("qwen3_moe", 64, 384), ONLY_EXPERTS, encode, settings)
    settings = {"quant_method": "mxfp4"}
    make("mxfp4", seeded_model("gpt_oss", 64, 384), ONLY_EXPERTS, random_mxfp4, settings)


if __name__ == "__main__":
    with torch.no_grad():
        main()
