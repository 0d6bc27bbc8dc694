import dataclasses

from convolt.runs import open_run
from tests.helpers.stored_runs import STORED_RUNS


def test_to_json_has_a_key_for_every_field():
    metadata = open_run(STORED_RUNS / "format-2-table/run").metadata
    assert list(metadata.to_json().items()) == list(dataclasses.asdict(metadata).items())
