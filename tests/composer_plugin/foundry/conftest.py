import pytest
from torch import distributed


@pytest.fixture(autouse=True)
def _no_process_group():
    """llm-foundry starts one, and the variables that go with it end with each test."""
    yield
    if distributed.is_initialized():
        distributed.destroy_process_group()
