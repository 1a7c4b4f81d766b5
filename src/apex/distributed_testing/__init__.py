"""Base classes for tests on several ranks."""

from apex.transformer.testing.distributed_test_base import __all__, __getattr__  # noqa: F401
