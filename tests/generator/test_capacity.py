"""The context and the KV cache that a model of 3.5 GB gets, with 200 kB of KV for a token."""

import pytest

from lockstep._service.startup import StartupError
from lockstep.settings import Settings
from lockstep_generator.data.slots import PAGE_SIZE
from lockstep_generator.models.sizes import CacheSizes
from lockstep_generator.startup.capacity import plan_capacity

CONTEXT, WEIGHTS, WORKING = 8192, 3_500_000_000, 2**29


def plan(free, bytes_a_token=200_000, **settings):
    sizes = CacheSizes(bytes_a_token)
    capacity = plan_capacity(Settings(**settings), CONTEXT, int(free), WEIGHTS, sizes, 0.5)
    return capacity.max_model_len, capacity.pages * PAGE_SIZE


@pytest.mark.parametrize(
    ("settings", "free", "cause"),
    [
        ({}, 3e9, "Too little memory: the model needs 4.0 GB and 3.0 GB is free"),
        ({"max_model_len": 8192}, 5e9, "set --max-model-len below 4800"),
        ({"kv_cache_tokens": 10**6}, 20e9, "set --kv-cache-tokens below"),
        ({"max_model_len": 9000}, 20e9, "the model's context is 8192"),
        ({"max_model_len": 500, "kv_cache_tokens": 400}, 20e9, "too few for one sequence"),
        ({"kv_cache_tokens": 1}, 20e9, "--kv-cache-tokens is 1, too few tokens for a prompt and"),
        ({"max_model_len": 1}, 20e9, "--max-model-len is 1, too few tokens for a prompt and"),
    ],
)
def test_a_capacity_that_cannot_be_had(settings, free, cause, caplog):
    with pytest.raises(StartupError, match=cause):
        plan(free, **settings)
    assert caplog.records == []


@pytest.mark.parametrize(
    ("settings", "free", "expected", "cause"),
    [
        ({"kv_cache_tokens": 100}, 20e9, (100, 112), "to 100, as --kv-cache-tokens is 100"),
        ({}, 5e9, (2400, 2400), "to 2400, as only 5.0 GB of memory is free"),
    ],
)
def test_a_context_cut_short_is_a_warning(settings, free, expected, cause, caplog):
    assert plan(free, **settings) == expected
    (warning,) = caplog.records
    assert (warning.levelname, f"8192 tokens {cause}" in warning.message) == ("WARNING", True)


@pytest.mark.parametrize(
    ("settings", "free", "length"),
    [
        ({}, 6e9, CONTEXT),  # Over the cache's share, but it fits.
        ({"kv_cache_tokens": CONTEXT}, 20e9, CONTEXT),
        ({"max_model_len": 100, "kv_cache_tokens": 100}, 20e9, 100),
    ],
)
def test_a_context_that_is_whole_or_was_chosen_is_no_warning(settings, free, length, caplog):
    assert (plan(free, **settings)[0], caplog.records) == (length, [])


@pytest.mark.parametrize(("max_logprobs", "score_bytes"), [(0, 12), (20, 172), (1024, 8204)])
def test_cached_scores_count_inside_the_caches_budget(max_logprobs, score_bytes):
    free = WEIGHTS + WORKING + 2 * 16_000 * (100 + score_bytes)
    assert plan(free, 100, max_logprobs=max_logprobs) == (CONTEXT, 16_000)


def test_sliding_layers_take_room_only_for_the_windows():
    settings, free = Settings(max_num_seqs=64, max_logprobs=0), WEIGHTS + WORKING + 8 * 10**9
    sliding = plan_capacity(settings, CONTEXT, free, WEIGHTS, CacheSizes(50_000, 50_000, 128))
    full = plan_capacity(settings, CONTEXT, free, WEIGHTS, CacheSizes(100_000))
    assert (sliding.window_pages, full.window_pages) == (2 * (64 * 10 + 16), None)
    taken = (sliding.pages * 50_012 + sliding.window_pages * 50_000) * PAGE_SIZE
    assert 0.99 * 4e9 < taken <= 4e9
    assert sliding.pages > 1.4 * full.pages


def test_recurrent_states_and_snapshots_count_inside_the_budget(caplog):
    free, state = WEIGHTS + WORKING + 8 * 10**9, 10**8
    sizes = CacheSizes(24_000, state=state)
    capacity = plan_capacity(Settings(max_logprobs=0), CONTEXT, free, WEIGHTS, sizes)
    assert (capacity.slots, capacity.snapshots) == (20, 11)
    assert (
        capacity.slots + capacity.snapshots
    ) * state + capacity.pages * PAGE_SIZE * 24_012 <= 4e9
    assert "at most 20 sequences run at once" in caplog.text
