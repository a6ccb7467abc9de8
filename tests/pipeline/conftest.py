import pytest

from ebt_node import pipeline
from tests.pipeline.corpus import QUICK_SPARK, Planted
from tests.support.programs import need


@pytest.fixture(scope="session")
def spark():
    """The one JVM of all the tests that need no cluster and kill nothing."""
    need("java", package="default-jre-headless")
    with pipeline.spark_session("local[2]", QUICK_SPARK) as session:
        yield session


@pytest.fixture(scope="session")
def planted(spark, tmp_path_factory):
    """A lake of the planted corpus. Tests may read it; one that writes takes a copy."""
    corpus = Planted(tmp_path_factory.mktemp("planted"))
    corpus.ingested = pipeline.ingest(spark, corpus.lake, corpus.archives)
    return corpus
