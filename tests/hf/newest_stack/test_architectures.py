import re

import pytest

from tests.hf.newest_stack.architectures import sweep
from tests.processes import ROOT


@pytest.mark.slow
def test_nearly_every_causal_architecture_is_chunked_and_none_is_wrong():
    found = sweep()
    assert found["wrong"] == {}
    built = {**found["chunked"], **found["stepped aside"]}
    assert len(built) >= 150
    assert len(found["chunked"]) >= 0.97 * len(built)
    assert {"cohere", "granite", "gemma2", "gptj"} <= set(found["chunked"])  # Scale, cap, bias.

    source = " ".join(path.read_text() for path in (ROOT / "core/fixkit/loss").rglob("*.py"))
    assert not set(re.findall(r"\w+", source.lower())) & set(built)
