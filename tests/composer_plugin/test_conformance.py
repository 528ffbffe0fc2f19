"""The gradient scaler runs through the shims ``AnyPrecision`` and ``CPUScaler``."""

from fixkit.testing import OpenSuite
from tests.composer_plugin import driver


class TestComposer(OpenSuite):
    train = staticmethod(driver.train)
    leaves_its_name = True
