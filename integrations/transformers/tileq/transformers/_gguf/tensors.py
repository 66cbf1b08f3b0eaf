"""A file's tensors under transformers' names, with the converters' changes undone."""

import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tileq._torch.packed import Packed
from tileq.files import Model
from tileq.layouts import transformers_rows
from tileq.transformers._gguf.architectures import Architecture

_OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "lm_head": "output",
}

_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt": "ssm_dt",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "self_attn.o_proj": "attn_output",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.gate.e_score_correction": "exp_probs_b",
    "mlp.e_score_correction": "exp_probs_b",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{shared}.{part}_proj": f"ffn_{part}_shexp"
        for shared in ("shared_expert", "shared_experts")
        for part in ("gate", "up", "down")
    },
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def _value_channels(config: Any, size: int) -> NDArray[np.int32]:
    """Where a file has a delta net's channels, of which each value head has `size`.

    transformers keeps the value heads of one key head together. In files, the key heads take turns.
    """
    channels = np.arange(config.linear_num_value_heads * size, dtype=np.int32)
    return channels.reshape(-1, config.linear_num_key_heads, size).swapaxes(0, 1).ravel()


class Tensors:
    """Those that nothing has taken are left in `unused`."""

    def __init__(self, file: Model, architecture: Architecture, config: Any) -> None:
        self._file, self._architecture, self._config = file, architecture, config
        self._in_layers = _IN_LAYERS | {
            "post_attention_layernorm": architecture.post_attention_norm
        }
        self.unused = set(filter(self._needs_a_place, file.tensors))

    def _needs_a_place(self, name: str) -> bool:
        if re.fullmatch(r"rope_(freqs|factors_(long|short))\.weight", name):
            return not hasattr(self._config, "rope_parameters")
        layer = re.match(r"blk\.(\d+)\.", name)
        blocks = self._file.keys[f"{self._file.keys['general.architecture']}.block_count"]
        # transformers does not run the layers that predict further tokens.
        return not (layer and self._config.num_hidden_layers <= int(layer[1]) < blocks)

    def _name_of(self, key: str) -> str:
        module = re.sub(r"\.weight$|[._]bias$", "", key)
        if found := re.fullmatch(r"\w+\.\w+\.(\d+)\.(.+)", module):
            if found[2] == "linear_attn.A_log":
                return f"blk.{found[1]}.ssm_a"
            stem = f"blk.{found[1]}.{self._in_layers.get(found[2], found[2])}"
        else:
            stem = _OUTSIDE_LAYERS.get(module, module)
        return f"{stem}.bias" if key.endswith("bias") else f"{stem}.weight"

    def _take(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self._file.tensors:
            raise ValueError(f"the tensor {name} is missing")
        tensor = self._file.tensors[name]
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(f"{name} has the shape {tensor.shape}, but the keys give it {shape}")
        self.unused.discard(name)
        return tensor

    def _row_order(self, key: str, rows: int) -> NDArray[np.int32] | None:
        if re.search(r"linear_attn\.(in_proj_[ab]|A_log|dt_bias)", key):
            return _value_channels(self._config, 1)
        if re.search(r"linear_attn\.(in_proj_(qkv|z)|conv1d)", key):
            values = _value_channels(self._config, self._config.linear_value_head_dim)
            first = rows - len(values)  # Queries and keys come before them.
            return np.concatenate([np.arange(first, dtype=np.int32), first + values])
        return transformers_rows(self._file, self._name_of(key))

    def _joined_latent(self, name: str) -> NDArray[np.float32]:
        config = self._config
        heads, latent = config.num_attention_heads, config.kv_lora_rank
        keys = self._take(name.replace("kv_b", "k_b"), (heads, latent, config.qk_nope_head_dim))
        values = self._take(name.replace("kv_b", "v_b"), (heads, config.v_head_dim, latent))
        parts = (keys.decode().reshape(heads, latent, -1).swapaxes(1, 2), values.decode())
        return np.concatenate([part.reshape(heads, -1, latent) for part in parts], axis=1)

    def can_stay_packed(self, key: str) -> bool:
        """A file may have DeepSeek's kv_b_proj only in two parts, one of them transposed."""
        return not key.endswith("kv_b_proj.weight") or self._name_of(key) in self._file.tensors

    def packed(self, key: str, shape: tuple[int, ...]) -> Packed:
        name = self._name_of(key)
        tensor = self._take(name, shape)
        if name.endswith("attn_kv_b.weight"):  # The two parts would repeat it.
            self.unused -= {name.replace("kv_b", part) for part in ("k_b", "v_b")}
        inputs = None
        if key.endswith("linear_attn.out_proj.weight"):
            channels = _value_channels(self._config, self._config.linear_value_head_dim)
            inputs = channels.argsort().astype(np.int32)
        # Moving rows would copy them out of the file, and an interleaved type's cannot be moved.
        return Packed.view(tensor, inputs, self._row_order(key, shape[0]))

    def floats(self, key: str, shape: tuple[int, ...]) -> torch.Tensor:
        if key.endswith("gate_up_proj_bias"):  # gpt-oss's gates and ups take turns.
            half = (shape[0], shape[1] // 2)
            parts = [self.floats(key.replace("gate_up", part), half) for part in ("gate", "up")]
            return torch.stack(parts, -1).flatten(-2)
        name = self._name_of(key)
        if not self.can_stay_packed(key):
            return torch.from_numpy(self._joined_latent(name).reshape(shape))
        values = self._take(name, shape).decode().reshape(shape)
        if self._architecture.gains_less_one and re.search(r"(?<!ssm)_norm\.weight$", name):
            values -= 1
        if name.endswith("ssm_a"):
            values = np.log(-values)
        order = self._row_order(key, shape[0])
        return torch.from_numpy(values if order is None else values[order])
