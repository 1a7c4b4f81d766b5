"""The version of amp's interface. `apex.__version__` is that of the package."""

VERSION = (0, 1, 0)
__version__ = "0.1.0"
