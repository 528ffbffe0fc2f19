import functools

import pytest

from tests.ludwig_plugin import tiny


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Returns the folder of a tiny base model, by the shape of its tokenizer."""
    return functools.cache(lambda shape: tiny.save_base(tmp_path_factory.mktemp(shape), shape))
