"""Tries each kernel before serving: alone, in a batch and under a graph, and against plain torch.

It takes the model's dtype and shapes, so it tries the very code that will serve.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

from lockstep._service.hub import first_line
from lockstep._service.startup import StartupError
from lockstep_generator.data.limits import Limits
from lockstep_generator.data.request import Request, Sampling
from lockstep_generator.data.slots import pages_for
from lockstep_generator.execution.device_slots import DeviceSlots
from lockstep_generator.kernels.interface import HeadNorms, Kernels, Rows, Scores
from lockstep_generator.kernels.sources import Dense
from lockstep_generator.models.description import Attention, ModelConfig
from lockstep_generator.models.rotary import rotary_table

_FEW = 3
_LENGTH = 260  # Long enough for attention to be split.
_WINDOW = 100  # A longer one is cut to this, so that it hides something.


@dataclass(frozen=True)
class _Trial:
    run: Callable[[slice], None]  # Calls the kernel on these rows.
    written: list[Tensor]  # All that it writes, each by row.
    expected: list[Tensor]  # What the last rows of the first few of those should be.
    sizes: tuple[int, ...] = (1,)  # Of the smaller batches to try.


def self_test(kernels: Kernels, config: ModelConfig, dtype: torch.dtype) -> None:
    bench = _Bench(kernels, config, dtype)
    norm = bench.layer_norm if config.layer_norm else bench.rms_norm
    for kernel in (bench.embed, bench.pick, norm, bench.linear, bench.attention, bench.sample):
        _demand(kernels, kernel, bench.tolerance)
    _demand(kernels, bench.score, 1e-4)


def _demand(kernels: Kernels, trials: Callable[[], Iterator[_Trial]], tolerance: float) -> None:
    try:
        fault = next(filter(None, (_fault(kernels, it, tolerance) for it in trials())), None)
    except Exception as error:  # Compilers and drivers raise many kinds.
        fault = f"it does not run ({first_line(error)})"
    if fault:
        raise StartupError(
            f"The {trials.__name__} kernel of {kernels.name} failed its self-test: {fault}."
        )


def _fault(kernels: Kernels, trial: _Trial, tolerance: float) -> str | None:
    before = [tensor.clone() for tensor in trial.written]

    def results(run: Callable[[], None]) -> list[Tensor]:
        for tensor, content in zip(trial.written, before, strict=True):
            tensor.copy_(content)
        run()
        return [tensor.cpu().clone() for tensor in trial.written]

    def differs(run: Callable[[], None], rows: slice) -> bool:
        pairs = zip(results(run), whole, strict=True)
        return not all(torch.equal(_bits(a[rows]), _bits(b[rows])) for a, b in pairs)

    whole = results(partial(trial.run, slice(None)))
    for actual, expected in zip(whole, trial.expected, strict=False):
        actual, margin = actual[-len(expected) :], tolerance * actual.is_floating_point()
        if not torch.allclose(actual.double(), expected.double(), margin, margin):
            return "it disagrees with torch"
    for size in trial.sizes:
        rows = slice(-size, None)
        if differs(partial(trial.run, rows), rows):
            return f"its bits differ between batches of {size} and {len(whole[0])} rows"
    rows = slice(-_FEW, None)
    if differs(kernels.capture(partial(trial.run, rows)), rows):
        return "its bits differ under a graph"
    return None


def _bits(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)


class _Bench:
    """Makes each kernel's trials. All rows belong to one slot."""

    def __init__(self, kernels: Kernels, config: ModelConfig, dtype: torch.dtype) -> None:
        self._kernels, self._config, self._dtype = kernels, config, dtype
        self._generator = torch.Generator().manual_seed(0)
        held = kernels.new_activations(1, 1, dtype).dtype, kernels.cache_dtype(dtype)
        self.tolerance = max(1e-4, *(8 * torch.finfo(each).eps for each in held))
        limits = Limits(config.vocab_size, (), _LENGTH, _FEW, 1)
        self._slots = DeviceSlots.holding(
            [Request(tuple(range(_FEW)), Sampling(temperature=0))], limits, kernels.device
        ).tables
        self._slots.pages[0] = self._integers(range(pages_for(_LENGTH))[::-1])

    def embed(self) -> Iterator[_Trial]:
        kernels, config = self._kernels, self._config
        weight, scale = self._random(16, config.hidden_size), config.embedding_scale
        table, rows, expected = (
            kernels.pack(Dense(weight)),
            self._rows(_FEW),
            weight[:_FEW].float() * scale,
        )
        learned = None
        if config.layout.positions:
            learned = self._random(*expected.shape).float().to(kernels.device)
            expected += learned.cpu()
        out = self._put(torch.zeros(expected.shape), torch.float32)
        yield _Trial(
            lambda at: kernels.embed(table, self._slots, rows[at], out[at], scale, learned),
            [out],
            [expected],
        )

    def pick(self) -> Iterator[_Trial]:
        """From the residual, and from attention's results."""
        yield self._pick(self._config.hidden_size, torch.float32)
        yield self._pick(self._config.heads * self._config.head_dim, self._dtype)

    def _pick(self, width: int, dtype: torch.dtype) -> _Trial:
        values, picks = self._random(_FEW, width), self._integers(range(_FEW)[::-1])
        x, out = self._put(values, dtype), self._put(torch.zeros(_FEW, width), dtype)
        return _Trial(lambda at: self._kernels.pick(x, picks[at], out[at]), [out], [values.flip(0)])

    def rms_norm(self) -> Iterator[_Trial]:
        kernels, width = self._kernels, self._config.hidden_size
        values, scales = self._random(_FEW, width).float(), self._random(width).float()
        x, weight = self._put(values, torch.float32), scales.to(kernels.device)
        out = self._put(torch.zeros(_FEW, width))
        expected = torch.rms_norm(values, (width,), scales, 1e-5)
        yield _Trial(lambda at: kernels.rms_norm(x[at], weight, 1e-5, out[at]), [out], [expected])
        if self._config.layout.post_norms:
            onto = self._put(torch.ones(_FEW, width), torch.float32)
            yield _Trial(
                lambda at: kernels.rms_norm(x[at], weight, 1e-5, onto[at], add=True),
                [onto],
                [expected + 1],
            )

    def layer_norm(self) -> Iterator[_Trial]:
        kernels, width = self._kernels, self._config.hidden_size
        values, both = self._random(_FEW, width).float() + 1, self._random(2, width).float()
        x, (weight, bias) = self._put(values, torch.float32), [it.to(kernels.device) for it in both]
        out = self._put(torch.zeros(_FEW, width))
        yield _Trial(
            lambda at: kernels.layer_norm(x[at], weight, bias, 1e-5, out[at]),
            [out],
            [torch.layer_norm(values, (width,), both[0], both[1], 1e-5)],
        )

    def linear(self) -> Iterator[_Trial]:
        """A GPU cuts the deeper matrix's sums into parts, and picks its tile by the rows."""
        config = self._config
        # With a norm after them, a block's results are written, in float32, and not added.
        last = "float32" if config.layout.post_norms else "added"
        roles = {"qkv": "plain", "gate_up": "activated", "attention_out": last, "down": last}
        kinds = {(kind, role in config.biased) for role, kind in roles.items()}
        for inputs in (128, 1024):
            for kind, biased in sorted(kinds):
                yield self._linear(inputs, kind, biased)

    def _linear(self, inputs: int, kind: str, biased: bool) -> _Trial:
        *sizes, rows = self._kernels.graph_sizes or (1, 5, 29)
        add, activation = kind == "added", self._config.activation if kind == "activated" else None
        gated = bool(activation) and self._config.gated
        values, bias = self._random(rows, inputs), self._random(80).float()
        weight, gate = self._random(2, 80, inputs) / inputs**0.5
        expected = values.double() @ weight.double().T + biased * bias + add
        if activation:
            z = values.double() @ gate.double().T if gated else expected
            z = silu(z) if activation == "silu" else gelu(z, approximate="tanh")
            expected = expected * z if gated else z
        matrix = self._kernels.pack(
            Dense(weight),
            gate=Dense(gate) if gated else None,
            bias=bias if biased else None,
            activation=activation,
        )
        x, wide = self._put(values), kind in ("added", "float32")
        out = self._put(torch.ones(rows, 80), torch.float32 if wide else None)
        return _Trial(
            lambda at: self._kernels.linear(x[at], matrix, out[at], add=add),
            [out],
            [expected],
            tuple(sizes),
        )

    def attention(self) -> Iterator[_Trial]:
        """A layer with a window and one without, if the model has them."""
        layers = map(self._config.attention, range(self._config.layers))
        for layer in {layer.window: layer for layer in layers}.values():
            yield self._attention(layer)

    def _attention(self, layer: Attention) -> _Trial:
        kernels, config, rows = self._kernels, self._config, self._rows(_LENGTH)
        heads, head_dim = [config.heads, config.kv_heads, config.kv_heads], config.head_dim
        # Sharper scores than the usual would magnify the cache's rounding past the tolerance.
        window, scale = (
            layer.window and min(layer.window, _WINDOW),
            min(layer.scale, head_dim**-0.5),
        )
        values = self._random(_LENGTH, sum(heads), head_dim)
        values[:, -config.kv_heads :] *= 8  # So that their averages dwarf the tolerance.
        angles = rotary_table(layer.frequencies, _LENGTH)
        cos, sin = angles.chunk(2, dim=1)

        def rotated(x: Tensor) -> Tensor:
            a, b = x.chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

        q, k, v = values.float().transpose(0, 1).split_with_sizes(heads)
        norms = None
        if config.layout.head_norms:
            weights = 0.8 + self._random(2, head_dim).float() / 4
            q, k = (torch.rms_norm(x, (head_dim,), weights[i], 1e-5) for i, x in enumerate((q, k)))
            norms = HeadNorms(weights.to(kernels.device), 1e-5)
        seen = torch.ones(_LENGTH, _LENGTH, dtype=torch.bool).tril().triu(1 - (window or _LENGTH))
        expected = scaled_dot_product_attention(
            rotated(q)[:, -_FEW:], rotated(k), v, seen[-_FEW:], scale=scale, enable_gqa=True
        )
        dtype = kernels.cache_dtype(self._dtype)
        cache = kernels.new_cache(pages_for(_LENGTH), config.kv_heads, head_dim, dtype)
        for half in (cache.keys, cache.values):
            half.fill_(torch.nan)
        qkv, rotary = self._put(values.flatten(1)), angles.to(kernels.device)
        out = self._put(torch.zeros(_LENGTH, config.heads * head_dim))

        def run(at: slice) -> None:
            kernels.attention(
                qkv[at], rotary, cache, self._slots, rows[at], out[at], window, scale, norms
            )

        return _Trial(run, [out, qkv], [expected.transpose(0, 1).flatten(1)], (1, 9))

    def sample(self) -> Iterator[_Trial]:
        slots, rows, values = self._slots, self._rows(_FEW), self._logits()
        logits, ids = self._put(values, torch.float32), self._integers(range(_FEW))
        margins = torch.zeros(_FEW, device=self._kernels.device)

        def run(at: slice) -> None:
            self._kernels.sample(logits[at], slots, rows[at], ids[at], margins[at])

        yield _Trial(run, [ids, margins], [values.argmax(1)])

        slots.temperature[0], slots.top_k[0], slots.top_p[0] = 0.5, _FEW, 0.9
        slots.keep_processed[0] = 1
        z = (values - values.amax(1, keepdim=True)) / 0.5
        best = z.topk(_FEW).values
        last = best.gather(1, (best.softmax(1).cumsum(1) < 0.9).sum(1, keepdim=True))
        yield _Trial(run, [logits, ids, margins], [z.masked_fill(z < last, -torch.inf)])

    def score(self) -> Iterator[_Trial]:
        values, device = self._logits(), self._kernels.device
        best, best_ids = values.double().log_softmax(1).topk(_FEW)
        logits, ids = self._put(values, torch.float32), self._integers(best_ids[:, 1].tolist())
        counts = self._integers([_FEW] * _FEW)
        out = [
            *(torch.zeros(_FEW, device=device), torch.zeros_like(ids)),
            *(ids.new_zeros(_FEW, _FEW), torch.zeros(_FEW, _FEW, device=device)),
        ]

        def run(at: slice) -> None:
            self._kernels.score(logits[at], ids[at], counts[at], Scores(*(it[at] for it in out)))

        yield _Trial(run, out, [best[:, 1], torch.full([_FEW], 2), best_ids, best])

    def _logits(self) -> Tensor:
        """No two of a row are equal, so there is one right order."""
        size = self._config.vocab_size
        ranks = [torch.randperm(size, generator=self._generator) for _ in range(_FEW)]
        return -torch.stack(ranks).float().log1p()

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._dtype)

    def _put(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        rows, width = values.shape
        return self._kernels.new_activations(rows, width, dtype or self._dtype).copy_(values)

    def _integers(self, values: range | list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._kernels.device)

    def _rows(self, count: int) -> Rows:
        return Rows(self._integers([0] * count), self._integers(range(count)))
