"""Turns a call of attention into its launches."""

import functools
import math

from torch import Tensor

from lockstep_generator.kernels.cuda import attention, split_kv, tiles
from lockstep_generator.kernels.cuda.cache import rotate_and_store
from lockstep_generator.kernels.cuda.device import Device, power_of_two, strided
from lockstep_generator.kernels.interface import AttentionOptions, KVCache, Rows, Slots

_NO_WINDOW = 2**30
_LOG2_E = math.log2(math.e)


class Attention:
    def __init__(self, device: Device, scratch: Tensor) -> None:
        self._device, self._launch = device, device.launch
        # Every layer of a pass asks for the same views, and a pass with no graph pays for them.
        self._scratch = functools.lru_cache(maxsize=2)(
            functools.partial(split_kv.allocate, scratch)
        )

    def __call__(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KVCache,
        slots: Slots,
        rows: Rows,
        out: Tensor,
        options: AttentionOptions,
    ) -> None:
        window, scale, norms, cap, sinks, whole_heads = options
        count, kv_heads, heads = len(rows), cache.kv_heads, out.shape[1] // cache.head_dim
        group, dims = heads // kv_heads, max(16, power_of_two(cache.head_dim))
        shape = {"KV_HEADS": kv_heads, "GROUP": group, "HEAD_DIM": cache.head_dim, "DIMS": dims}
        work, partials = self._scratch(count, heads, dims)
        paging = (
            *(rows.slots, rows.positions, *strided(slots.pages), cache.keys, cache.values),
            *(min(window or _NO_WINDOW, _NO_WINDOW), work),
        )
        tile = tiles.attention_tile(group, dims * qkv.element_size(), self._device.shared_memory)
        programs = -(-split_kv.PROGRAMS // kv_heads)
        splits = min(split_kv.SPLITS.value, -(-len(rotary) // split_kv.CHUNK.value))
        # A block's shape decides the order of a norm's sum, so it is that of the whole layer.
        head_block, kv_block = map(power_of_two, whole_heads or (heads, kv_heads))
        self._launch(
            rotate_and_store,
            (1 + count,),
            *(*strided(qkv), *paging, programs, len(partials.rows), rotary),
            *((norms.weights, float(norms.epsilon)) if norms else (None, None)),
            **shape,
            HEAD_BLOCK=head_block,
            KV_BLOCK=kv_block,
            QUERIES=tile.queries,
            PAIRS=rotary.shape[1] // 2,
        )
        self._launch(
            attention.attend,
            (kv_heads, min(programs, count * splits)),
            *(*strided(qkv), *paging, _LOG2_E * (scale or cache.head_dim**-0.5)),
            *(cap and _LOG2_E * cap, sinks, partials, *strided(out)),
            **shape,
            QUERIES=tile.queries,
            BLOCK=tile.keys,
            num_stages=tile.stages,
        )
        if splits > 1:
            self._launch(
                attention.merge,
                (min(count, len(partials.rows)), kv_heads),
                *(rows.positions, work, sinks, partials, *strided(out)),
                **shape,
                GROUP_BLOCK=power_of_two(group),
            )
