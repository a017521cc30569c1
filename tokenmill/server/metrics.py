"""Prometheus metrics. Every label has a few values, and none comes from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKENS = [4**power for power in range(2, 10)]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "tokenmill_requests",
            "Requests that have ended. Status 499 is a client that left.",
            ["route", "status"],
            registry=self.registry,
        )
        self.seconds = Histogram(
            "tokenmill_request_seconds",
            "The time that successful requests took.",
            ["route"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.tokens = Counter(
            "tokenmill_tokens",
            "Tokens in the requests that were answered.",
            ["model"],
            registry=self.registry,
        )
        self.pass_tokens = Histogram(
            "tokenmill_pass_tokens",
            "Estimated tokens in each pass.",
            buckets=_TOKENS,
            registry=self.registry,
        )
        self.queue_requests = Gauge(
            "tokenmill_queue_requests", "Requests waiting or running.", registry=self.registry
        )
        self.queue_tokens = Gauge(
            "tokenmill_queue_tokens", "Estimated tokens waiting.", registry=self.registry
        )
        self.held_bytes = Gauge(
            "tokenmill_held_bytes", "Bodies and replies in memory.", registry=self.registry
        )
