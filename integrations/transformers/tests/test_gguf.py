"""from_gguf, against transformers' own models and tileq's."""

import json
import shutil

import numpy as np
import pytest
from small_models import (
    TOKENS,
    decoded,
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

pytestmark = pytest.mark.filterwarnings("ignore::tileq.TileqWarning")

FAMILIES = [
    *("gpt2", "llama", "llama-3", "llama-linear", "mistral", "mixtral", "phi3", "phi3-long"),
    *("qwen2", "qwen3", "qwen3-moe", "gemma3", "gpt-oss", "glm4-moe", "deepseek-v3"),
    *("qwen3.5", "qwen3.5-moe", "kimi-k2", "minimax-m2"),
]
# transformers 5.9 lacks the first's model_type, and ignores the second's rotary_dim.
NO_REFERENCE = ("kimi-k2", "minimax-m2")


def converted(folder, path):
    tileq.convert(folder, path, outtype="f32")
    file = tileq.read(path)
    if file.keys.pop("gpt-oss.swiglu_limit", None):  # transformers 5.9 always clamps at 7.
        tileq.write(file, path)
    return path


def tileq_logits(path):
    model = tileq.LanguageModel(path, precision="exact", threads=1)
    return torch.from_numpy(model.logits(TOKENS[0].tolist()))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_its_checkpoint_and_with_tileq(name, tmp_path):
    path = converted(folder_of(name), tmp_path / "model.gguf")
    model = from_gguf(path, exact=True)
    logits = logits_of(model)
    # tileq's keys and values are fp16.
    assert error_of(logits, tileq_logits(path)) < 2e-3
    if name not in NO_REFERENCE:
        reference = load(folder_of(name), **({"swiglu_limit": 7.0} if name == "gpt-oss" else {}))
        assert error_of(logits, logits_of(reference)) < 1e-5
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits_of(load(tmp_path / "saved")), logits)


@pytest.mark.parametrize("type", ["IQ4_K", "IQ3_KS", "IQ2_KT", "IQ4_K_R4", "IQ1_S_R4", "MXFP4_R8"])
def test_a_type_stays_in_the_file_and_gives_the_logits_of_its_decoded_weights(type, tmp_path):
    path = converted(widened("mixtral", tmp_path, num_hidden_layers=1), tmp_path / "model.gguf")
    file = tileq.read(path)
    for name, tensor in file.tensors.items():
        if tensor.shape[-1] == 256 and len(tensor.shape) > 1 and "gate_inp" not in name:
            file.tensors[name] = tileq.quantize(tensor.decode(), type, effort=0)
    tileq.write(file, path)
    model = from_gguf(path, exact=True)
    assert set(model.config.quantization_config.types.values()) == {type}
    expected = from_gguf(decoded(path), exact=True)
    assert error_of(logits_of(model), logits_of(expected)) < 1e-5
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if line.rstrip().endswith(str(path))]
    for key in model.config.quantization_config.types:
        address = model.state_dict()[key].data_ptr()
        assert any(int(start, 16) <= address < int(end, 16) for start, end in spans), key


@pytest.mark.parametrize("name", ["gptq-4-act-order", "awq", "nf4"])
def test_imported_types_keep_their_column_order_through_gradients_and_saving(name, tmp_path):
    shutil.copytree(folder_of(name), tmp_path / "source")
    tokenizer = json.loads((folder_of("llama") / "tokenizer.json").read_text())
    tokenizer |= {"added_tokens": [], "post_processor": None}  # These models have few tokens.
    tokenizer["model"] |= {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}
    (tmp_path / "source" / "tokenizer.json").write_text(json.dumps(tokenizer))
    tileq.convert(tmp_path / "source", path := tmp_path / "model.gguf")
    tensors = tileq.read(path).tensors.values()
    assert any(t.column_order is not None for t in tensors) == ("act-order" in name)
    from_gguf(path, exact=True).save_pretrained(tmp_path / "saved")
    results = []
    for model in (load(tmp_path / "saved"), from_gguf(decoded(path), exact=True)):
        x = model.get_input_embeddings()(TOKENS[:, :20]).requires_grad_()
        logits = model(inputs_embeds=x).logits
        results.append((logits.detach(), *torch.autograd.grad(logits.square().sum(), x)))
    for actual, expected in zip(*results, strict=True):
        assert error_of(actual, expected) < 1e-5


def test_shards_options_and_a_state_dict_over_the_mapped_file(tmp_path):
    tileq.quantize_model(folder_of("llama"), tmp_path / "model.gguf", "Q8_0", split_max_tensors=8)
    tileq.quantize_model(folder_of("llama"), tmp_path / "other.gguf", "Q4_0")
    first = next(tmp_path.glob("model-00001-*"))
    model, other = (from_gguf(each, dtype="bfloat16") for each in (first, tmp_path / "other.gguf"))
    assert logits_of(model).dtype == torch.bfloat16
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits_of(model), logits_of(other))
    with pytest.raises(TypeError, match="takes no config"):
        from_gguf(first, config=model.config)


def test_llama_3s_published_rope_is_recognized(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    widened("llama-3", tmp_path, rope_parameters=rope, max_position_embeddings=131072, head_dim=64)
    assert from_gguf(converted(tmp_path, tmp_path / "model.gguf")).config.rope_parameters == rope


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("qwen3", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}),
        ("gemma3", {"query_pre_attn_scalar": 7}),
    ],
)
def test_settings_come_back(name, settings, tmp_path):
    more = {"max_position_embeddings": 64, "use_sliding_window": True} if name != "gemma3" else {}
    if "rope_parameters" in settings:
        settings["rope_parameters"] |= {"rope_theta": 100.0, "original_max_position_embeddings": 16}
    widened(name, tmp_path, initializer_range=0.1, **more, **settings)
    model = from_gguf(converted(tmp_path, tmp_path / "model.gguf"), exact=True)
    assert error_of(logits_of(model), logits_of(load(tmp_path))) < 1e-5


def test_a_llama_file_may_have_a_window_in_some_layers(tmp_path):
    file = tileq.read(path := converted(folder_of("mistral"), tmp_path / "model.gguf"))
    file.keys["llama.attention.sliding_window_pattern"] = np.array([False, True])
    tileq.write(file, path)
    assert error_of(logits_of(from_gguf(path, exact=True)), tileq_logits(path)) < 2e-3


def test_a_qwen3_mixture_may_say_that_it_has_no_shared_expert(tmp_path):
    file = tileq.read(path := converted(folder_of("qwen3-moe"), tmp_path / "model.gguf"))
    expected = logits_of(from_gguf(path))
    file.keys["qwen3moe.expert_shared_feed_forward_length"] = 0
    tileq.write(file, path)
    assert torch.equal(logits_of(from_gguf(path)), expected)


def test_deepseeks_whole_kv_b_stays_packed(tmp_path):
    file = tileq.read(path := converted(folder_of("deepseek-v3"), tmp_path / "model.gguf"))
    reference = load(folder_of("deepseek-v3"))
    for index, layer in enumerate(reference.model.layers):
        weights = layer.self_attn.kv_b_proj.weight.detach().numpy()
        file.tensors[f"blk.{index}.attn_kv_b.weight"] = tileq.Tensor.from_array(weights)
    tileq.write(file, path)
    model = from_gguf(path, exact=True)
    assert "model.layers.0.self_attn.kv_b_proj.weight" in model.config.quantization_config.types
    assert error_of(logits_of(model), logits_of(reference)) < 1e-5


ONES = tileq.Tensor.from_array(np.ones(32, np.float32))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "llama4"}, {}, "the architecture llama4 cannot be loaded"),
        ({"llama.logit_scale": 2.0}, {}, "would not honour llama.logit_scale"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"llama.rope.dimension_count": 4}, {}, "a part of each head"),
        ({"llama.rope.scaling.type": "other"}, {}, "of the type 'other'"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "no form for this combination"),
        ({"llama.block_count": None}, {}, "the key llama.block_count is missing"),
        ({"llama.attention.head_count": 0}, {}, "one positive integer"),
        ({"llama.feed_forward_length": 64}, {}, "ffn_gate.weight has the shape"),
        ({}, {"blk.1.attn_v.weight": None}, "blk.1.attn_v.weight is missing"),
        ({}, {"blk.0.attn_q_norm.weight": ONES}, "no place for blk.0.attn_q_norm.weight"),
        ({}, {"blk.2.attn_norm.weight": ONES}, "no place for blk.2.attn_norm.weight"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(keys, tensors, message, tmp_path):
    file = tileq.read(path := converted(folder_of("llama"), tmp_path / "model.gguf"))
    file.keys = {name: each for name, each in (file.keys | keys).items() if each is not None}
    file.tensors = {name: each for name, each in (file.tensors | tensors).items() if each}
    tileq.write(file, path)
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
        from_gguf(path)


def test_generation_stops_at_the_files_end_tokens(tmp_path):
    file = tileq.read(path := converted(folder_of("llama"), tmp_path / "model.gguf"))
    likeliest = int(logits_of(from_gguf(path))[-1].argmax())
    file.keys |= {"tokenizer.ggml.eos_token_id": 1, "tokenizer.ggml.eot_token_id": likeliest}
    tileq.write(file, path)
    model = from_gguf(path)
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert model.generate(TOKENS, max_new_tokens=5)[0, 70:].tolist() == [likeliest]
