"""A failure here means that Composer may have fixed a fault: see docs/upstreaming.md."""

import pytest

from examples.reproductions import in_composer


@pytest.mark.parametrize("fault", in_composer.FAULTS)
def test_composer_without_fixkit_has_the_fault(fault):
    present, seen = in_composer.FAULTS[fault]()
    assert present, seen
