"""Runs that work, on real packages: with and without fixkit they give the same result."""

import pytest

pytest.register_assert_rewrite("tests.no_harm.runs")
