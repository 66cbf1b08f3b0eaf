"""LoRA over packed weights, torch.compile, and a GPU."""

import pytest
from small_models import TOKENS, TileqConfig, error_of, folder_of, load, logits_of, torch


def with_lora(model, targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets))


@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama", "all-linear"), ("gpt2", ["c_attn", "c_proj"]), ("mixtral", ["q_proj", "v_proj"])],
)
def test_lora_trains_and_leaves_the_weights_alone(name, targets, tmp_path):
    peft = pytest.importorskip("peft")
    base = load(folder_of(name), TileqConfig("Q4_0"))
    before = {key: each.clone() for key, each in base.state_dict().items()}
    base.save_pretrained(tmp_path / "base")
    model = with_lora(base, targets)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    losses = []
    for _ in range(25):
        loss = model(TOKENS[:, :16], labels=TOKENS[:, :16]).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(logits_of(again), logits_of(model))
    after = model.unload().state_dict()
    assert after.keys() == before.keys()
    assert all(torch.equal(after[key], each) for key, each in before.items())


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "llama4"])
def test_adapters_get_the_gradients_that_they_get_over_floats(name):
    gradients = []
    for config in (TileqConfig("F32", exact=True), None):
        model = with_lora(load(folder_of(name), config), ["q_proj", "o_proj"]).train()
        model.gradient_checkpointing_enable()
        model(TOKENS, labels=TOKENS).loss.backward()
        trained = (each for key, each in model.named_parameters() if "lora_B" in key)
        gradients.append(torch.cat([each.grad.flatten() for each in trained]))
    assert error_of(*gradients) < 1e-5


def test_the_trainer_takes_adapters_but_not_a_bare_model(tmp_path):
    from transformers import Trainer, TrainingArguments

    base = load(folder_of("llama"), TileqConfig("Q8_0"), dtype=torch.bfloat16)
    pytest.importorskip("accelerate")
    options = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, bf16=True, report_to=[])
    rows = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    with pytest.raises(ValueError, match="purely quantized"):
        Trainer(base, options, train_dataset=rows)
    model = with_lora(base, "all-linear")
    Trainer(model, options, train_dataset=rows).train()
    assert all(each.any() for key, each in model.named_parameters() if "lora_B" in key)


def test_a_whole_model_compiles_to_one_graph_with_the_ops_in_it():
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def record(graph, _inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    model = load(folder_of("mixtral"), TileqConfig("Q8_0"))
    compiled = torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=record))
    gradients = []
    for each in (compiled, model):
        loss = each(TOKENS, use_cache=False).logits.square().sum()
        gradients.append(torch.autograd.grad(loss, model.model.layers[0].input_layernorm.weight)[0])
    forward, backward = graphs
    products = 2 * (4 + 3) + 1  # Attention and experts in two layers, and the output.
    assert forward.count("tileq.matmul.default") == products
    assert forward.count("tileq.decode_rows.default") == 1
    assert backward.count("tileq.matmul_transposed.default") == products
    assert error_of(*gradients) < 1e-5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_a_gpu_agrees_with_the_cpu():
    model = load(folder_of("gpt-oss"), TileqConfig("Q4_0", exact=True))
    expected = logits_of(model)
    with torch.no_grad():
        assert error_of(model.cuda()(TOKENS.cuda()).logits[0].cpu(), expected) < 1e-4
