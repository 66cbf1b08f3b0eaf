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
    with pytest.raises(RuntimeError, match="no gradient"):
        (layer(x.requires_grad_()).sum() + x.sum()).backward()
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
    with pytest.raises(RuntimeError, match="cannot be saved"):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before
