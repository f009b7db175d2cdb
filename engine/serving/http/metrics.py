"""What /metrics reports. The scheduler's and the pager's own totals are read at each scrape."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from pagemoe.serving.service import Service

_TOTALS = {
    "prompt_tokens": "Tokens in prompts",
    "reused_tokens": "Prompt tokens that came from a kept KV cache",
    "generated_tokens": "Tokens in replies",
    "passes": "Forward passes",
    "pass_sequences": "Sequences in forward passes",
    "preemptions": "Times that a sequence gave up its KV cache to older ones",
}
_PAGER_TOTALS = {
    "hits": "Expert uses that needed no transfer",
    "misses": "Expert uses that needed a transfer",
    "bytes_read": "Bytes read from disk",
    "stall_seconds": "Time that computation waited for experts",
}
_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, service: Service) -> None:
        self._service, self.registry = service, CollectorRegistry()
        self.requests = Counter("pagemoe_requests", "Completions and refusals", ["status"], registry=self.registry)
        self.first_token = Histogram(
            "pagemoe_first_token_seconds", "Time to a reply's first token", buckets=_SECONDS, registry=self.registry
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler, pager = self._service.scheduler, self._service.model.pager
        stats, running = pager.stats(), len(scheduler.running)
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"pagemoe_{name}", meaning, scheduler.totals[name])
        for name, meaning in _PAGER_TOTALS.items():
            yield CounterMetricFamily(f"pagemoe_pager_{name}", meaning, stats[name])
        for name, meaning, value in (
            ("running", "Sequences in the batch", running),
            ("waiting", "Sequences in the queue", max(0, len(scheduler.sequences) - running)),
            ("cache_tokens", "Tokens in KV caches, kept prefixes included", scheduler.cache_tokens),
            ("cache_tokens_limit", "Tokens that KV caches may hold", scheduler.limits.cache_tokens),
            ("pager_slots", "Experts that the device holds at once", stats.slots),
            ("pager_experts", "Experts in the model", pager.cache.experts),
        ):
            yield GaugeMetricFamily(f"pagemoe_{name}", meaning, value)
