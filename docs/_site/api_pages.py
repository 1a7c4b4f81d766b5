"""MkDocs hooks that write the API's pages, and warn of a name or a docstring that is not on them as written."""

import html
import inspect
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from public_names import MODULES, ROOT, Entry, entries, is_code, is_ours, methods_of

FOLDER = "reference/api"
# PyTorch calls these, and their class's docstring says what they compute.
NEED_NO_DOCSTRING = {"forward", "backward"}

_log = logging.getLogger("mkdocs.hooks.api_pages")
_entries = entries()
_listed = {id(entry.value) for entry in _entries}


def _page_of(entry: Entry) -> str:
    parts = entry.paths[0].split(".")[:-1]
    return ".".join(parts[: 3 if "contrib" in parts else 2]) if parts[0] == "apex" else "extensions"


_pages = {page: [entry for entry in _entries if _page_of(entry) == page] for page in sorted(map(_page_of, _entries))}


def on_config(config: MkDocsConfig) -> None:
    (reference,) = [section["Reference"] for section in config.nav or () if "Reference" in section]
    reference.append({"API": [f"{FOLDER}/{page}.md" for page in _pages]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    for page, its_entries in _pages.items():
        title = "Extension modules" if page == "extensions" else page
        content = "\n\n".join([f"# {title}", *(part for entry in its_entries for part in _section(entry))])
        files.append(File.generated(config, f"{FOLDER}/{page}.md", content=content))


def on_post_build(config: MkDocsConfig) -> None:
    built = {page: Path(config.site_dir, FOLDER, f"{page}.html").read_text() for page in _pages}
    for page, source in built.items():
        prose, blocks = _squeezed(_text_of(source)), _text_of("".join(re.findall(r"<pre.*?</pre>", source, re.DOTALL)))
        for path, docstring in (each for entry in _pages[page] for each in _docstrings(entry)):
            if not docstring:
                _log.warning("%s has no docstring.", path)
            for line in docstring.splitlines():
                is_verbatim = line.startswith(("    ", ">>> "))
                if not (line.strip() in blocks if is_verbatim else _squeezed(_without_markup(line)) in prose):
                    _log.warning("This line of %s does not show as written: %s", path, line)

    # The tests' lists of each release were made by other code, so they show what `entries` has overlooked.
    shown = set(re.findall(r"[\w.]*\w", _text_of("".join(built.values()))))
    for release in (ROOT / "tests" / "data").glob("public_api-*.txt"):
        lines = release.read_text().splitlines()
        for path in (line.split()[0].replace(":", ".") for line in lines if re.match(r"[\w.]+:\w+( |$)", line)):
            if path not in shown and path not in MODULES:
                _log.warning("%s is missing from the reference.", path)


def _section(entry: Entry) -> Iterator[str]:
    value, (path, *others) = entry
    if inspect.ismodule(value) or (is_code(value) and not is_ours(value)):
        home = "" if inspect.ismodule(value) else f"{value.__module__}."
        yield f"## `{path}`\n\nThis is `{home}{value.__name__}`."
    elif isinstance(value, (int, float)):  # mkdocstrings misses those that are assigned in pairs
        yield f"## `{path}`\n\nThis is {value}."
    else:
        is_defined = is_code(value) and "<" not in value.__qualname__
        source = f"{value.__module__}.{value.__qualname__}" if is_defined else path
        options = {"heading": path, "toc_label": path.rpartition(".")[2], "members": list(_methods(value))}
        yield f"::: {source}\n    options: {json.dumps(options)}"
    if others:
        yield f"`{path}` is also at " + ", ".join(f"`{other}`" for other in others) + "."


def _methods(value: Any) -> dict[str, Any]:
    methods = methods_of(value, _listed) if inspect.isclass(value) else {}
    return {name: function for name, function in methods.items() if name != "extra_repr"}


def _docstrings(entry: Entry) -> Iterator[tuple[str, str]]:
    value, (path, *_) = entry
    if is_code(value) and is_ours(value):
        yield path, inspect.cleandoc(value.__doc__ or "")
        for name, function in _methods(value).items():
            is_own = function.__qualname__.endswith(f".{name}")  # and not another name for something else
            if is_own and (function.__doc__ or name not in NEED_NO_DOCSTRING):
                yield f"{path}.{name}", inspect.cleandoc(function.__doc__ or "")


def _text_of(source: str) -> str:
    return html.unescape(re.sub(r"<[^>]+>", "", source))


def _without_markup(line: str) -> str:
    """Only bullets and bold sentences are meant as markup. Other stars and underscores must show."""
    return re.sub(r"\*\*([A-Z][^*]*\.)\*\*", r"\1", line.removeprefix("- "))


def _squeezed(text: str) -> str:
    return re.sub(r"[\s`]", "", text)
