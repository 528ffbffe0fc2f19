"""A failure here means that Lightning may have lost a fault: see docs/upstreaming.md."""

import pytest

from examples.reproductions import in_lightning


@pytest.mark.parametrize("fault", in_lightning.FAULTS)
def test_the_unpatched_framework_has_the_fault(fault):
    present, seen = in_lightning.FAULTS[fault]()
    assert present, seen
