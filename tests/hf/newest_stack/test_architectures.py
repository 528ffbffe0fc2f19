import re
from pathlib import Path

import pytest

from fixkit.fixes import loss
from tests.hf.newest_stack.architectures import sweep


@pytest.mark.slow
def test_nearly_every_causal_architecture_is_chunked_and_none_is_wrong():
    found = sweep()
    assert found["wrong"] == {}
    built = {**found["chunked"], **found["skipped"]}
    assert len(built) >= 150
    assert len(found["chunked"]) >= 0.97 * len(built)
    assert {"cohere", "granite", "gemma2", "gptj"} <= set(found["chunked"])  # Scale, cap, bias.

    # The fix names no architecture.
    source = " ".join(path.read_text() for path in Path(loss.__file__).parent.rglob("*.py"))
    assert "def linear_cross_entropy" in source
    assert not set(re.findall(r"\w+", source.lower())) & set(built)
