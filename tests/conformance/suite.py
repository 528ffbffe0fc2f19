"""The two classes that an adapter's tests subclass."""

from tests.conformance.test_accumulation import AccumulationChecks, OwnStepAccumulationChecks
from tests.conformance.test_failures import FailureChecks, OwnStepFailureChecks
from tests.conformance.test_health import HealthChecks, OwnStepHealthChecks
from tests.conformance.test_healthy import HealthyChecks
from tests.conformance.test_packing import OwnStepPackingChecks, PackingChecks


class Suite(HealthyChecks, FailureChecks, AccumulationChecks, HealthChecks, PackingChecks):
    """For every framework. A subclass adds ``train(self, job) -> Outcome``."""


class OpenSuite(
    Suite,
    OwnStepFailureChecks,
    OwnStepAccumulationChecks,
    OwnStepHealthChecks,
    OwnStepPackingChecks,
):
    """For a framework that takes the user's own model object, step, collator and optimizer."""
