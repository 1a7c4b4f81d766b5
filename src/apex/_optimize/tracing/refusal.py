"""The way out of a trace."""


class Refusal(BaseException):
    """Its text says why a call cannot be shown to equal a graph. A model's `except Exception` does not catch it."""
