import pytest

from ebt_node import pipeline
from ebt_node.pipeline import admitting, erasing, stretches
from ebt_node.pipeline.lake import Lake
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
        patch.setattr(erasing, "_delete_rows", die)
        pipeline.forget(spark, lake, ann)

    # The next job finishes it, and uses nothing of her.
    assert pipeline.graph(spark, lake, planted.people[1].id).counts["edges"] == 2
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


def test_a_fork_that_a_killed_job_noted_goes_though_another_job_erases_too(
    spark, tmp_path, monkeypatch
):
    lake, ann, replace, erase = tmp_path / "lake", person("ann"), stretches._replace, erasing._erase

    def dying(work, name, *given):
        if name == "gaps":
            raise KeyboardInterrupt
        return replace(work, name, *given)

    def outrun(work):
        """The other job deletes a file that this one was about to read."""
        monkeypatch.undo()
        files = work.lake.files("messages")
        erasing.finish(spark, Lake(lake))
        work.read("messages", files).collect()
        erase(work)

    pipeline.ingest(spark, lake, save(tmp_path / "bob", chain(person("bob"), posts(1))))
    forked = save(tmp_path / "ann", chain(ann, posts(1)) + chain(ann, posts(1, "other")))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stretches, "_replace", dying)
        pipeline.ingest(spark, lake, forked)
    assert len(table(lake, "forks")) == 1
    monkeypatch.setattr(erasing, "_erase", outrun)
    assert pipeline.forget(spark, lake, ann.id) == {"messages": 2, "entries": 0}
    assert (table(lake, "forks"), len(table(lake, "sightings"))) == ([], 1)


def test_signed_trims_are_honoured_only_on_request_and_as_a_node_would(spark, tmp_path):
    lake, ann, bob, late = tmp_path / "lake", person("ann"), person("bob"), START_MS + 10**9
    old = log_chain(ann, "old", [["gone"], ["gone"], ["kept", "kept"]])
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
    generation = Lake(lake).generation()
    assert pipeline.ingest(spark, lake, archive, honour_trims=True).counts["forgotten"] == 3
    assert Lake(lake).generation() == generation  # The same trims are not carried out twice.
    kept = [("ahead", 1), ("ahead", 2), ("named", 2), ("old", 3), ("old", 4)]
    assert tuples(table(lake, "entries"), "log", "sequence") == kept
    assert not any("gone" in text for text in text_of_every_file(lake).values())
    assert {ids.split_key(row["feed"])[1] for row in table(lake, "gaps")} == {"old", "named"}
