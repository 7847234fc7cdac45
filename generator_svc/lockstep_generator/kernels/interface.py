"""What a backend provides. Every kernel is invariant: a row's bits depend on that row alone.

A batch is a flat list of rows, each one position of the sequence that has some slot. All that
kernels know of a sequence is in `Slots`, on the device, so a guess that one step samples feeds the
next with no trip to the host. Kernels write into tensors that the caller owns, so that a run of
them can be captured once and replayed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from lockstep_generator.data import slots
from lockstep_generator.kernels.lora import Lora, LoraLimits, LoraStack
from lockstep_generator.kernels.matrix import Activation, Matrix
from lockstep_generator.kernels.recurrence import DeltaShape, DeltaWeights
from lockstep_generator.kernels.routing import Router, Routing
from lockstep_generator.kernels.sources import WeightSource

Slots: TypeAlias = slots.Slots[Tensor]


@dataclass(frozen=True)
class Rows:
    """A batch. The rows of one slot are adjacent, at consecutive positions.

    A backend with `graph_sizes` also takes rows whose slot, position and pick are PADDING. They
    leave the slots and the cache alone, and their own results mean nothing.
    """

    slots: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]

    def __len__(self) -> int:
        return self.slots.shape[0]

    def __getitem__(self, part: slice) -> Self:
        return type(self)(self.slots[part], self.positions[part])


@dataclass(frozen=True)
class HeadNorms:
    """An RMS norm over each head of the queries and of the keys, before they are rotated."""

    weights: Tensor  # float32 [2, head_dim]: the queries', then the keys'
    epsilon: float


class AttentionOptions(NamedTuple):
    window: int | None = None  # A query at position p sees only the positions above p - window.
    scale: float | None = None  # Of the scores, in place of 1/√head_dim.
    norms: HeadNorms | None = None
    cap: float | None = None  # A scaled score s becomes cap·tanh(s / cap).
    sinks: Tensor | None = None  # float32 [heads]: one more score in each softmax, with no value.
    # Where these heads are one rank's share: the query and key-value heads of the whole layer.
    whole_heads: tuple[int, int] | None = None


PLAIN_ATTENTION = AttentionOptions()


@dataclass(frozen=True)
class KVCache:
    """One layer's pages, in the layout that its backend likes. Unwritten entries may hold NaN."""

    keys: Tensor
    values: Tensor
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Scores:
    """For each row, one token's score and the best tokens. Of equals, the lowest id comes first."""

    logprobs: Tensor  # float32 [rows]
    ranks: Tensor  # int32 [rows], from 1
    top_ids: Tensor  # int32 [rows, most], best first
    top_logprobs: Tensor  # float32 [rows, most]


class Kernels(ABC):
    """One thread at a time may use an instance."""

    device: torch.device
    name: str  # Changes whenever the bits do, so it is part of the fingerprint.
    # Where a capture is costly: the numbers of rows worth one, in order. Batches of these sizes
    # between them use every variant of a kernel. Empty where any batch may have its own.
    graph_sizes: tuple[int, ...] = ()
    asynchronous = False  # Whether a call returns before the device has done its work.
    quantizes_drafts = False  # Whether a 16-bit draft runs faster as int8.
    # Logits exist for this many rows at a time, so scoring never takes tokens × vocabulary bytes.
    logit_rows = 96
    step_tokens = 256  # The default for --max-num-batched-tokens.
    cache_share = 0.5  # Of the memory that the weights leave, what the KV cache takes by default.

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that the device has left."""

    @abstractmethod
    def cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        """How keys and values are held for a model with such weights."""

    @abstractmethod
    def new_cache(self, pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> KVCache:
        """Room for one layer's keys and values."""

    @abstractmethod
    def new_activations(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A [rows, width] buffer for a model whose weights are `dtype`; float32 gives float32."""

    @abstractmethod
    def pack(
        self,
        weight: WeightSource,
        *,
        gate: WeightSource | None = None,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        into: Matrix | None = None,
    ) -> Matrix:
        """Copy an [outputs, inputs] weight into this backend's layout.

        A `gate` has the weight's form, and goes with an `activation`, SiLU unless given. `bias` is
        float32, and starts with the gate's. `into` is a matrix of the same form, which is
        overwritten and returned: no address changes, so what was captured uses the new values.
        """

    @abstractmethod
    def lora_dtype(self, weights: torch.dtype) -> torch.dtype:
        """How adapters are held for a model with such weights."""

    @abstractmethod
    def new_lora(
        self, matrix: Matrix, widths: list[int], limits: LoraLimits, dtype: torch.dtype
    ) -> LoraStack:
        """Room for adapters on a matrix of a `dtype` model. `widths` are the outputs of the
        projections that it fuses; with a gate, the gate's and the up projection's."""

    @abstractmethod
    def embed(
        self,
        table: Matrix,
        slots: Slots,
        rows: Rows,
        out: Tensor,
        scale: float = 1.0,
        learned: Tensor | None = None,
        first_id: int = 0,
    ) -> None:
        """Look up each row's token and scale it. An id that the table lacks gives zero bits.

        `learned` is float32 [length, width], and its row for the position is added.
        """

    @abstractmethod
    def embed_lora(
        self, lora: Lora, slots: Slots, rows: Rows, out: Tensor, by_position: bool = False
    ) -> None:
        """Add each row's adapter's change to the embedding of its token, or of its position."""

    @abstractmethod
    def pick(self, x: Tensor, picks: Tensor, out: Tensor) -> None:
        """Copy the rows of `x` that `picks` (int32) names. A pick that is PADDING gives zeros."""

    @abstractmethod
    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, *, add: bool = False
    ) -> None:
        """Write, or add, the norm of every row. `weight` is float32, and `out` may be `x`."""

    @abstractmethod
    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        """Like `rms_norm`, of each row less its mean, and with a bias."""

    @abstractmethod
    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, *, add: bool = False, lora: Lora | None = None
    ) -> None:
        """Write, or add, activation(x·weightᵀ + bias); with a gate, activation(x·gateᵀ)·x·weightᵀ.

        An `out` narrower than the matrix gets its first outputs. With `lora`, each row's weights
        are those plus its adapter's B·A. A row with no adapter has the bits that it has without.
        """

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVCache,
        slots: Slots,
        rows: Rows,
        out: Tensor,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> None:
        """Rotate queries and keys, store every row's keys and values, then attend causally.

        Keys and values are always read back from the cache. `qkv` is overwritten.
        `rotary` is float32 [length, the first dimensions of a head]: cosines, then sines.
        """

    @abstractmethod
    def delta_net(
        self,
        projected: Tensor,
        shape: DeltaShape,
        weights: DeltaWeights,
        epsilon: float,
        states: Tensor,
        slots: Slots,
        rows: Rows,
        out: Tensor,
    ) -> None:
        """Convolve, apply the gated delta rule, then norm and gate each head (recurrence.py).

        `states` is float32 [slots, state_words]. A slot's rows start at position 0,
        or else between the end of its last pass's known rows and the end of that pass.
        """

    @abstractmethod
    def route(self, logits: Tensor, router: Router, bias: Tensor | None, out: Routing) -> None:
        """Choose each row's experts, and sort the pairs. They are valid even for NaN logits."""

    @abstractmethod
    def expert_linear(
        self, x: Tensor, matrix: Matrix, routing: Routing, out: Tensor, *, by_row: bool = False
    ) -> None:
        """`linear` for each sorted pair, with its expert's part of the matrix.

        `x` has an input for each sorted pair, or with `by_row` one that a row's pairs share.
        """

    @abstractmethod
    def combine(self, results: Tensor, routing: Routing, out: Tensor) -> None:
        """Add to each row the weighted sum of its sorted pairs' results. Both are float32."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """Multiply `x` in place by the sigmoid of `gate`, which is as wide or has one column."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replace float32 `x` by cap·tanh(x / cap)."""

    @abstractmethod
    def sample(
        self, logits: Tensor, slots: Slots, rows: Rows, ids: Tensor, margins: Tensor
    ) -> None:
        """Choose the token after each row, as a pure function of its logits and its slot.

        Only the tokens up to the row's own position count as its history. `margins` gets the
        winner's distance from the runner-up, noise included. The id is valid even for NaN logits.
        On any backend, a row whose slot is PADDING is left alone.
        """

    @abstractmethod
    def append(self, ids: Tensor, slots: Slots, rows: Rows) -> None:
        """Write each id into its slot's tokens, after its row."""

    @abstractmethod
    def next_ids(self, slots: Slots, rows: Rows, ids: Tensor) -> None:
        """Read the token that follows each row in its slot."""

    @abstractmethod
    def scale_prompt_logits(self, logits: Tensor, slots: Slots, rows: Rows) -> None:
        """Apply the slot's `prompt_temperature`, in place, to each row that scores a prompt token.

        The bits are those that `sample` leaves at that temperature. `logits` comes from
        `new_activations`. Other rows, and those whose slot is PADDING, are left alone.
        """

    @abstractmethod
    def score(self, logits: Tensor, ids: Tensor, alternatives: Tensor, out: Scores) -> None:
        """Score one id a row, and list as many of the best as `alternatives` (int32) says."""

    @abstractmethod
    def enqueue(self, operation: Callable[[], object]) -> None:
        """Run torch's own operations, such as a collective, as if they were a kernel."""

    @abstractmethod
    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels that `run` calls, and return what replays them.

        `run` must do nothing else, and the caller keeps its tensors alive. A backend with
        `graph_sizes` may also run the kernels now, so that must do no harm.
        """

    @abstractmethod
    def close(self) -> None:
        """Give back threads and the like."""
