"""Tuned launch settings, by OpenFold's degree of parallelism. There are none: ours follow from shapes."""

_auto_tuned_config_ampere: dict[int, dict[str, object]] = {degree: {} for degree in (0, 2, 4, 8)}
