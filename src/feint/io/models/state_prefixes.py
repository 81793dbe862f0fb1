"""Finds a network's weights in the state dict of a wrapper, such as a LightningModule."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any


def find_prefixes(keys: Iterable[str], expected_keys: Container[str]) -> list[str]:
    """Return the prefixes that precede the most `expected_keys` in `keys`, shortest first.

    A prefix is empty or ends with a period. Without any match, the result is the empty prefix.
    """
    match_counts: Counter[str] = Counter()
    for key in keys:
        starts = [0, *(index + 1 for index, character in enumerate(key) if character == ".")]
        match_counts.update(key[:start] for start in starts if key[start:] in expected_keys)
    max_count = max(match_counts.values(), default=0)
    prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
    return sorted(prefixes, key=len) or [""]


def strip_prefix(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the entries of `state` whose keys start with `prefix`, without that prefix."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
