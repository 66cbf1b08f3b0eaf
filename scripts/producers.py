"""Quantizes a Hugging Face folder with the real producers, and asks them what they wrote.

Each function saves a checkpoint in `out`, and returns its quantized weights as the producer itself
decodes them: rows by columns, by module name. Each imports its own package, because those packages
patch transformers and one another; call one in a process.
"""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

Weights = dict[str, torch.Tensor]

# On two cores, GPTQModel would choose too few workers for itself.
os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")


def copy_tokenizer(source: Path, out: Path) -> None:
    for name in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model"):
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)


def load_gptq(folder: Path) -> Any:
    """Through transformers, with GPTQModel's plain PyTorch layers."""
    plain = transformers.GPTQConfig(bits=4, backend="gptq_torch")  # The folder's bits prevail.
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", dtype=torch.float16, quantization_config=plain
    )


def decoded_gptq(model: Any) -> Weights:
    return {
        name: module.dequantize_weight().T.contiguous()
        for name, module in model.named_modules()
        if hasattr(module, "qweight")
    }


def gptqmodel(
    source: Path, out: Path, calibration: list[list[int]], settings: Mapping[str, Any]
) -> Weights:
    from gptqmodel import GPTQConfig, GPTQModel

    config = GPTQConfig(**settings, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration])
    model.save(str(out))
    copy_tokenizer(source, out)
    saved = GPTQModel.load(str(out), backend="gptq_torch", device="cpu", dtype=torch.float16)
    return decoded_gptq(saved.model)


def auto_round(source: Path, out: Path, layout: str, settings: Mapping[str, Any]) -> Weights:
    from auto_round import AutoRound

    work = out.with_name(out.name + "-work")
    rounder = AutoRound(
        str(source),
        iters=0,
        disable_opt_rtn=True,
        disable_model_free=True,
        enable_torch_compile=False,
        **settings,
    )
    rounder.quantize_and_save(str(work), format=layout)
    shutil.move(next(work.rglob("config.json")).parent, out)
    shutil.rmtree(work, ignore_errors=True)
    copy_tokenizer(source, out)
    return decoded_awq(out) if layout.endswith("awq") else decoded_gptq(load_gptq(out))


def decoded_awq(folder: Path) -> Weights:
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from safetensors.torch import load_file

    tensors = load_file(folder / "model.safetensors")
    weights = {}
    for name in (key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")):
        codes, zeros, scales = (tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales"))
        weights[name] = dequantize_gemm(codes, zeros, scales, 4, len(codes) // len(scales)).T
    return weights


def compressed_tensors(source: Path, out: Path, settings: Mapping[str, Any]) -> Weights:
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    arguments = quantization.QuantizationArgs(**settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    modules = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for module in modules.values():
        # The package leaves finding each group's range to its caller.
        groups = module.weight.data.reshape(*module.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
        module.weight_scale.data.copy_(scales)
        module.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(str(out))
    copy_tokenizer(source, out)
    compressor.decompress_model(model)
    return {name: module.weight.data for name, module in modules.items()}


def bitsandbytes(source: Path, out: Path, block: int, settings: Mapping[str, Any]) -> Weights:
    from bitsandbytes import functional, nn

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(source, device_map="cpu", quantization_config=config)
    modules = {
        name: each for name, each in model.named_modules() if isinstance(each, nn.Linear4bit)
    }
    # transformers has no setting for the block size.
    if block != 64:
        original = load(source)
        for name, module in modules.items():
            module.weight = nn.Params4bit(
                original.get_submodule(name).weight.data,
                requires_grad=False,
                blocksize=block,
                compress_statistics=config.bnb_4bit_use_double_quant,
                quant_type=config.bnb_4bit_quant_type,
                quant_storage=config.bnb_4bit_quant_storage,
                module=module,
            ).to("cpu")
    model.save_pretrained(out)
    copy_tokenizer(source, out)

    weights = {}
    for name, module in modules.items():
        state = module.weight.quant_state
        shape = state.shape
        # As one long row, since its vector code mistakes blocks that cross rows.
        state.shape = torch.Size([1, shape.numel()])
        weights[name] = functional.dequantize_4bit(module.weight.data, state).reshape(shape)
    return weights
