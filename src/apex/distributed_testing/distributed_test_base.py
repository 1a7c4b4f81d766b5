"""The other import path of `apex.transformer.testing.distributed_test_base`."""

from apex.transformer.testing.distributed_test_base import __all__, __getattr__  # noqa: F401
