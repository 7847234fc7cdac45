"""Calls a backend's kernels on plain CPU tensors, and gives plain CPU tensors back."""

import torch

from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request
from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.kernels.interface import AttentionOptions, HeadNorms, Rows, Scores
from lockstep_generator.kernels.sources import Dense
from lockstep_generator.models.rotary import frequencies, rotary_table

MAX_LENGTH = 640


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_same_bits(left, right):
    assert left.shape == right.shape
    assert torch.equal(left.contiguous().view(torch.uint8), right.contiguous().view(torch.uint8))


def blank(kernels, rows, width, dtype):
    """A buffer whose padding, like its content, is NaN: no kernel may let either through."""
    buffer = kernels.new_activations(rows, width, dtype)
    buffer.as_strided((rows * buffer.stride(0),), (1,)).fill_(torch.nan)
    return buffer


def put(kernels, values, dtype):
    return blank(kernels, *values.shape, dtype).copy_(values)


def integers(kernels, values):
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def source(weight):
    return Dense(weight) if isinstance(weight, torch.Tensor) else weight


def linear(
    kernels,
    x,
    weight,
    gate=None,
    onto=None,
    dtype=None,
    outputs=None,
    out_dtype=None,
    **finish,
):
    """A quantized weight needs the model's `dtype`."""
    gate = None if gate is None else source(gate)
    matrix, dtype = kernels.pack(source(weight), gate=gate, **finish), dtype or weight.dtype
    if onto is None:
        out = blank(kernels, len(x), outputs or matrix.outputs, out_dtype or dtype)
    else:
        out = put(kernels, onto, torch.float32)
    kernels.linear(put(kernels, x, dtype), matrix, out, add=onto is not None)
    return out.cpu().float()


def pick(kernels, x, picks):
    out = blank(kernels, len(picks), x.shape[1], x.dtype)
    kernels.pick(put(kernels, x, x.dtype), integers(kernels, picks), out)
    return out.cpu().float()


def rms_norm(kernels, x, weight, dtype):
    out = blank(kernels, len(x), x.shape[1], dtype)
    kernels.rms_norm(put(kernels, x, torch.float32), weight.to(kernels.device), 1e-5, out)
    return out.cpu().float()


def added_rms_norm(kernels, x, weight, onto):
    x, out = put(kernels, x, torch.float32), put(kernels, onto, torch.float32)
    kernels.rms_norm(x, weight.to(kernels.device), 1e-5, out, add=True)
    return out.cpu()


def layer_norm(kernels, x, weight, bias, dtype):
    out = blank(kernels, len(x), x.shape[1], dtype)
    x = put(kernels, x, torch.float32)
    kernels.layer_norm(x, *(it.to(kernels.device) for it in (weight, bias)), 1e-5, out)
    return out.cpu().float()


def embed(kernels, weight, ids, positions, scale=1.0, learned=None):
    """Of those positions in a sequence of these ids."""
    table = kernels.pack(source(weight))
    out = blank(kernels, len(positions), table.inputs, torch.float32)
    rows = Rows(integers(kernels, [0] * len(positions)), integers(kernels, positions))
    learned = None if learned is None else learned.to(kernels.device)
    slots = filled_slots(kernels, [Request(ids)], 10)
    kernels.embed(table, slots, rows, out, scale, learned)
    return out.cpu()


def filled_slots(kernels, requests, vocab_size, length=MAX_LENGTH):
    """Slots for these requests, in order."""
    limits = Limits(vocab_size, (2,), length, 20, 16)
    return DeviceSlots.holding(requests, limits, kernels.device).tables


def sample(kernels, logits, requests):
    """The token after each request's last, its margin, and the logits that are left behind."""
    slots = filled_slots(kernels, requests, logits.shape[1])
    last = [len(request.prompt_ids) + len(request.resumed_ids) - 1 for request in requests]
    rows = Rows(integers(kernels, range(len(last))), integers(kernels, last))
    ids, margins = integers(kernels, [0] * len(last)), torch.zeros(len(last), device=kernels.device)
    logits = put(kernels, logits, torch.float32)
    kernels.sample(logits, slots, rows, ids, margins)
    return ids.cpu(), margins.cpu(), logits.cpu()


def score(kernels, logits, ids, alternatives):
    def empty(dtype, *width):
        return torch.zeros(len(ids), *width, dtype=dtype, device=kernels.device)

    real, whole = torch.float32, torch.int32
    out = Scores(empty(real), empty(whole), empty(whole, alternatives), empty(real, alternatives))
    counts = integers(kernels, [alternatives] * len(ids))
    kernels.score(put(kernels, logits, real), integers(kernels, ids), counts, out)
    return [tensor.cpu() for tensor in vars(out).values()]


class Attention:
    """One layer's cache, full of NaN, with each slot's pages scattered over it."""

    def __init__(
        self,
        kernels,
        dtype,
        heads,
        kv_heads,
        head_dim,
        slots=3,
        seed=0,
        window=None,
        normed=False,
        length=MAX_LENGTH,
        cap=None,
        sinks=None,
    ):
        """A `normed` one has head norms, and a scale of its own."""
        self.kernels, self.dtype, self.width = kernels, dtype, heads * head_dim
        self.window, self.scale, self.norms = window, None, None
        self.cap, self.sinks = cap, None if sinks is None else sinks.to(kernels.device)
        if normed:
            weights = 1 + randn(2, head_dim, seed=9) / 3
            self.scale, self.norms = 0.11, HeadNorms(weights.to(kernels.device), 0.01)
        pages = slots * length // PAGE_SIZE
        self.cache = kernels.new_cache(pages, kv_heads, head_dim, kernels.cache_dtype(dtype))
        self.cache.keys.fill_(torch.nan)
        self.cache.values.fill_(torch.nan)
        self.slots = filled_slots(kernels, [Request((0,))] * slots, 10, length)
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(seed))
        self.slots.pages.copy_(order.view(slots, -1))
        self.rotary = rotary_table(frequencies({"rope_theta": 1e4}, head_dim), length)

    def __call__(self, *parts):
        """Each part is (slot, first position, qkv). Returns each part's output."""
        kernels = self.kernels
        slots = [slot for slot, _, qkv in parts for _ in qkv]
        positions = [start + row for _, start, qkv in parts for row in range(len(qkv))]
        rows = Rows(integers(kernels, slots), integers(kernels, positions))
        qkv = put(kernels, torch.cat([qkv for _, _, qkv in parts]), self.dtype)
        out = blank(kernels, len(rows), self.width, self.dtype)
        rotary = self.rotary.to(kernels.device)
        options = AttentionOptions(self.window, self.scale, self.norms, self.cap, self.sinks)
        kernels.attention(qkv, rotary, self.cache, self.slots, rows, out, options)
        return out.cpu().float().split([len(qkv) for _, _, qkv in parts])
