"""What /metrics shows, under vLLM's names where it has one."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lockstep.client import Status, Timing

_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)

# Each generator's own counts: the metric, its field in generator.proto, and its meaning.
_GAUGES = (
    ("vllm:num_requests_running", "running_sequences", "Sequences that are running."),
    ("vllm:num_requests_waiting", "waiting_sequences", "Sequences that wait to run."),
)
_COUNTERS = (
    ("vllm:prompt_tokens", "prompt_tokens", "Prompt tokens of the sequences begun."),
    ("vllm:generation_tokens", "generated_tokens", "Tokens generated."),
    ("vllm:prefix_cache_queries", "prompt_tokens", "Prompt tokens looked for in the cache."),
    ("vllm:prefix_cache_hits", "cached_tokens", "Prompt tokens found in the cache."),
    ("vllm:num_preemptions", "preemptions", "Times that a sequence gave up its pages."),
    ("vllm:spec_decode_num_drafts", "drafts", "Runs of guesses checked."),
    ("vllm:spec_decode_num_draft_tokens", "guesses", "Guesses checked."),
    ("vllm:spec_decode_num_accepted_tokens", "kept_guesses", "Guesses kept."),
)


class Metrics:
    def __init__(self, served_model_name: str | None) -> None:
        self._served_model_name = served_model_name
        self._registry = CollectorRegistry()
        self._first_token = Histogram(
            "vllm:time_to_first_token_seconds",
            "Seconds until a choice's first token.",
            ["model_name"],
            registry=self._registry,
            buckets=_FIRST_TOKEN_BUCKETS,
        )
        self._token = Histogram(
            "vllm:request_time_per_output_token_seconds",
            "A choice's mean seconds for each token after its first.",
            ["model_name"],
            registry=self._registry,
            buckets=_TOKEN_BUCKETS,
        )
        self._requests = Counter(
            "lockstep:requests",
            "Requests to generate, by how they ended: 499 is a caller who left.",
            ["status"],
            registry=self._registry,
        )

    def count(self, status: int) -> None:
        self._requests.labels(status).inc()

    def observe(self, model_name: str, timings: Iterable[Timing]) -> None:
        first_token, token = self._first_token.labels(model_name), self._token.labels(model_name)
        for timing in timings:
            first_token.observe(timing.first_token_seconds)
            if timing.seconds_per_token is not None:
                token.observe(timing.seconds_per_token)

    def page(self, status: Status) -> bytes:
        services = _Services(status, self._served_model_name)
        return generate_latest(services) + generate_latest(self._registry)


class _Services(Collector):
    def __init__(self, status: Status, served_model_name: str | None) -> None:
        self._status = status
        self._generators = [
            ((served_model_name or each.model, each.address), each.counts)
            for each in status.replicas
            if each.counts
        ]

    def collect(self) -> Iterator[Metric]:
        names = ["model_name", "engine"]
        for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, field, meaning in rows:
                family = kind(name, meaning, labels=names)
                for labels, counts in self._generators:
                    family.add_metric(labels, counts[field])
                yield family

        meaning = "The share of the KV cache that running sequences hold, from 0 to 1."
        usage = GaugeMetricFamily("vllm:kv_cache_usage_perc", meaning, labels=names)
        for labels, counts in self._generators:
            usage.add_metric(labels, counts["used_pages"] / max(1, counts["total_pages"]))
        yield usage

        meaning = "1 for a replica that takes requests, else 0."
        serving = GaugeMetricFamily("lockstep:serving", meaning, labels=["service", "address"])
        for replica in self._status.replicas:
            serving.add_metric([replica.service, replica.address], replica.serving)
        yield serving

        meaning = "1 for a generator that is up but lacks the current weights or adapters, else 0."
        kept_out = GaugeMetricFamily("lockstep:kept_out", meaning, labels=["address"])
        for replica in self._status.replicas:
            if replica.service == "generator":
                kept_out.add_metric([replica.address], replica.kept_out != "")
        yield kept_out

        meaning = "Sequences that carried on after losing a replica of this service."
        resumes = CounterMetricFamily("lockstep:resumes", meaning, labels=["service"])
        for service, count in self._status.resumes.items():
            resumes.add_metric([service], count)
        yield resumes
