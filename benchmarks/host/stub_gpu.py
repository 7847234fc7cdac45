"""A GPU that computes nothing, on a clock of its own. It fits this tree's engine and the release's.

The clock is this thread's CPU time, less what is spent in here, plus the waits for the device.
A pass starts when it is launched or when the last one ends, so any gap is time that the host cost.
"""

import functools
import time
from types import SimpleNamespace

import numpy as np
import torch

TARGET_SECONDS, DRAFT_SECONDS = 0.006, 0.001  # About an 8B and a 1B model on an H100.
TARGET_WIDTH, DRAFT_WIDTH = 16, 8  # Their hidden sizes, by which the stub tells them apart.
DRAFT_ACCURACY = 0.8
_WORDS = 2000  # The ids that are ever sampled, the low ones far more often, as in text.


def _off_the_clock(method):
    @functools.wraps(method)
    def stopped(self, *arguments, **options):
        if self._stopped_at is not None:
            return method(self, *arguments, **options)
        self._stopped_at = self.now()
        try:
            return method(self, *arguments, **options)
        finally:
            self._offset, self._stopped_at = self._stopped_at - time.thread_time(), None

    return stopped


class StubGpu:
    device, name = torch.device("cpu"), "stub"
    graph_sizes = (1, 4, 16, 32, 64, 128, 192, 256, 384, 512)
    asynchronous, logit_rows, step_tokens, cache_share = True, 512, 2048, 0.9
    quantizes_drafts = False

    def __init__(self):
        self.idle = self.waited = self._offset = self._busy_until = 0.0
        self._stopped_at, self._is_draft = None, False

    def install(self):
        """Make this process's tensors count as a GPU's, and its clock this one."""
        torch.Tensor.is_cpu = False
        torch.cuda.current_stream = lambda _device: self
        time.perf_counter = self.now

    def now(self):
        return time.thread_time() + self._offset if self._stopped_at is None else self._stopped_at

    def synchronize(self):
        wait = max(0.0, self._busy_until - self.now())
        self._offset, self.waited = self._offset + wait, self.waited + wait

    def capture(self, run):
        return functools.partial(self._replay, run)

    @_off_the_clock
    def _replay(self, run):
        run()

    @_off_the_clock
    def embed(self, _table, _slots, _rows, out, *_):
        self._is_draft = out.shape[1] == DRAFT_WIDTH
        self.idle += max(0.0, self.now() - self._busy_until)
        seconds = DRAFT_SECONDS if self._is_draft else TARGET_SECONDS
        self._busy_until = max(self._busy_until, self.now()) + seconds

    @_off_the_clock
    def sample(self, _logits, slots, rows, ids, _margins):
        live, slot, position = _live(rows)
        noise = (slots.noise_key.numpy()[slot] + position) * 0x2545F4914F6CDD1D
        noise = (noise ^ noise >> 29) * 0x2545F4914F6CDD1D
        tokens = 3 + _WORDS ** ((noise >> 20 & 0xFFFF) / 2**16)
        if self._is_draft:
            tokens += (noise >> 40 & 0xFFFF) / 2**16 > DRAFT_ACCURACY
        ids.numpy()[live] = tokens

    @_off_the_clock
    def append(self, ids, slots, rows):
        live, slot, position = _live(rows)
        slots.tokens.numpy()[slot, position + 1] = ids.numpy()[live]

    @_off_the_clock
    def next_ids(self, slots, rows, ids):
        live, slot, position = _live(rows)
        ids.numpy()[live] = slots.tokens.numpy()[slot, position + 1]

    def _nothing(self, *_, **__):
        return SimpleNamespace()

    pack = new_cache = pick = rms_norm = linear = attention = score = scale_prompt_logits = _nothing

    def free_memory(self):
        return 80 * 2**30

    def cache_dtype(self, weights):
        return weights

    def new_activations(self, rows, width, dtype):
        return torch.empty(rows, width, dtype=dtype)


def _live(rows):
    slots, positions = (it.numpy() for it in vars(rows).values())
    live = np.flatnonzero(slots >= 0)
    return live, slots[live], positions[live]
