"""Formats lists, sizes, exceptions and untrusted text for messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from feint.errors import FeintError

ExportFormat = Literal["csv", "markdown", "latex", "json"]

_CONNECTION_ERROR = re.compile(r"Proxy|Connect|Timeout|Transport|Offline|InvalidURL")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


def escape_unprintable(text: str) -> str:
    """Replace control characters, direction marks and undecodable bytes by escape sequences."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_list(items: Iterable[object], max_count: int = 3) -> str:
    """Join at most `max_count` items, as in "a, b, c and 7 more"."""
    texts = [str(item) for item in items]
    joined = ", ".join(texts[:max_count])
    return joined if len(texts) <= max_count else f"{joined} and {len(texts) - max_count} more"


def format_size(size: tuple[int, int]) -> str:
    """Format a (height, width) pair, as in "224x224"."""
    return f"{size[0]}x{size[1]}"


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, without a final period."""
    return str(error).strip().partition("\n")[0].rstrip(". ") or type(error).__name__


@contextmanager
def wrap_errors(context: str, advice: str = "", *, is_download: bool = False) -> Iterator[None]:
    """Convert any exception of a library into FeintError("`context`: cause. `advice`").

    A FeintError propagates unchanged. If `is_download`, a connection error gets its own advice.
    """
    try:
        yield
    except FeintError:
        raise
    except Exception as error:
        cause = describe_connection_error(error) if is_download else None
        cause = cause or f"{summarize_error(error)}. {advice}".rstrip()
        raise FeintError(f"{context}: {cause}") from error


def describe_connection_error(error: BaseException) -> str | None:
    """Return the cause and the fix if the exception chain has a connection or proxy error."""
    visited: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in visited:
        # Types are matched by name, because the hub's HTTP library differs between versions.
        type_names = " ".join(base.__name__ for base in type(cause).__mro__)
        message = _URL_CREDENTIALS.sub("", summarize_error(cause))
        if _CONNECTION_ERROR.search(type_names) or re.search("proxy URL|SOCKS proxy", message):
            return (
                f"The connection failed with {type(cause).__name__}: {message}. Check the network, "
                "and the proxy settings HTTPS_PROXY, ALL_PROXY and NO_PROXY."
            )
        visited.append(cause)
        cause = cause.__cause__ or cause.__context__
    return None


def split_budgets(text: str) -> list[str]:
    """Split a comma-separated list of budgets, and reject a decimal comma, as in "0,5"."""
    if re.fullmatch(r"0,\d+", text.strip()) or re.search(r",0\d", text):
        raise FeintError(
            f"eps {text!r} seems to have a decimal comma. Write a decimal point, as in 0.5, and "
            "commas only between budgets."
        )
    return [item.strip() for item in text.strip().strip("[]").split(",")]
