"""The BibTeX entries of the attacks and of Feint itself."""

import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from feint.report.export import escape_latex

FEINT_KEY = "feint"


def list_citation_keys(method: str, norm: str) -> list[str]:
    """Return the keys of the papers behind `method` in `norm`. A custom attack has none."""
    return [
        key
        for key, entry in _load_references().items()
        if method in entry["methods"] and entry.get("norm", norm) == norm
    ]


def format_bibtex(keys: Iterable[str], versions: Iterable[str]) -> list[str]:
    """Return the lines of a BibTeX file with Feint at `versions`, and the entries of `keys`."""
    note = f"Software, version {escape_latex(', '.join(dict.fromkeys(versions)))}"
    # Without an author, BibTeX sorts and labels an entry by its `key` field.
    lines = _format_entry(FEINT_KEY, {"key": "Feint", "title": "{Feint}", "note": note})
    for key in dict.fromkeys(keys):
        lines += ["", *_format_entry(key, _load_references()[key])]
    return lines


def _format_entry(key: str, entry: Mapping[str, Any]) -> list[str]:
    kind = "inproceedings" if "booktitle" in entry else "article" if "journal" in entry else "misc"
    names = (name for name in entry if name not in ("methods", "norm"))
    return [f"@{kind}{{{key},", *(f"  {name} = {{{entry[name]}}}," for name in names), "}"]


@cache
def _load_references() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files("feint.report").joinpath("references.toml").read_text("utf-8"))
