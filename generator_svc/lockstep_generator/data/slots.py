"""What the kernels know of the running sequences. Each has a slot: a row in every table here.

The tables lie in one array of 32-bit words, so that any changes to them reach a device as one list
of indexes and values.
"""

import math
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.noise import noise_key
from lockstep_generator.data.request import Request

PAGE_SIZE = 16  # Tokens in a page of the KV cache.
PADDING = -1  # The slot of a row that only fills a batch up to a graph's size.
MOST_RECURRENT_GUESSES = 13  # In one run, for a model with recurrent layers.

_GREEDY_BELOW = 1e-5
_ALIGNMENT = 16  # Words. Triton compiles another kernel for a pointer that is not aligned.

Table = TypeVar("Table")
Pages = TypeVar("Pages", int, NDArray[Any])
Array: TypeAlias = NDArray[Any]


def pages_for(tokens: Pages) -> Pages:
    pages: Pages = (tokens + (PAGE_SIZE - 1)) // PAGE_SIZE
    return pages


class Slots(NamedTuple, Generic[Table]):
    """NumPy arrays on the host, tensors on a device. Unless noted, a table is int32 [slots]."""

    tokens: Table  # [slots, length]: the prompt, the output, then any guesses
    pages: Table  # [slots, length / PAGE_SIZE]: the page table
    window_pages: Table  # The same for sliding layers, if they have pages of their own.
    known: Table  # For recurrent layers: how many of its tokens are no guesses.
    adapter: Table  # `Adapter.index`, or NO_ADAPTER
    prompt_length: Table
    prompt_temperature: Table  # float32: what the prompt is scored at; 0 leaves its logits raw
    noise_key: Table  # int64: a hash of the seed and the sample's index
    temperature: Table  # float32; 0 is greedy
    top_k: Table  # 0 is off
    top_p: Table  # float32
    min_p: Table  # float32
    repetition_penalty: Table  # float32
    frequency_penalty: Table  # float32
    presence_penalty: Table  # float32
    bias_count: Table
    bias_ids: Table  # [slots, most], distinct
    bias_values: Table  # float32 [slots, most]
    min_length: Table  # No stop id may take a position below this.
    stop_count: Table
    stop_ids: Table  # [slots, most]
    keep_processed: Table  # Whether `sample` leaves the processed logits behind.
    # In a slot that a grammar constrains, the row at position p may choose only the ids whose bits
    # are set in masks[mask_origin + p], lowest bit first.
    constrained: Table
    mask_origin: Table
    masks: Table  # [rows, vocabulary / 32]


class Extent(NamedTuple):
    """Where one table lies, in words."""

    start: int
    rows: int
    width: int  # Of a row.
    dtype: str
    is_vector: bool


class SlotLayout:
    def __init__(
        self, count: int, limits: Limits, mask_rows: int = 0, window_pages: bool = False
    ) -> None:
        """`mask_rows` is the most rows that a pass samples, if that is more than one a slot."""
        self.count, self.limits, self.words = count, limits, 0

        def table(dtype: str = "int32", width: int | None = None, rows: int = count) -> Extent:
            words = np.dtype(dtype).itemsize // 4 * (1 if width is None else width)
            extent = Extent(self.words, rows, words, dtype, width is None)
            self.words += math.ceil(rows * words / _ALIGNMENT) * _ALIGNMENT
            return extent

        self.extents = Slots(
            tokens=table(width=limits.max_model_len + 1),
            pages=table(width=pages_for(limits.max_model_len)),
            window_pages=table(width=pages_for(limits.max_model_len) if window_pages else 1),
            known=table(),
            adapter=table(),
            prompt_length=table(),
            prompt_temperature=table("float32"),
            noise_key=table("int64"),
            temperature=table("float32"),
            top_k=table(),
            top_p=table("float32"),
            min_p=table("float32"),
            repetition_penalty=table("float32"),
            frequency_penalty=table("float32"),
            presence_penalty=table("float32"),
            bias_count=table(),
            bias_ids=table(width=limits.max_logit_bias),
            bias_values=table("float32", limits.max_logit_bias),
            min_length=table(),
            stop_count=table(),
            stop_ids=table(width=limits.max_logit_bias + len(limits.end_token_ids)),
            keep_processed=table(),
            constrained=table(),
            mask_origin=table(),
            masks=table(width=math.ceil(limits.vocab_size / 32), rows=max(count, mask_rows)),
        )

    def views(self, words: Any, library: ModuleType) -> Slots[Any]:
        """The tables within an int32 array of `library`, which is numpy or torch."""

        def view(extent: Extent) -> Any:
            own = words[extent.start : extent.start + extent.rows * extent.width]
            own = own.view(getattr(library, extent.dtype))
            return own if extent.is_vector else own.reshape(extent.rows, extent.width)

        return Slots(*map(view, self.extents))


def write_request(slots: Slots[Array], slot: int, request: Request, limits: Limits) -> None:
    """Write a request's settings into a slot: all but its tokens, pages, masks and adapter."""
    sampling, stop_ids = request.sampling, limits.stop_ids(request)
    bias = sampling.logit_bias
    slots.prompt_length[slot] = len(request.prompt_ids)
    scored_at = request.prompt_logprobs_temperature
    slots.prompt_temperature[slot] = 0 if scored_at == 1 or scored_at < _GREEDY_BELOW else scored_at
    slots.noise_key[slot] = noise_key(sampling.seed, request.sample_index)
    slots.temperature[slot] = 0 if sampling.temperature < _GREEDY_BELOW else sampling.temperature
    slots.top_k[slot] = sampling.top_k if sampling.top_k < limits.vocab_size else 0
    slots.top_p[slot] = sampling.top_p
    slots.min_p[slot] = sampling.min_p
    slots.repetition_penalty[slot] = sampling.repetition_penalty
    slots.frequency_penalty[slot] = sampling.frequency_penalty
    slots.presence_penalty[slot] = sampling.presence_penalty
    slots.bias_count[slot] = len(bias)
    slots.bias_ids[slot, : len(bias)] = list(bias)
    slots.bias_values[slot, : len(bias)] = list(bias.values())
    slots.min_length[slot] = len(request.prompt_ids) + request.min_tokens
    slots.stop_count[slot] = len(stop_ids)
    slots.stop_ids[slot, : len(stop_ids)] = list(stop_ids)
    slots.keep_processed[slot] = request.processed_logprobs
    slots.constrained[slot] = request.constraint is not None
