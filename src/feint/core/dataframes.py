"""Creates data frames with pandas, an optional dependency."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from feint.errors import FeintError

if TYPE_CHECKING:
    from pandas import DataFrame


def create_dataframe(data: Any, columns: Sequence[str] | None = None) -> "DataFrame":
    """Return `pandas.DataFrame(data, columns=columns)`."""
    try:
        from pandas import DataFrame
    except ImportError as error:
        raise FeintError("to_dataframe() needs pandas: install Feint's pandas extra.") from error
    return DataFrame(data, columns=columns)
