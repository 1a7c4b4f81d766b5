"""Base classes for tests on several ranks. They load at first use, since PyTorch's own changes global settings."""

import importlib

__all__ = ["DistributedTestBase", "NcclDistributedTestBase", "UccDistributedTestBase"]  # noqa: F822


def __getattr__(name: str) -> type:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("apex.transformer.testing._test_bases"), name)
