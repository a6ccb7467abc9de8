"""schemathesis calls every route of a real node with what the document allows, and forbids."""

import os

import pytest
import requests
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from ebt_node.storage.keys.identity import Identity
from ebt_node.web import openapi

EXAMPLES = int(os.environ.get("SCHEMATHESIS_EXAMPLES", 10))
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
# No generated text is ever dialled.
DIALLED = {"address", "invite", "code"}
ENDLESS = {"/api/subscribe"}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_request_causes_a_server_error_and_answers_match_the_document(homes):
    ann = homes("ann")
    ann.run("append", "sensor", "1")
    served = ann.serve()
    headers = {"Authorization": f"Bearer {served.token}"}
    document = schemathesis.openapi.from_url(f"{served.http}/openapi.json", headers=headers)
    document.validate()
    feeds = st.sampled_from([None, "me", Identity.from_seed(bytes(32)).id])
    statuses = set()

    def exercise(operation):
        @settings(max_examples=EXAMPLES)
        @given(st.one_of(map(operation.as_strategy, schemathesis.GenerationMode)), feeds)
        def call(case, feed):
            for fields in (case.query, case.body):
                if isinstance(fields, dict):
                    if feed and "feed" in fields:  # Chance would never make a valid id.
                        fields["feed"] = feed
                    for name in DIALLED & fields.keys():
                        fields[name] = served.address
                    if "timeout" in fields or "min_peers" in fields:
                        fields["timeout"] = 0.01
                    if "wait" in fields:
                        fields["wait"] = 0.01
            if operation.path in ENDLESS:
                request = case.as_transport_kwargs(headers=headers)
                with requests.request(**request, stream=True) as response:
                    assert response.status_code < 500
                return
            statuses.add(case.call_and_validate(headers=headers, checks=CHECKS).status_code)

        call()

    for path, methods in openapi.document()["paths"].items():
        for method in methods:
            exercise(document[path][method])
    assert {200, 204, 400, 404} <= statuses
