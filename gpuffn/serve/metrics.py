"""/metrics, for Prometheus. A label is only ever a route or a name that the server was started with."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuffn.engine.generation import Generation
from gpuffn.serve.job import Usage
from gpuffn.serve.pool import Pool, Slot

_FIRST_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_GAUGES = {
    "model_loaded": "1 if the model is on the GPU.",
    "sequences_running": "Sequences that are being computed.",
    "sequences_waiting": "Sequences that wait for their turn, or for the model to load.",
    "cache_bytes": "The memory that the cache has taken so far.",
    "cache_usage_ratio": "The share of the cache's budget that running sequences hold.",
}


def _gauges_of(slot: Slot) -> dict[str, float]:
    resident = slot.resident
    values: dict[str, float] = dict.fromkeys(_GAUGES, 0)
    if resident and resident.worker:
        engine = resident.worker.engine
        sizing = engine.runner.sizing
        held = {pool.group: pool.size - pool.unused for pool in engine.scheduler.pools}
        running = [each for each in engine.scheduler.running if isinstance(each, Generation) and not each.finish_reason]
        values["sequences_running"] = len(running)
        values["cache_bytes"] = sizing.nbytes(engine.runner.cache.sizes)
        values["cache_usage_ratio"] = sizing.nbytes(held) / sizing.nbytes(engine.limits.blocks)
    elif resident:
        values["sequences_running"] = resident.turn.locked()
    values["model_loaded"] = resident is not None
    values["sequences_waiting"] = max(0, slot.sequences - values["sequences_running"])
    return values


class _PoolCollector(Collector):
    """It reads the state when it is asked, so a step pays nothing for it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "task"]
        gauges = {name: GaugeMetricFamily(f"gpuffn_{name}", text, labels=labels) for name, text in _GAUGES.items()}
        loads = CounterMetricFamily("gpuffn_model_loads", "How often the model was loaded.", labels=labels)
        for entry, slot in self._pool.slots.items():
            for name, value in _gauges_of(slot).items():
                gauges[name].add_metric([entry.name, entry.task], value)
            loads.add_metric([entry.name, entry.task], slot.loads)
        yield from (*gauges.values(), loads)


class Metrics:
    def __init__(self, pool: Pool) -> None:
        registry = CollectorRegistry()
        registry.register(_PoolCollector(pool))
        self._registry = registry
        self._requests = Counter("gpuffn_requests", "Requests that have ended.", ["route", "status"], registry=registry)
        texts = {
            "prompt": "Tokens of prompts, and of texts to embed or rerank.",
            "cached": "Those among the prompts' tokens that came from the cache.",
            "generated": "New tokens.",
        }
        self._tokens = [
            Counter(f"gpuffn_{kind}_tokens", text, ["model"], registry=registry) for kind, text in texts.items()
        ]
        self._first_token = Histogram(
            "gpuffn_time_to_first_token_seconds",
            "From a request's arrival to its first token, with any wait for its model.",
            ["model"],
            registry=registry,
            buckets=_FIRST_TOKEN_SECONDS,
        )

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_tokens(self, model: str, usage: Usage) -> None:
        for counter, count in zip(self._tokens, usage, strict=True):
            counter.labels(model).inc(count)

    def time_first_token(self, model: str, seconds: float) -> None:
        self._first_token.labels(model).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
