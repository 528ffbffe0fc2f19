"""A failure here means that Ludwig may have fixed a fault: see docs/upstreaming.md."""

import pytest

from examples.reproductions import in_ludwig
from tests.ludwig_plugin import tiny

ABSENT = {"init"} if tiny.IS_OLD else set()  # Ludwig 0.10 can load what it saves.


@pytest.mark.parametrize("fault", in_ludwig.FAULTS)
def test_ludwig_without_fixkit_has_the_fault(fault):
    present, seen = in_ludwig.FAULTS[fault]()
    assert present == (fault not in ABSENT), seen
