"""Lightning's own entry points."""


def for_lightning() -> list[object]:
    return []


for_pytorch_lightning = for_fabric = for_lightning_fabric = for_lightning
