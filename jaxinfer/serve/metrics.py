"""What the server tells Prometheus."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from jaxinfer.api.llm import LLM

_SECONDS = (0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 20, 40, 80, 160, 320)
_COUNTS = {
    "prompt_tokens": "Tokens in the prompts that have begun to run.",
    "cached_tokens": "Of those, the ones that the prefix cache served.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Times that a running sequence went back to wait.",
    "compilations": "Distinct programs run.",
}


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self._llm, self.registry = llm, CollectorRegistry()  # its own, since a process may have several servers
        named: Any = {"namespace": "jaxinfer", "registry": self.registry}
        self.responses = Counter("responses", "By status. 499 is a client that left.", ["status"], **named)
        self.first_token = Histogram("time_to_first_token_seconds", "Of streams.", buckets=_SECONDS, **named)
        self.duration = Histogram("request_duration_seconds", "Of finished generations.", buckets=_SECONDS, **named)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Any]:
        """It waits for the engine's round to end."""
        stats = self._llm.stats()
        yield GaugeMetricFamily("jaxinfer_running_sequences", "Sequences that hold a row.", stats.num_running)
        yield GaugeMetricFamily("jaxinfer_waiting_sequences", "Sequences that wait for one.", stats.num_waiting)
        for name, meaning in _COUNTS.items():
            yield CounterMetricFamily(f"jaxinfer_{name}", meaning, getattr(stats, f"num_{name}"))
        yield CounterMetricFamily("jaxinfer_drafted_tokens", "Drafts offered.", sum(stats.drafted_by_position))
        yield CounterMetricFamily("jaxinfer_accepted_tokens", "Drafts accepted.", sum(stats.accepted_by_position))
        blocks = GaugeMetricFamily(
            "jaxinfer_cache_blocks", "The blocks of each cache group.", labels=["group", "state"]
        )
        for group, use in stats.pools.items():
            for state in ("in_use", "cached", "free"):
                blocks.add_metric([group, state], getattr(use, state))
        yield blocks
