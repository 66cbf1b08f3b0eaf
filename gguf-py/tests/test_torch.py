import copy
import pickle
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

import tileq

torch = pytest.importorskip("torch")

from tileq.torch import Linear, swap_linears  # noqa: E402


def test_a_layer_keeps_its_inputs_type_and_adds_its_bias(noise):
    tensor = tileq.quantize(noise(70, 256), "IQ4_K")
    bias, x = torch.from_numpy(noise(70)), torch.from_numpy(noise(256, 3, 2)).permute(2, 1, 0)
    layer = Linear(tensor, bias, exact=True)
    expected = torch.nn.functional.linear(x, torch.from_numpy(tensor.decode()), bias)
    assert torch.allclose(layer(x), expected, atol=1e-4)
    assert layer(x.bfloat16()).dtype == torch.bfloat16
    assert (layer.weight, layer.matrix.type, list(layer.parameters())) == (None, "IQ4_K", [])
    assert layer(x[:0]).shape == (0, 3, 70)
    with pytest.raises(ValueError, match="rows are 256 long"):
        layer(x[..., 1:])
    with pytest.raises(TypeError, match="takes floats"):
        layer(x.int())


def test_swapping_follows_names_and_fallbacks_or_changes_nothing():
    model = torch.nn.Sequential(*(torch.nn.Linear(*s) for s in ((256, 96), (96, 10), (10, 4))))
    with pytest.raises(tileq.Error, match="unknown type"):
        swap_linears(model, lambda name: "Q9" if name == "2" else "Q8_0")
    assert not any(isinstance(layer, Linear) for layer in model)
    types = swap_linears(model, lambda name: None if name == "2" else "IQ4_K")
    assert types == {"0": "IQ4_K", "1": tileq.type_for_rows("IQ4_K", 96)}
    assert [isinstance(layer, Linear) for layer in model] == [True, True, False]


@pytest.mark.parametrize(("name", "layers"), [("gpt2", 9), ("qwen2", 15)])
def test_a_transformers_model_keeps_its_logits(data, name, layers):
    transformers = pytest.importorskip("transformers")
    folder = data / "checkpoints" / name
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.arange(20)[None]
    expected = model(tokens).logits
    assert len(swap_linears(model, "F32")) == layers
    assert torch.allclose(model(tokens).logits, expected, atol=1e-4)
    assert model.generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 22)


def test_saving_a_swapped_model_is_refused_and_spares_the_checkpoint(data, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(data / "checkpoints" / "llama")
    model.save_pretrained(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    swap_linears(model, "Q8_0")
    for each in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(RuntimeError, match="cannot be saved"):
            each.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_a_swapped_part_is_not_loaded_as_one_of_floats(data, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(data / "checkpoints" / "llama")
    swap_linears(model.model.layers, "Q8_0")
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatched"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "phi3", "mixtral"])
@pytest.mark.parametrize("preset", ["IQ4_K", "Q3_K_M"])
def test_swapping_gives_the_types_that_the_command_gives(data, tmp_path, name, preset):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(data / "checkpoints" / name)
    config.hidden_size = 256
    config.intermediate_size = 512
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path)
    shutil.copy(data / "checkpoints" / "llama" / "tokenizer.json", tmp_path)
    subprocess.run(["tileq", "quantize", tmp_path, tmp_path / "out", preset], check=True)
    tensors = tileq.read(tmp_path / "out").tensors
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    is_swapped = re.compile(r"blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down))\.weight").match
    expected = [head.type, *(tensor.type for key, tensor in tensors.items() if is_swapped(key))]
    assert sorted(swap_linears(model, preset).values()) == sorted(expected)


def test_a_pure_swap_has_one_type():
    model = torch.nn.ModuleDict({"lm_head": torch.nn.Linear(256, 4)})
    assert swap_linears(copy.deepcopy(model), "IQ4_K") == {"lm_head": "Q6_K"}
    assert swap_linears(model, "IQ4_K", pure=True) == {"lm_head": "IQ4_K"}


def test_a_wrapper_that_has_a_multimodal_config_is_swapped():
    model = torch.nn.Sequential(torch.nn.Linear(256, 4))
    model.config = SimpleNamespace(text_config=SimpleNamespace(model_type="llama"))
    assert swap_linears(model, "Q8_0") == {"0": "Q8_0"}


def test_gains_come_from_a_norm_that_squares_in_float16():
    from tileq._mix import _gains_of

    class OwnRMSNorm(torch.nn.Module):
        weight = torch.full([256], 3.0).half()

        def forward(self, x):
            return self.weight * x * x.square().mean(-1, keepdim=True).rsqrt()

    assert torch.equal(_gains_of(OwnRMSNorm()), OwnRMSNorm.weight)


def test_bf16_tensors_and_parameters_are_taken(noise):
    weights = torch.from_numpy(noise(4, 256)).bfloat16()
    expected = tileq.quantize(weights.float().numpy(), "IQ4_K").data
    for given in (weights, torch.nn.Parameter(weights)):
        assert (tileq.quantize(given, "IQ4_K").data == expected).all()


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
def test_queries_and_keys_come_back_in_the_order_of_transformers(data, tmp_path, name):
    safetensors = pytest.importorskip("safetensors.torch")
    folder = data / "checkpoints" / name
    subprocess.run(["tileq", "convert", folder, tmp_path / "out"], check=True)
    model, stored = (
        tileq.read(tmp_path / "out"),
        safetensors.load_file(folder / "model.safetensors"),
    )
    for role in "qkv":
        for ending in ("weight", "bias"):
            if (
                expected := stored.get(f"model.layers.1.self_attn.{role}_proj.{ending}")
            ) is not None:
                tensor = tileq.transformers_tensor(model, f"blk.1.attn_{role}.{ending}")
                assert (tensor.decode() == expected.float().numpy()).all()


def test_interleaved_queries_are_not_reordered(noise):
    keys = {"general.architecture": "llama", "llama.attention.head_count": 2}
    model = tileq.Model(keys, {"blk.0.attn_q.weight": tileq.quantize(noise(16, 256), "IQ4_K_R4")})
    with pytest.raises(ValueError, match="IQ4_K_R4 mixes their bytes"):
        tileq.transformers_tensor(model, "blk.0.attn_q.weight")


def test_a_multimodal_gemma_has_the_layers_and_gains_of_its_text_model(data):
    transformers = pytest.importorskip("transformers")
    from tileq._mix import Mix, _keys_of

    folder = data / "checkpoints" / "gemma3-vision"
    config = transformers.AutoConfig.from_pretrained(folder)
    assert _keys_of(config)["gemma3.block_count"] == config.text_config.num_hidden_layers
    model = transformers.AutoModelForCausalLM.from_config(config.text_config).float()
    model.model.norm.weight.data.fill_(1)
    assert Mix(model, "Q4_K_M").importance(model.lm_head) == pytest.approx(4, rel=1e-3)
