import pytest

from ebt_node import pipeline
from ebt_node.pipeline import admitting, forgetting
from ebt_node.storage.formats.trims import Trim
from ebt_node.storage.keys import ids
from tests.pipeline.corpus import (
    START_MS,
    bodies,
    chain,
    log_chain,
    person,
    posts,
    save,
    table,
    text_of_every_file,
    tuples,
)

pytestmark = pytest.mark.spark


def test_a_forgotten_feed_is_in_no_file_and_stays_out(spark, planted, tmp_path, monkeypatch):
    def die(*_, **__):
        raise KeyboardInterrupt

    lake, ann = planted.copy_of_lake(tmp_path), planted.people[0].id
    pipeline.compact(lake)  # The files that this replaces hold her too.
    (lake / "_work" / "0-killed").mkdir()
    (lake / "_work" / "0-killed" / "copy.parquet").hardlink_to(
        next(lake.glob("messages/*.parquet"))
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(forgetting.upkeep, "sweep", die)
        pipeline.forget(spark, lake, ann)

    # The next job finishes it.
    counts = pipeline.ingest(spark, lake, planted.archives).counts
    others = [record for record in planted.valid if not record.feed.startswith(ann)]
    assert (counts["added"], counts["duplicates"]) == (0, len(others))
    assert counts["read"] == counts["duplicates"] + counts["rejected"] + counts["forgotten"]
    assert bodies(lake) == sorted(record.body for record in others)
    assert len(table(lake, "sightings")) == len(others)
    [only] = [file for file, text in text_of_every_file(lake).items() if ann in text]
    assert "/forgotten/" in only


def test_a_job_that_a_forget_overtakes_adds_nothing_of_it(spark, on_s3, tmp_path, monkeypatch):
    ann, bob = chain(person("ann"), posts(2, "ann's")), chain(person("bob"), posts(2))
    verify, waiting = admitting._verify, [ann[0].feed]

    def overtaken(*given):
        verified = verify(*given)
        if waiting:
            assert pipeline.forget(spark, on_s3, waiting.pop()) == {"messages": 0, "entries": 0}
        return verified

    monkeypatch.setattr(admitting, "_verify", overtaken)
    counts = pipeline.ingest(spark, on_s3, save(tmp_path / "both", ann + bob)).counts
    assert (counts["added"], counts["forgotten"]) == (2, 2)
    assert not any("ann's" in text for text in text_of_every_file(on_s3).values())


def test_signed_trims_are_honoured_only_on_request_and_as_a_node_would(spark, tmp_path):
    lake, ann, bob, late = tmp_path / "lake", person("ann"), person("bob"), START_MS + 10**9
    old = log_chain(ann, "old", [["gone", "gone"], ["gone"], ["kept"]])
    # The clock ran ahead for these. The trim names the one's block, and overshoots the other.
    named, ahead = (
        log_chain(ann, name, [["gone" * (name == "named")], [1]], at=late)
        for name in ("named", "ahead")
    )
    trims = [
        Trim(old[0].feed, 4, None),
        Trim(named[0].feed, 2, named[0].id),
        Trim(ahead[0].feed, 9, None),
    ]
    main = chain(ann, [trim.content() for trim in trims])
    stranger = chain(bob, [Trim(old[0].feed, 9, None).content()])
    archive = save(tmp_path / "archive", main + stranger + old + named + ahead)

    assert pipeline.ingest(spark, lake, archive).entries.count() == 8
    pipeline.ingest(spark, lake, save(tmp_path / "nothing", []), honour_trims=True)
    assert pipeline.ingest(spark, lake, archive).counts["forgotten"] == 3
    kept = [("ahead", 1), ("ahead", 2), ("named", 2), ("old", 4)]
    assert tuples(table(lake, "entries"), "log", "sequence") == kept
    assert not any("gone" in text for text in text_of_every_file(lake).values())
    assert {ids.split_key(row["feed"])[1] for row in table(lake, "gaps")} == {"old", "named"}
