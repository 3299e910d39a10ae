"""Merges all replicas' metrics into one page, with a `replica` label."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


class _Families(dict[str, Metric], Collector):
    def collect(self) -> Iterable[Metric]:
        return self.values()


def merged(pages: Mapping[str, str]) -> bytes:
    families = _Families()
    for replica, page in pages.items():
        for family in text_string_to_metric_families(page):
            blank = Metric(family.name, family.documentation, family.type)
            families.setdefault(family.name, blank).samples += (
                sample._replace(labels=sample.labels | {"replica": replica})
                for sample in family.samples
            )
    return generate_latest(families)
