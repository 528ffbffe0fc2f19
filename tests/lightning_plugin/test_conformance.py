from fixkit.testing import OpenSuite
from tests.lightning_plugin import driver


class TestLightning(OpenSuite):
    train = staticmethod(driver.train)
