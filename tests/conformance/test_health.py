"""The health check's alarms, and the cases that raise none."""


class HealthChecks:
    pass


class OwnStepHealthChecks:
    pass
