import pytest

from ebt_node import pipeline
from tests.pipeline.corpus import Planted


@pytest.fixture(scope="session")
def planted(spark, tmp_path_factory):
    """A lake of the planted corpus. Tests may read it; one that writes takes a copy."""
    corpus = Planted(tmp_path_factory.mktemp("planted"))
    corpus.ingested = pipeline.ingest(spark, corpus.lake, corpus.archives)
    return corpus
