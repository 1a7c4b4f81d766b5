"""Loggers."""

import logging


def get_transformer_logger(name: str) -> logging.Logger:
    """The logger of `name` without its last dotted part."""
    return logging.getLogger(name.rpartition(".")[0] or name)


def set_logging_level(verbosity: int | str) -> None:
    """Set the level of the logger `apex`, which all of ours inherit."""
    logging.getLogger("apex").setLevel(verbosity)
