"""A failure here means that transformers may have lost a fault: see docs/upstreaming.md."""

import pytest

from examples.reproductions import in_hf


@pytest.mark.parametrize("fault", in_hf.FAULTS)
def test_the_unpatched_framework_has_the_fault(fault):
    present, seen = in_hf.FAULTS[fault]()
    assert present, seen
