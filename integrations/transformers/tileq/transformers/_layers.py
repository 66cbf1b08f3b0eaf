"""The embeddings and experts of a transformers model, over packed weights."""

from typing import Any

import torch

from tileq._torch.packed import Packed, PackedModule


class _Table:
    """Gives the little that models ask of their embeddings' `weight`: its kind, and a few rows."""

    def __init__(self, weights: Packed, like: torch.Tensor) -> None:
        self._weights, self.dtype, self.device = weights, like.dtype, like.device
        self.shape, self.requires_grad = torch.Size(weights.shape), False

    def __getitem__(self, index: Any) -> torch.Tensor:
        rows, *rest = index if isinstance(index, tuple) else (index,)
        indices = torch.arange(self.shape[0], device=self.device)[rows]
        return self._weights.rows(indices).to(self.dtype)[(..., *rest)]


class Embedding(PackedModule):
    """Decodes the rows that are looked up, in the model's dtype, and multiplies them by `scale`."""

    def __init__(self, weights: Packed, scale: float = 1, padding_idx: int | None = None) -> None:
        super().__init__()
        self.packed = {"weight": weights}
        self.num_embeddings, self.embedding_dim = weights.shape
        self.scale, self.padding_idx = scale, padding_idx
        # It follows the model's dtype and device, which the packed weights do not.
        self.register_buffer("like", torch.empty(0), persistent=False)

    @property
    def weight(self) -> _Table:
        return _Table(self.packed["weight"], self.like)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        rows = self.packed["weight"].rows(input_ids).to(self.like.dtype)
        # Gemma rounds its scale to the dtype first.
        return rows if self.scale == 1 else rows * self.like.new_tensor(self.scale)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, type={self.packed['weight'].type}"


class Experts(PackedModule):
    """Stands in for a module of fused experts. Gate, up and down are a stack each, as in GGUF.

    It takes over `source`'s biases, and keeps the rest of it for its activation function.
    """

    def __init__(self, source: Any, stacks: dict[str, Packed], *, exact: bool = False) -> None:
        super().__init__()
        self.packed, self.exact = stacks, exact
        self.num_experts = stacks["down_proj"].shape[0]
        self._up_bias = "gate_up_proj_bias" if "gate_proj" in stacks else "up_proj_bias"
        for name in (self._up_bias, "down_proj_bias"):
            bias = getattr(source, name, None)
            self.register_buffer(name, None if bias is None else bias.detach())
        source._parameters.clear()
        source._buffers.clear()
        self.activation = source

    def _activate(self, x: torch.Tensor) -> torch.Tensor:
        if "gate_proj" in self.packed:
            return self.activation._apply_gate(x)
        return self.activation.act_fn(x)

    def _run(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """Row t goes through experts[t]."""
        inner = self.packed["up_proj"].multiply(x, self.exact, experts)
        if "gate_proj" in self.packed:
            gate = self.packed["gate_proj"].multiply(x, self.exact, experts)
            in_halves = getattr(self.activation, "is_concatenated", True)
            inner = torch.stack((gate, inner), -2 if in_halves else -1).flatten(-2)
        if (bias := getattr(self, self._up_bias)) is not None:
            inner = inner + bias[experts]
        out = self.packed["down_proj"].multiply(self._activate(inner), self.exact, experts)
        return out if self.down_proj_bias is None else out + self.down_proj_bias[experts]

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        x = hidden_states.float().repeat_interleave(top_k_index.shape[-1], dim=0)
        each = self._run(x, top_k_index.flatten()).unflatten(0, top_k_index.shape)
        return (each * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        types = ", ".join(f"{name}={stack.type}" for name, stack in self.packed.items())
        return f"{self.num_experts}, {types}"


class Llama4Experts(Experts):
    """Llama 4 hands every expert a copy of every token, which is zero if it is routed elsewhere."""

    def _activate(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, -1)
        return self.activation.act_fn(gate) * up

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        experts = torch.arange(self.num_experts, device=hidden_states.device)
        experts = experts.repeat_interleave(hidden_states.shape[0] // self.num_experts)
        return self._run(hidden_states.float(), experts).to(hidden_states.dtype)
