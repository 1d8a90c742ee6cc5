"""Merges the replicas' /stats and /metrics."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families

from runtime_core.server.metrics import as_text, labelled
from runtime_core.server.responses import Json

_NOT_SUMMED = ("ctx_size", "block_size")
_ONLY_OF_A_REPLICA = ("node", "pid")


def merged_stats(replicas: Mapping[str, Json]) -> Json:
    """Return the sums in the single server's form, with each replica's own stats under `replicas`."""
    return _total([*replicas.values()]) | {"replicas": replicas}


def merged_metrics(replicas: Mapping[str, str], own: Iterable[Metric]) -> bytes:
    """Label every sample with its replica. Samples are not summed, since a sum would fall when one is replaced."""
    families = {replica: text_string_to_metric_families(text) for replica, text in replicas.items()}
    return as_text([*own, *labelled("replica", families)])


def _total(documents: Sequence[Json]) -> Json:
    names = {name: None for document in documents for name in document if name not in _ONLY_OF_A_REPLICA}
    return {name: _sum(name, [document[name] for document in documents if name in document]) for name in names}


def _sum(name: str, values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return _total(values)
    return sum(values) if isinstance(values[0], int | float) and name not in _NOT_SUMMED else values[0]
