"""from_pretrained with a TileqConfig, and save_pretrained."""

import copy
import json
import pickle
import shutil
import weakref

import pytest
from small_models import (
    TOKENS,
    TileqConfig,
    error_of,
    folder_of,
    from_gguf,
    load,
    logits_of,
    torch,
    transformers,
    widened,
)

import tileq

FAMILIES = [
    *("gpt2", "llama-linear", "phi3", "gemma3-vision", "mixtral", "qwen3-moe", "qwen3-moe-fused"),
    *("gpt-oss", "deepseek-v3", "glm4-moe", "minimax-m2", "llama4", "gemma4-mixture"),
    *("qwen3-next", "qwen3.5-moe"),
]
STAY_FLOATS = ("vision", "projector", "wpe", "gate.weight", "router", "conv1d")


@pytest.mark.filterwarnings("error::tileq.TileqWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_packed_keeps_its_logits_and_survives_saving(name, tmp_path):
    model = load(folder_of(name), TileqConfig("F32", exact=True))
    matrices = [key for key, each in model.named_parameters() if each.ndim > 1]
    assert [key for key in matrices if not any(part in key for part in STAY_FLOATS)] == []
    logits = logits_of(model)
    assert error_of(logits, logits_of(load(folder_of(name)))) < 1e-5
    model.save_pretrained(tmp_path, max_shard_size="30kB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    again, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(logits_of(again), logits)


@pytest.mark.filterwarnings("ignore::tileq.TileqWarning")
@pytest.mark.parametrize(
    ("name", "type", "options", "settings"),
    [
        ("gpt2", "IQ4_K", {}, {}),
        ("llama-linear", "Q3_K_M", {"effort": 0}, {}),
        ("gemma3", "IQ3_K", {"pure": True}, {}),
        ("mixtral", "IQ4_K_R4", {}, {}),
        ("gpt-oss", "Q4_K_M", {}, {"swiglu_limit": 7.0}),
        ("glm4-moe", "Q2_K", {"effort": 0}, {"num_hidden_layers": 16, "n_routed_experts": 2}),
    ],
)
def test_the_weights_are_those_that_the_command_writes(tmp_path, name, type, options, settings):
    widened(name, tmp_path, **settings)
    tileq.quantize_model(tmp_path, tmp_path / "out.gguf", type, **options)
    expected, model = from_gguf(tmp_path / "out.gguf"), load(tmp_path, TileqConfig(type, **options))
    assert model.config.quantization_config.types == expected.config.quantization_config.types
    assert torch.equal(logits_of(model), logits_of(expected))


def test_the_output_matrix_is_weighed_by_the_exact_gains_of_the_last_norm():
    from tileq._mix import Mix

    model = load(folder_of("llama"), rms_norm_eps=1e-5)
    squares = model.model.norm.weight.detach().numpy() ** 2
    assert Mix(model, "IQ4_K").importance(model.lm_head).max() == squares.max()


def test_one_float_matrix_is_held_at_a_time(monkeypatch):
    from tileq.transformers._packing import Packing

    seen, alive, pack = [], [], Packing._pack

    def watched(self, site, parameter, floats):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(floats))
        return pack(self, site, parameter, floats)

    monkeypatch.setattr(Packing, "_pack", watched)
    load(folder_of("mixtral"), TileqConfig("Q8_0"))
    assert alive == [0] * 13


def test_a_large_matrix_is_quantized_in_pieces_to_the_same_bytes(monkeypatch):
    from tileq.transformers import _packing

    whole = load(folder_of("gpt-oss"), TileqConfig("Q4_0_R8", pure=True)).state_dict()
    monkeypatch.setattr(_packing, "_PIECE_WEIGHTS", 32 * 27)
    pieces = load(folder_of("gpt-oss"), TileqConfig("Q4_0_R8", pure=True)).state_dict()
    assert all(torch.equal(pieces[key], each) for key, each in whole.items())


def test_rows_that_are_not_whole_bundles_get_the_plain_type():
    types = load(
        folder_of("qwen3-moe"), TileqConfig("Q8_0_R8", pure=True)
    ).config.quantization_config.types
    assert types["model.layers.0.self_attn.q_proj.weight"] == "Q8_0_R8"
    assert types["model.layers.0.mlp.experts.up_proj"] == "Q8_0"  # It has 20 rows.


def test_named_modules_stay_floats_and_so_does_what_is_tied_to_them(tmp_path):
    config = TileqConfig(
        "Q8_0", modules_to_not_convert=["lm_head", r"layers\.0", "experts", "proj"]
    )
    with pytest.warns(tileq.TileqWarning, match="'proj' matches no module"):
        model = load(folder_of("mixtral"), config)
    names = {f"model.layers.1.self_attn.{role}_proj.weight" for role in "qkvo"}
    assert model.config.quantization_config.types.keys() == names
    assert config.types == {}
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert torch.equal(logits_of(again), logits_of(model))


def test_a_layer_of_an_unknown_class_stays_floats_with_a_warning(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.FalconConfig(vocab_size=96, **sizes)
    transformers.FalconForCausalLM(config).save_pretrained(tmp_path)
    with pytest.warns(tileq.TileqWarning, match="does not know FalconLinear"):
        model = load(tmp_path, TileqConfig("F32"))
    assert error_of(logits_of(model), logits_of(load(tmp_path))) < 1e-5


@pytest.mark.filterwarnings("ignore::tileq.TileqWarning")
@pytest.mark.parametrize("kind", ["granitemoe", "hunyuan_v1_moe"])
def test_a_router_that_holds_a_linear_layer_stays_floats(kind, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(kind, vocab_size=96, num_hidden_layers=1, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = load(tmp_path, TileqConfig("F32", exact=True))
    assert not [key for key in model.config.quantization_config.types if "router" in key]
    assert error_of(logits_of(model), logits_of(load(tmp_path))) < 1e-5


def test_a_model_whose_norms_have_no_gains_generates_and_is_saved(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.OlmoConfig(vocab_size=96, num_hidden_layers=1, eos_token_id=2, **sizes)
    transformers.OlmoForCausalLM(config).save_pretrained(tmp_path / "floats")
    model = load(tmp_path / "floats", TileqConfig("Q8_0"), dtype=torch.bfloat16)
    assert (model.dtype, model.device.type) == (torch.bfloat16, "cpu")
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2).shape == (1, 72)
    model.save_pretrained(tmp_path / "packed")
    again, report = load(tmp_path / "packed", dtype="auto", output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(logits_of(again), logits_of(model))


def test_tied_embeddings_are_held_and_saved_once(tmp_path):
    from safetensors.torch import load_file

    load(folder_of("llama"), TileqConfig("Q8_0")).save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert not any("lm_head" in key for key in saved)
    model = load(tmp_path)
    model.tie_weights()
    assert model.lm_head.packed["weight"] is model.model.embed_tokens.packed["weight"]
    table = model.model.embed_tokens
    assert torch.equal(table.weight[5, :], table(torch.tensor(5)))
    packed = sum(each.numel() for each in saved.values() if each.dtype == torch.uint8)
    floats = 4 * model.num_parameters()
    assert model.get_memory_footprint(return_buffers=False) == packed + floats


def test_a_saved_folder_loads_under_another_head_and_can_be_saved_over(tmp_path):
    model = load(folder_of("llama-3"), TileqConfig("Q8_0"))
    model.save_pretrained(tmp_path)
    load(tmp_path).save_pretrained(tmp_path)
    expected = model.model(TOKENS).last_hidden_state
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path)(TOKENS)[0], expected)
    scorer = transformers.AutoModelForSequenceClassification
    for model in (
        scorer.from_pretrained(tmp_path),
        scorer.from_pretrained(folder_of("llama-3"), quantization_config=TileqConfig("Q8_0")),
    ):
        assert model.score.weight.requires_grad
        assert model(TOKENS).logits.shape == (1, 2)


def test_casts_copies_and_empty_batches():
    model = load(folder_of("gpt-oss"), TileqConfig("Q8_0"))
    logits = logits_of(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits_of(other), logits)
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2).shape == (1, 72)
    nothing = model.model.embed_tokens(TOKENS[:, :0])[0]
    routes = torch.zeros(0, 2)
    assert model.model.layers[0].mlp.experts(nothing, routes.long(), routes).shape == (0, 32)
    with pytest.raises(IndexError, match="no row 384 among 384"):
        model(torch.tensor([[384]]))


def test_bfloat16_on_loading_or_later():
    config = TileqConfig("Q8_0", exact=True)
    expected = logits_of(load(folder_of("gemma3"), config))
    # bfloat16 should cost no more than it does in transformers' own layers.
    plain = (logits_of(load(folder_of("gemma3"), dtype=t)).float() for t in ("bfloat16", "float32"))
    cost = error_of(*plain)
    for model in (
        load(folder_of("gemma3"), config, dtype=torch.bfloat16),
        load(folder_of("gemma3"), config).to(torch.bfloat16),
    ):
        assert logits_of(model).dtype == torch.bfloat16
        assert error_of(logits_of(model).float(), expected) < 2 * cost


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_without_the_import_a_saved_folder_is_refused(name, tmp_path, monkeypatch):
    from transformers.quantizers import auto

    load(folder_of(name), TileqConfig("Q8_0")).save_pretrained(tmp_path)
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "tileq")
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "tileq")
    with pytest.raises(RuntimeError, match="mismatched"):
        load(tmp_path)


def test_damaged_folders_are_refused(tmp_path):
    from safetensors.torch import load_file, save_file

    load(folder_of("mixtral"), TileqConfig("Q8_0")).save_pretrained(tmp_path / "good")
    tensors, folder = load_file(tmp_path / "good" / "model.safetensors"), tmp_path / "bad"
    shutil.copytree(tmp_path / "good", folder)
    query, gate = "model.layers.1.self_attn.q_proj.weight", "model.layers.0.mlp.experts.gate_proj"
    for key, value, message in (
        (query, None, "are missing"),
        (gate, None, "are missing"),
        (f"{gate}_layout", None, "are missing"),
        (query, tensors[query][:8].clone(), "bytes have the shape"),
        ("model.norm.weight", torch.ones(1), "but the config gives it"),
    ):
        changed = {k: v for k, v in (tensors | {key: value}).items() if v is not None}
        save_file(changed, folder / "model.safetensors")
        with pytest.raises(ValueError, match=f"{key.removesuffix('_layout')}.*{message}"):
            load(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with pytest.raises(ValueError, match="has no place"):
        load(folder)


def test_bad_settings_are_refused_before_loading():
    for arguments, error, message in (
        ({"type": "Q9"}, tileq.UsageError, "Q9"),
        ({"type": "Q4_K_M", "pure": True}, tileq.UsageError, "Q4_K_M"),
        ({"type": "Q8_K_R8"}, tileq.UsageError, "Q8_K_R8"),
        ({"type": "Q8_K_R8", "pure": True}, tileq.UsageError, "Q8_K_R8"),
        ({"type": 4}, TypeError, "must be a name"),
        ({"effort": 4}, tileq.UsageError, "from 0 to 3"),
        ({"modules_to_not_convert": "lm_head"}, TypeError, "a list of names"),
        ({"modules_to_not_convert": ["("]}, tileq.UsageError, "modules_to_not_convert"),
    ):
        with pytest.raises(error, match=message):
            TileqConfig(**arguments)
    pytest.importorskip("accelerate")
    with pytest.raises(ValueError, match="onto one device"):
        load(folder_of("llama"), TileqConfig(), device_map={"model": "cpu", "lm_head": "disk"})
