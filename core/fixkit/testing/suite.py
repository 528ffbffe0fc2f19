"""The two classes that an adapter's tests subclass."""

from fixkit.testing.checks.accumulation import AccumulationChecks, OwnStepAccumulationChecks
from fixkit.testing.checks.failures import FailureChecks, OwnStepFailureChecks
from fixkit.testing.checks.health import HealthChecks, OwnStepHealthChecks
from fixkit.testing.checks.healthy import HealthyChecks
from fixkit.testing.checks.hooks import HookChecks
from fixkit.testing.checks.modes import ModeChecks
from fixkit.testing.checks.packing import OwnStepPackingChecks, PackingChecks


class Suite(
    HealthyChecks,
    FailureChecks,
    AccumulationChecks,
    HealthChecks,
    PackingChecks,
    HookChecks,
    ModeChecks,
):
    """For every framework. A subclass adds ``train(self, job) -> Outcome``."""


class OpenSuite(
    Suite,
    OwnStepFailureChecks,
    OwnStepAccumulationChecks,
    OwnStepHealthChecks,
    OwnStepPackingChecks,
):
    """For a framework that takes the user's own model object, step, collator and optimizer."""
