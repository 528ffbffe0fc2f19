"""Ludwig: let the schema accept the "adapters: null" and "merge: null" that Ludwig saves.

Left to fixkit: training on from a loaded adapter, and resuming a quantised model.
"""

import copy
from unittest import mock

from ludwig.config_validation import validation

unpatched = validation.get_schema


def get_schema(*args, **kwargs):
    schema = unpatched(*args, **kwargs)
    if "adapters" not in schema["properties"]:
        return schema
    adapters = copy.deepcopy(schema["properties"]["adapters"])  # The schema is cached.
    for rule in (adapters, adapters.get("properties", {}).get("merge", {})):
        if rule.get("type") == "object":
            rule["type"] = ["object", "null"]
    return {**schema, "properties": {**schema["properties"], "adapters": adapters}}


PATCHES = [mock.patch.object(validation, "get_schema", get_schema)]
