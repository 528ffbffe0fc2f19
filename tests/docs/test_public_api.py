"""What was released keeps working, and what is new is recorded."""

from tests.docs import public_api

RECORDED = set(public_api.RECORD.read_text().splitlines())


def test_nothing_that_was_recorded_is_gone_or_changed():
    assert sorted(RECORDED - set(public_api.lines())) == []


def test_everything_public_is_recorded():
    new = sorted(set(public_api.lines()) - RECORDED)
    assert new == [], "Record these with: python -m tests.docs.public_api"
