"""The names of the libraries' versions and of the devices that a run uses."""

import functools
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch


@functools.cache
def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__), "python": platform.python_version()}
    with suppress(PackageNotFoundError):  # A checkout that is not installed has none.
        found["fnloop"] = version("fnloop")
    return found


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({platform.processor() or platform.machine()})"
    ask = getattr(getattr(torch, device.type, None), "get_device_name", str)
    return str(ask(device))
