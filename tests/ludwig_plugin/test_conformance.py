"""The gradient scaler runs through the shim in ``driver.Shims``."""

from fixkit.testing import Suite
from tests.ludwig_plugin import driver, tiny
from tests.third_party import ThirdPartyChecks


class TestLudwig(Suite, ThirdPartyChecks):
    train = staticmethod(driver.train)
    immune = ("precision", "collate")

    def metered(self, job):
        with tiny.metering() as meter:
            return self.train(job), meter.largest
