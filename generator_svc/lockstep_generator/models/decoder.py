"""The transformer, written once against the kernel interface."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import Kernels, KVCache, Matrix, Rows, Seats
from lockstep_generator.models.checkpoint import Checkpoint
from lockstep_generator.models.config import ModelConfig


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Workspace:
    """The activations that every layer reuses, each [rows, its width]."""

    residual: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gated: Tensor

    def first(self, rows: int) -> "Workspace":
        return Workspace(*(buffer[:rows] for buffer in vars(self).values()))


class Decoder:
    def __init__(
        self, kernels: Kernels, config: ModelConfig, checkpoint: Checkpoint, rounded: bool = False
    ) -> None:
        self.kernels, self.config, self.dtype = kernels, config, checkpoint.dtype
        hidden, inner, read = config.hidden_size, config.intermediate_size, checkpoint.read
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def pack(weight: Tensor, gate: Tensor | None = None) -> Matrix:
            return kernels.pack(weight, gate=gate, rounded=rounded)

        def norm(name: str) -> Tensor:
            return read(f"{name}.weight", hidden).to(kernels.device)

        def layer(name: str) -> Layer:
            parts = zip("qkv", (q_size, kv_size, kv_size), strict=True)
            qkv = [read(f"{name}.self_attn.{x}_proj.weight", size, hidden) for x, size in parts]
            return Layer(
                attention_norm=norm(f"{name}.input_layernorm"),
                qkv=pack(torch.cat(qkv)),
                attention_out=pack(read(f"{name}.self_attn.o_proj.weight", hidden, q_size)),
                mlp_norm=norm(f"{name}.post_attention_layernorm"),
                gate_up=pack(
                    read(f"{name}.mlp.up_proj.weight", inner, hidden),
                    read(f"{name}.mlp.gate_proj.weight", inner, hidden),
                ),
                down=pack(read(f"{name}.mlp.down_proj.weight", hidden, inner)),
            )

        tables = ["model.embed_tokens.weight", "lm_head.weight"]
        if config.tied_embeddings:  # Either name may be the one that was saved.
            tables = [next((name for name in tables if name in checkpoint), tables[0])]
        packed = [pack(read(name, config.vocab_size, hidden)) for name in tables]
        self._embedding, self._head = packed[0], packed[-1]
        self._layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
        self._final_norm = norm("model.norm")

    def new_workspace(self, rows: int) -> Workspace:
        c = self.config
        qkv, attended = (c.heads + 2 * c.kv_heads) * c.head_dim, c.heads * c.head_dim
        return Workspace(
            self.kernels.new_activations(rows, c.hidden_size, torch.float32),
            *(
                self.kernels.new_activations(rows, width, self.dtype)
                for width in (c.hidden_size, qkv, attended, c.intermediate_size)
            ),
        )

    def forward(
        self, seats: Seats, rows: Rows, caches: Sequence[KVCache], rotary: Tensor, work: Workspace
    ) -> None:
        """Fill the caches at these rows, and leave their last states in `work.residual`."""
        kernels, epsilon = self.kernels, self.config.norm_epsilon
        kernels.embed(self._embedding, seats, rows, work.residual)
        for layer, cache in zip(self._layers, caches, strict=True):
            kernels.rms_norm(work.residual, layer.attention_norm, epsilon, work.normed)
            kernels.linear(work.normed, layer.qkv, work.qkv)
            kernels.attention(work.qkv, rotary, cache, seats, rows, work.attended)
            kernels.linear(work.attended, layer.attention_out, work.residual, add=True)
            kernels.rms_norm(work.residual, layer.mlp_norm, epsilon, work.normed)
            kernels.linear(work.normed, layer.gate_up, work.gated)
            kernels.linear(work.gated, layer.down, work.residual, add=True)

    def logits(self, work: Workspace, picks: Tensor, out: Tensor) -> None:
        """The logits of the picked rows of the last forward pass."""
        normed, epsilon = work.normed[: len(picks)], self.config.norm_epsilon
        self.kernels.rms_norm(work.residual, self._final_norm, epsilon, normed, picks)
        self.kernels.linear(normed, self._head, out)
