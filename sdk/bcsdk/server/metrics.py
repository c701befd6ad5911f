"""The Prometheus metrics at /metrics. No label contains text that a client chose."""

import functools

import prometheus_client as prometheus

_LATENCY_BUCKETS_SECONDS = [
    round(scale * 10.0**power, 6) for power in range(-4, 2) for scale in (1, 2.5, 5)
]


class ServerMetrics:
    """One server's metrics. Each `get_*` attribute takes the label values."""

    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        counter = functools.partial(prometheus.Counter, namespace="bcsdk", registry=registry)
        gauge = functools.partial(prometheus.Gauge, namespace="bcsdk", registry=registry)
        histogram = functools.partial(prometheus.Histogram, namespace="bcsdk", registry=registry)
        # `labels` is cached because it takes as long as predicting a row.
        self.get_latency_histogram = functools.cache(
            histogram(
                "request_seconds",
                "Time from a request's last byte to its response",
                ["model"],
                buckets=_LATENCY_BUCKETS_SECONDS,
            ).labels
        )
        self.get_case_counter = functools.cache(
            counter("cases", "Cases predicted", ["model", "label", "review"]).labels
        )
        self.get_rejection_counter = functools.cache(
            counter("refusals", "Requests rejected", ["status"]).labels
        )
        self.get_reload_counter = counter("replacements", "New bundle files", ["outcome"]).labels
        self.batch_sizes = histogram(
            "batch_cases", "Cases per batch", buckets=[2**power for power in range(11)]
        )
        self.queue_fullness = gauge("queue_fullness", "The fraction of --max-queue in use")
        self.model_info = gauge("model_info", "The served bundles", ["model", "version", "digest"])

    def encode_metrics(self) -> tuple[bytes, str]:
        """Return the exposition text and its media type."""
        return prometheus.generate_latest(self._registry), prometheus.CONTENT_TYPE_LATEST
