"""Finds each part of a model in its checkpoint, and packs it for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep_generator.kernels.interface import HeadNorms, Kernels, Matrix
from lockstep_generator.kernels.sources import Dense
from lockstep_generator.models.checkpoint import Checkpoint
from lockstep_generator.models.description import ModelConfig


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None  # A layer norm has one, an RMS norm none.


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    head_norms: HeadNorms | None
    attention_out: Matrix
    after_attention: Norm | None
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix
    after_mlp: Norm | None


class WeightReader:
    def __init__(
        self, kernels: Kernels, config: ModelConfig, checkpoint: Checkpoint, rounded: bool
    ) -> None:
        self._kernels, self._config, self._checkpoint = kernels, config, checkpoint
        self._layout = config.layout
        self._rounded: Any = {"rounded": True} if rounded and not kernels.graph_sizes else {}
        probe = f"{self._layout.layers}.0.{self._layout.attention_norm}.weight"
        self._root = self._stored([root + probe for root in self._layout.roots]).removesuffix(probe)

    def tables(self) -> tuple[Matrix, Matrix]:
        """The embedding and the head."""
        c, embedding = self._config, f"{self._root}{self._layout.embedding}.weight"
        keys = [embedding, self._stored([f"{head}.weight" for head in self._layout.heads])]
        # Either name may be the one that was saved. A head that was trained apart is kept apart.
        if c.tied_embeddings and not self._checkpoint.differ(*keys):
            keys = [self._stored(keys)]
        tables = (self._checkpoint.read(key, c.vocab_size, c.hidden_size) for key in keys)
        packed = [self._kernels.pack(Dense(table), **self._rounded) for table in tables]
        return packed[0], packed[-1]

    def positions(self) -> Tensor | None:
        c, name = self._config, self._layout.positions
        if name is None:
            return None
        table = self._read(f"{name}.weight", c.context_length, c.hidden_size)
        return table.to(self._kernels.device, torch.float32, copy=True)

    def norm(self, name: str, width: int | None = None) -> Norm:
        c, device = self._config, self._kernels.device
        weight = self._read(f"{name}.weight", width or c.hidden_size)
        bias = self._read(f"{name}.bias", len(weight)).to(device) if c.layer_norm else None
        return Norm((weight + c.norm_offset if c.norm_offset else weight).to(device), bias)

    def layer(self, index: int) -> Layer:
        c, layout, at = self._config, self._layout, f"{self._layout.layers}.{index}."
        hidden, inner = c.hidden_size, c.intermediate_size
        queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim

        def matrix(role: str, names: Sequence[str], outputs: list[int], inputs: int) -> Matrix:
            weights, bias = self._parts([at + name for name in names], outputs, inputs, role)
            gate = Dense(weights.pop(0)) if role == "gate_up" and c.gated else None
            return self._kernels.pack(
                Dense(torch.cat(weights) if len(weights) > 1 else weights[0]),
                gate=gate,
                bias=bias,
                activation=c.activation if role == "gate_up" else None,
                **self._rounded,
            )

        per_head = [self.norm(at + name, c.head_dim).weight for name in layout.head_norms]
        after = [self.norm(at + name) for name in layout.post_norms]
        return Layer(
            attention_norm=self.norm(at + layout.attention_norm),
            qkv=matrix("qkv", layout.qkv, [queries, keys, keys], hidden),
            head_norms=HeadNorms(torch.stack(per_head), c.norm_epsilon) if per_head else None,
            attention_out=matrix("attention_out", [layout.attention_out], [hidden], queries),
            after_attention=after[0] if after else None,
            mlp_norm=self.norm(at + layout.mlp_norm),
            gate_up=matrix("gate_up", layout.gate_up, [inner] * (1 + c.gated), hidden),
            down=matrix("down", [layout.down], [hidden], inner),
            after_mlp=after[1] if after else None,
        )

    def _parts(
        self, names: list[str], outputs: list[int], inputs: int, role: str
    ) -> tuple[list[Tensor], Tensor | None]:
        """A matrix for each of `outputs`, whether stored apart or stacked, and one bias."""
        stacked = len(names) < len(outputs)
        stored = list(zip(names, [sum(outputs)] if stacked else outputs, strict=True))
        if self._layout.transposed:
            weights = [self._read(f"{n}.weight", inputs, size).T.contiguous() for n, size in stored]
        else:
            weights = [self._read(f"{name}.weight", size, inputs) for name, size in stored]
        bias = None
        if role in self._config.biased:
            bias = torch.cat([self._read(f"{name}.bias", size) for name, size in stored])
        return list(weights[0].split_with_sizes(outputs)) if stacked else weights, bias

    def _read(self, key: str, *shape: int) -> Tensor:
        return self._checkpoint.read(self._root + key, *shape)

    def _stored(self, keys: list[str]) -> str:
        """The first that the checkpoint has; else the first, for the error to name."""
        return next((key for key in keys if key in self._checkpoint), keys[0])
