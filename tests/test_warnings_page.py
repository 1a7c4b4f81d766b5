"""Each warning in the source has one entry in docs/guide/warnings.md, and each entry one warning."""

import ast
import re

from support import ROOT

ENTRIES = re.findall(r"^\| `(.+?)` \| \S", (ROOT / "docs" / "guide" / "warnings.md").read_text(), re.MULTILINE)


def spelled(node, tree):
    """With "…" for whatever varies."""
    if isinstance(node, ast.Name):
        (node,) = [n.value for n in ast.walk(tree) if isinstance(n, ast.Assign) and ast.unparse(n.targets) == node.id]
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    return "".join(part.value if isinstance(part, ast.Constant) else "…" for part in parts)


def messages_in(file):
    tree = ast.parse(file.read_text())
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [spelled(call.args[0], tree) for call in calls if re.search(r"\bwarn(ing)?$", ast.unparse(call.func))]


def test_warnings_and_entries_pair_off():
    messages = [text for top in ("src", "shims") for file in (ROOT / top).rglob("*.py") for text in messages_in(file)]
    assert messages
    assert [message for message in messages if sum(entry in message for entry in ENTRIES) != 1] == []
    assert [entry for entry in ENTRIES if sum(entry in message for message in messages) != 1] == []
