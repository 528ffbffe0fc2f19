"""Packing, turned on by one config key."""


class PackingChecks:
    pass


class OwnStepPackingChecks:
    pass
