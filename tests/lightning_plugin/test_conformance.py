from fixkit.testing import OpenSuite
from tests.lightning_plugin import driver
from tests.third_party import ThirdPartyChecks


class TestLightning(OpenSuite, ThirdPartyChecks):
    train = staticmethod(driver.train)
