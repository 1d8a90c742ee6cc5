"""Prometheus metrics: the server's own latencies and counts, and the engine's counters as they stand."""

import logging
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from runtime_core import Result

log = logging.getLogger(__name__)

_PREFIX = "runtime_core"
_BUCKET_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]
_PER_DEVICE_GROUPS = ("graph_cache", "pool")
# The stats that only grow, which Prometheus calls counters. The others are gauges.
_COUNTERS = {"hits", "misses", "rebinds", "compiles", "evictions", "uncached", "count", "backend_seconds"}
_COUNTERS |= {"drafted", "accepted", "steps"}


class Metrics:
    """The metrics of one model."""

    def __init__(self) -> None:
        self._stats: dict[str, Any] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        common: dict[str, Any] = {"namespace": _PREFIX, "registry": self._registry}
        self._answers = Counter("answers", "Finished answers", ["finish_reason"], **common)
        self._unfinished = Counter("unfinished", "Requests for answers that failed or were left", ["cause"], **common)
        self._tokens = Counter("tokens", "Tokens of finished answers and their prompts", ["kind"], **common)

        def latency(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, buckets=_BUCKET_SECONDS, **common)

        self._queue = latency("queue_seconds", "From a request's arrival to its first step")
        self._first_token = latency("time_to_first_token_seconds", "From its arrival to its first token")
        self._each_token = latency("time_per_token_seconds", "An answer's mean time for each later token")
        self._whole = latency("answer_seconds", "From its arrival to its last token")

    def record(self, result: Result, *, seconds: float) -> None:
        """Count and log an answer that finished `seconds` after its request arrived."""
        timings = result.timings
        first_token = max(0, seconds - timings["predicted_ms"] / 1000)
        self._answers.labels(result.finish_reason).inc()
        for kind, name in (("cached", "cache_n"), ("prompt", "prompt_n"), ("predicted", "predicted_n")):
            self._tokens.labels(kind).inc(timings[name])
        self._queue.observe(max(0, first_token - timings["prompt_ms"] / 1000))
        self._first_token.observe(first_token)
        self._whole.observe(seconds)
        if timings["predicted_n"] > 1:
            self._each_token.observe(timings["predicted_per_token_ms"] / 1000)
        counts = (timings[name] for name in ("cache_n", "prompt_n", "predicted_n"))
        log.info("%d cached, %d prompt and %d new tokens in %.2f s: %s", *counts, seconds, result.finish_reason)

    def record_texts(self, texts: int, tokens: int, *, seconds: float) -> None:
        """Count and log a finished request that embedded or reranked so many texts."""
        self._tokens.labels("prompt").inc(tokens)
        self._whole.observe(seconds)
        log.info("%d texts of %d tokens in %.2f s", texts, tokens, seconds)

    def count_unfinished(self, status: int | None) -> None:
        """Count a request that failed with `status`, or whose client disconnected if that is None."""
        self._unfinished.labels(status or "disconnect").inc()

    def render(self, stats: dict[str, Any]) -> bytes:
        return as_text([*process_metrics(), *self.families(stats)])

    def families(self, stats: dict[str, Any]) -> list[Metric]:
        self._stats = stats
        return list(self._registry.collect())

    def collect(self) -> Iterator[Metric]:
        """Yield each counter of `LLM.stats`, named after its group and itself. The registry calls this."""
        for group, counters in self._stats.items():
            for name in counters if group != "devices" else ():
                kind = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
                family = kind(f"{_PREFIX}_{group}_{name}", f"{name} of {group}", labels=["device"])
                for labels, source in self._sources(group):
                    family.add_metric(labels, source[group].get(name, 0))
                yield family

    def _sources(self, group: str) -> list[tuple[list[str], Mapping[str, Any]]]:
        if group in _PER_DEVICE_GROUPS:
            return [([device], own) for device, own in self._stats["devices"].items()]
        return [([], self._stats)]


class LoadMetrics:
    """Counts the loads of the models with these names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        common: dict[str, Any] = {"labelnames": ["model"], "namespace": _PREFIX, "registry": None}
        self.loads = Counter("model_loads", "Times that the model was loaded", **common)
        self.failures = Counter("model_load_failures", "Times that it failed to load", **common)
        for name in self._names:  # so that each series begins at 0
            self.loads.labels(name)
            self.failures.labels(name)

    def families(self, loaded: Container[str]) -> list[Metric]:
        gauge = GaugeMetricFamily(f"{_PREFIX}_model_loaded", "1 while the model is in memory", labels=["model"])
        for name in self._names:
            gauge.add_metric([name], name in loaded)
        return [gauge, *self.loads.collect(), *self.failures.collect()]


def process_metrics() -> Iterable[Metric]:
    return ProcessCollector(registry=None).collect()


def labelled(label: str, families: Mapping[str, Iterable[Metric]]) -> list[Metric]:
    """Merge the families of several sources. Every sample gets its source's key as the value of `label`."""
    merged: dict[str, Metric] = {}
    for value, own in families.items():
        for family in own:
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [each._replace(labels=each.labels | {label: value}) for each in family.samples]
    return list(merged.values())


def as_text(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Collected(families))


class _Collected(CollectorRegistry):
    def __init__(self, families: Iterable[Metric]) -> None:
        super().__init__()
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
