"""The checks that every adapter must pass, for pytest.

Subclass ``Suite`` under a name that starts with ``Test``, and give it one method,
``train(job) -> Outcome``, which runs the real framework. Where users write their own step and
collator, subclass ``OpenSuite``, which adds checks of those. ``ranks.CHECKS`` are for two ranks:
call them inside a launch of your own.
"""

try:
    import pytest
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fixkit.testing needs {error.name}. Run `pip install pytest transformers`.",
        name=error.name,
    ) from error

pytest.register_assert_rewrite("fixkit.testing.checks", "fixkit.testing.ranks")

from fixkit.testing import ranks, samples
from fixkit.testing.job import (
    CHUNKED,
    Job,
    Outcome,
    assert_same_run,
    assert_same_weights,
    differ,
)
from fixkit.testing.meter import Meter
from fixkit.testing.reference import plain_loop
from fixkit.testing.suite import OpenSuite, Suite

__all__ = [
    "CHUNKED",
    "Job",
    "Meter",
    "OpenSuite",
    "Outcome",
    "Suite",
    "assert_same_run",
    "assert_same_weights",
    "differ",
    "plain_loop",
    "ranks",
    "samples",
]
