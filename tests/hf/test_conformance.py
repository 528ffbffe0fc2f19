from fixkit.testing import OpenSuite
from tests.hf import driver
from tests.third_party import ThirdPartyChecks


class TestTrainer(OpenSuite, ThirdPartyChecks):
    train = staticmethod(driver.train)
