"""The running sequences as arrays, by slot, so that a step is planned without a loop over them."""

import numpy as np

from lockstep_generator.data.adapter import NO_ADAPTER
from lockstep_generator.data.slots import Array, Extent, SlotLayout, Slots, write_request
from lockstep_generator.scheduling.pages import Page
from lockstep_generator.scheduling.sequence import Sequence


class SlotTable:
    """It holds the host's copy of the device's tables, and notes which words the device lacks."""

    def __init__(self, layout: SlotLayout) -> None:
        def column(dtype: type = np.int64) -> Array:
            return np.zeros(layout.count, dtype)

        self.mask_bytes = 4 * layout.extents.masks.width
        self.sequences, self.in_use = np.full(layout.count, None), column(bool)
        self.admission = column()  # Numbers the sequences in the order in which they got slots.
        self.length, self.max_length = column(), column()  # Of the known tokens.
        # For how many positions the target, and the draft, have keys and values.
        self.computed, self.draft_computed = column(), column()
        self.draft_pages = column()  # How many of its pages are marked as holding the draft's.
        self.page_count = column()
        self.generates, self.speculates = column(bool), column(bool)
        self.predicts = column(bool)  # Whether it speculates and has a prediction.
        self.is_scoring = column(bool)  # Whether some of its prompt is still to be scored.
        self.alternatives, self.returns_experts = column(), column(bool)
        self.priority, self.group = column(), column()
        self.is_stop = np.zeros((layout.count, layout.limits.vocab_size), bool)

        # Of recurrent states, from place to place, for the target's next pass to begin with.
        self.state_copies: list[tuple[int, int]] = []

        self._layout, self._words = layout, np.zeros(layout.words, np.int32)
        self.tables: Slots[Array] = layout.views(self._words, np)
        self._free = list(reversed(range(layout.count)))
        self._admissions = 0
        self._edited: list[Array] = []
        self._edited_pages: list[int] = []
        # Slot 0's words of the one-value tables, and how far apart two slots' are.
        vectors = [extent for extent in layout.extents if extent.is_vector]
        words = [(it.start + word, it.width) for it in vectors for word in range(it.width)]
        self._setting_words, self._setting_strides = np.array(words).T

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    def occupy(self, sequence: Sequence, computed: int, group: int) -> None:
        slot = sequence.slot = self._free.pop()
        request, extents, length = sequence.request, self._layout.extents, len(sequence.ids)
        self._admissions += 1
        self.sequences[slot], self.in_use[slot] = sequence, True
        self.admission[slot] = self._admissions
        self.length[slot], self.max_length[slot] = length, sequence.max_length
        self.computed[slot], self.page_count[slot] = computed, len(sequence.pages)
        self.draft_computed[slot] = self.draft_pages[slot] = 0
        self.generates[slot], self.speculates[slot] = not sequence.finish_reason, request.speculate
        self.predicts[slot] = request.speculate and sequence.prediction is not None
        self.is_scoring[slot] = sequence.next_to_score < sequence.prompt_length
        self.alternatives[slot] = request.logprobs
        self.returns_experts[slot] = request.return_routed_experts
        self.priority[slot], self.group[slot] = request.priority, group
        self.is_stop[slot, list(sequence.stop_ids)] = True

        write_request(self.tables, slot, request, self._layout.limits)
        self.tables.adapter[slot] = sequence.adapter.index if sequence.adapter else NO_ADAPTER
        self.tables.tokens[slot, :length] = sequence.ids
        self.tables.pages[slot, : len(sequence.pages)] = [page.index for page in sequence.pages]
        self._edited.append(self._setting_words + slot * self._setting_strides)
        for extent, count in (
            (extents.tokens, length),
            (extents.pages, len(sequence.pages)),
            (extents.bias_ids, len(request.sampling.logit_bias)),
            (extents.bias_values, len(request.sampling.logit_bias)),
            (extents.stop_ids, len(sequence.stop_ids)),
        ):
            first = extent.start + slot * extent.width
            self._edited.append(np.arange(first, first + count))

    def vacate(self, sequence: Sequence) -> None:
        slot = sequence.slot
        self.sequences[slot], self.in_use[slot] = None, False
        self.is_stop[slot, list(sequence.stop_ids)] = False
        self._free.append(slot)

    def add_page(self, sequence: Sequence, page: Page) -> None:
        slot, extent = sequence.slot, self._layout.extents.pages
        word = extent.start + slot * extent.width + len(sequence.pages)
        self._words[word] = page.index
        self._edited_pages.append(word)
        sequence.pages.append(page)
        self.page_count[slot] = len(sequence.pages)

    def any_adapted(self, slots: Array) -> bool:
        return bool((self.tables.adapter[slots] != NO_ADAPTER).any())

    def write_tokens(self, slots: Array, positions: Array, ids: Array) -> None:
        self._write(self._layout.extents.tokens, slots, positions, ids)

    def write_window_pages(self, slot: int, first: int, places: list[int | None]) -> None:
        columns = np.arange(first, first + len(places))
        self._write(self._layout.extents.window_pages, np.array(slot), columns, np.array(places))

    def write_known(self, slots: Array) -> None:
        self._write(self._layout.extents.known, slots, 0, self.length[slots])

    def place_masks(self, slots: Array, positions: Array, counts: Array) -> None:
        """The next pass's masks come in this order: so many for each slot, from that position."""
        origins = counts.cumsum() - counts - positions
        self._write(self._layout.extents.mask_origin, slots, 0, origins)

    def edits(self) -> Array:
        """For a plan: every word that has changed since `edits_arrived`, with its value now."""
        indexes = np.concatenate([np.array(self._edited_pages, np.int64), *self._edited])
        return np.array((indexes, self._words[indexes]))

    def edits_arrived(self) -> None:
        """Called once a launch has succeeded, so that one which fails loses no edit."""
        self._edited, self._edited_pages = [], []

    def _write(self, extent: Extent, slots: Array, columns: Array | int, values: Array) -> None:
        indexes = slots * extent.width + (columns + extent.start)
        self._words[indexes] = values
        self._edited.append(indexes)
