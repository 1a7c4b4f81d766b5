"""The hardware and software that a run's figures hold for."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch


def versions(packages: Iterable[str], path: list[str] = sys.path) -> dict[str, str]:
    """Of those that are installed."""
    found = {name: next(iter(importlib.metadata.distributions(name=name, path=path)), None) for name in packages}
    return {name: package.version for name, package in found.items() if package}


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
    return names[0] if names else platform.machine()


def describe(device: str) -> dict[str, Any]:
    host = {
        "cpu": processor(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    if device == "cpu":
        return host
    return {"card": torch.cuda.get_device_name(), **host, "cuda": torch.version.cuda, **versions(["triton"])}
