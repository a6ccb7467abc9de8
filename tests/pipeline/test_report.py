from html.parser import HTMLParser

import pytest

from ebt_node import pipeline
from ebt_node.pipeline import reporting
from tests.pipeline.corpus import MARKUP, START_MS

pytestmark = [pytest.mark.spark, pytest.mark.lowest]


def entries_in(records):
    return sum(record.last - record.first + 1 for record in records)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def reported(spark, planted, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    return pipeline.report(spark, planted.lake, path), Page(path)


def test_the_totals_are_the_planted_ones(planted, reported):
    assert reported[0].counts == {
        "messages": entries_in(planted.valid),
        "bytes": sum(len(record.body) for record in planted.valid),
        "feeds": 9,
        "sources": 2,
        "follows": 4,
        "blocks": 1,
        "forks": 2,
        "gaps": 4,
        "rejected": len(planted.bad),
    }
    activity = reported[0].tables["activity"].collect()
    assert sum(period.messages for period in activity) == entries_in(planted.valid)


def test_it_says_which_source_lacks_which_messages(planted, reported):
    lacking = reported[0].tables["lacking"].collect()
    assert {row.source for row in lacking} == {str(planted.archives / "some.gz")}
    stretches = {tuple(row)[1:] for row in lacking}
    ann, bob = planted.people[:2]
    assert {(ann.id, 11, 20, 10), (bob.id, 1, 10, 10), (f"{ann.id}/sensor", 3, 8, 6)} < stretches
    assert sum(row.messages for row in lacking) == entries_in(planted.valid) - entries_in(
        planted.repeated
    )
    assert "11–20" in reported[1].text


def test_a_clock_that_was_never_set_does_not_flatten_the_plot(spark):
    times = [5, START_MS // 1000, START_MS // 1000 + 90, 2**33]
    rows = spark.sql(
        f"SELECT timestamp_seconds(col) AS timestamp FROM explode(array{tuple(times)})"
    )
    periods = reporting._activity(rows.selectExpr("*", "'@' AS author", "1 AS messages")).collect()
    assert [(period.seconds, period.messages) for period in periods] == [(1, 1)] * 2


def test_the_page_stands_alone_and_text_stays_text(reported):
    page = reported[1]
    assert [link[:19] for link in page.links] == ["data:image/svg+xml;"] * 2
    assert "script" not in page.tags
    # As the name of a log, and as the name of a feed.
    assert f"log {MARKUP}" in page.text
    assert f"{MARKUP}\\u202e\\x1b[2J" in page.text
