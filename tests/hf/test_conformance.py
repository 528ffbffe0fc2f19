from fixkit.testing import OpenSuite
from tests.hf import driver


class TestTrainer(OpenSuite):
    train = staticmethod(driver.train)
