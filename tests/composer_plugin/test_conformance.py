"""The gradient scaler runs through the shims ``AnyPrecision`` and ``CPUScaler``."""

from tests.composer_plugin import driver
from tests.conformance.suite import OpenSuite


class TestComposer(OpenSuite):
    train = staticmethod(driver.train)
    leaves_its_name = True
