"""All that the decoder needs to know of a model. The defaults are Llama's."""

from dataclasses import dataclass
from typing import NamedTuple

from lockstep_generator.kernels.interface import Activation


@dataclass(frozen=True)
class Layout:
    """What a checkpoint calls its weights. A part with no name is one that the model lacks."""

    roots: tuple[str, ...] = ("model.", "")  # The prefixes that checkpoints use, but for the head.
    heads: tuple[str, ...] = ("lm_head",)
    embedding: str = "embed_tokens"
    positions: str | None = None  # Learned, and added to the embedding.
    final_norm: str = "norm"
    layers: str = "layers"
    # The rest are within a layer. One name for several matrices means that they are stacked.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, ...] = ()  # Of the queries and of the keys.
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    post_norms: tuple[str, ...] = ()  # Of what attention and the MLP add to the residual.
    transposed: bool = False  # Whether a layer's matrices are stored as [inputs, outputs].


class Attention(NamedTuple):
    """How one layer attends."""

    window: int | None
    scale: float
    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class ModelConfig:
    """The fingerprint hashes its fields' repr, so they hold only plain values."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rotary_frequencies: tuple[float, ...]  # Zeros turn nothing.
    tied_embeddings: bool
    context_length: int
    end_token_ids: tuple[int, ...]

    layout: Layout = Layout()
    embedding_scale: float = 1.0
    layer_norm: bool = False  # With a bias, in place of RMS norm.
    norm_offset: float = 0.0  # Added to each norm's stored weights.
    activation: Activation = "silu"
    gated: bool = True
    biased: tuple[str, ...] = ()  # Of qkv, attention_out, gate_up (with no gate) and down.
    score_scale: float | None = None  # In place of 1/√head_dim.
    scale_by_depth: bool = False  # Whether the nth layer also divides its scores by n.
    window: int | None = None
    windowed_layers: tuple[int, ...] = ()
    windowed_frequencies: tuple[float, ...] | None = None  # Where those layers have their own.

    def attention(self, layer: int) -> Attention:
        scale = self.score_scale or self.head_dim**-0.5
        if self.scale_by_depth:
            scale /= layer + 1
        if layer not in self.windowed_layers:
            return Attention(None, scale, self.rotary_frequencies)
        return Attention(self.window, scale, self.windowed_frequencies or self.rotary_frequencies)
