"""APEX_DISABLE, which makes this installation look absent. Every extension module imports `apex`, and so obeys it."""

import os

if (_value := os.environ.get("APEX_DISABLE", "")).strip().lower() not in ("", "0", "false", "no", "off"):
    raise ModuleNotFoundError(f"No module named 'apex': it is installed, but APEX_DISABLE is {_value!r}", name="apex")
