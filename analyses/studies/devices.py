"""Where a study computes."""

from typing import Any


def running_on(device: str | None) -> dict[str, Any]:
    """The options of a run on the device that ``--device`` names, which must exist."""
    if device is None:
        return {}
    from ratesim.backends.torch.arrays import find_device  # slow to import

    return {} if find_device(device).type == "cpu" else {"backend": "torch", "device": device}
