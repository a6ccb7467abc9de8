import pytest

from ebt_node import EbtError, pipeline
from ebt_node.pipeline.requirements import spark_is_at_least
from tests.pipeline.corpus import log_chain, on_node, person, save
from tests.support.spark import needs_spark

pytestmark = pytest.mark.spark


@needs_spark(4, 0)
def test_the_data_source_reads_a_store(spark, planted, tmp_path):
    home, ann = tmp_path / "home", planted.people[0].id
    records = planted.ann + planted.sensor
    on_node(home, lambda node: node.import_archive(save(tmp_path / "archive", records)))
    pipeline.register(spark)
    everything = spark.read.format("ebt").load(str(home))
    # A filter on a DataFrame must not stick to it.
    assert everything.where("sequence > 28").union(everything).count() == 2 + len(records)
    in_lake = pipeline.read_table(spark, planted.lake, feed=ann).drop("sealed")
    assert sorted(everything.select(*in_lake.columns).collect()) == sorted(in_lake.collect())

    some = spark.read.format("ebt").options(**{"feed": ann, "from": 3, "to": 5}).load(str(home))
    assert [row.sequence for row in some.collect()] == [3, 4, 5]
    with pytest.raises(Exception, match="no node's store"):
        spark.read.format("ebt").load(str(tmp_path / "nowhere")).count()


@needs_spark(4, 2)
def test_its_stream_goes_on_from_a_checkpoint_and_fails_rather_than_skip(spark, tmp_path):
    home, blocks = tmp_path / "home", log_chain(person("a"), "x", [[1]] * 6, badly_signed={1})

    def follow(**options):
        rows = spark.readStream.format("ebt").options(maxRowsPerBatch=2, **options).load(str(home))
        writer = rows.select("sequence").writeStream.trigger(availableNow=True)
        places = {"path": str(tmp_path / "out"), "checkpointLocation": str(tmp_path / "checkpoint")}
        (query := writer.start(format="json", **places)).awaitTermination()
        return [batch["sources"][0]["numInputRows"] for batch in query.recentProgress]

    async def drop_two_unread(node):
        await node.append("own", 1, force=True)
        await node.append("own", 2)
        await node.trim("own", before=2, force=True)

    pipeline.register(spark)
    on_node(home, lambda node: node.import_archive(save(tmp_path / "log", blocks)))
    assert follow() == [6]  # No batch parts a block from the signature that vouches for it.
    on_node(home, drop_two_unread)
    with pytest.raises(Exception, match=r"dropped \S+/own up to 1 before"):
        follow()


@pytest.mark.skipif(spark_is_at_least(4, 2), reason="this Spark has every feature")
def test_an_older_spark_refuses_only_what_it_lacks_and_by_name(spark, tmp_path):
    if not spark_is_at_least(4, 0):
        with pytest.raises(EbtError, match=r'data source "ebt" needs Spark 4\.0'):
            pipeline.register(spark)
        return
    pipeline.register(spark)
    on_node(tmp_path, lambda node: node.publish({"type": "post"}))
    with pytest.raises(Exception, match=r"readStream.* needs Spark 4\.2"):
        rows = spark.readStream.format("ebt").load(str(tmp_path))
        rows.writeStream.format("noop").trigger(once=True).start().awaitTermination()
