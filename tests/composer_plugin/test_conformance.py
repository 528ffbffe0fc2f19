"""The gradient scaler runs through the shims ``AnyPrecision`` and ``CPUScaler``."""

from fixkit.testing import OpenSuite
from tests.composer_plugin import driver
from tests.third_party import ThirdPartyChecks


class TestComposer(OpenSuite, ThirdPartyChecks):
    train = staticmethod(driver.train)
    leaves_its_name = True
