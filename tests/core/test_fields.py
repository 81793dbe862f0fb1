"""Validation of dataclass fields against their annotations."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from feint import FeintError
from feint.core.fields import Range, check_fields


@dataclass
class Settings:
    size: Annotated[int, "Help.", Range(2, 15)] = 3
    fraction: Annotated[float | None, "Help.", Range(above=0, below=1, advice="Try 0.5.")] = None
    mode: Annotated[Literal["fast", "exact"], "Help."] = "fast"
    weight: float = 0.0


@pytest.mark.parametrize("values", [{"size": 2}, {"size": 15}, {"fraction": 0.5}, {"weight": 9}])
def test_valid_values_are_accepted(values):
    check_fields(Settings(**values), default_range=Range(0))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"size": 1}, "size must be an integer that is at least 2 and at most 15, not 1."),
        ({"size": 16}, "not 16."),
        ({"size": 2.5}, "not 2.5."),
        ({"size": None}, "not None."),
        ({"fraction": 0}, "above 0 and below 1, not 0. Try 0.5."),
        ({"fraction": 1}, "not 1."),
        ({"fraction": math.nan}, "not nan."),
        ({"fraction": "0.5"}, "not '0.5'."),
        ({"mode": "slow"}, "mode must be one of 'fast', 'exact', not 'slow'."),
        ({"weight": -1}, "weight must be a finite number that is at least 0, not -1."),
        ({"weight": math.inf}, "not inf."),
    ],
)
def test_invalid_values_are_rejected(values, message):
    with pytest.raises(FeintError) as error:
        check_fields(Settings(**values), default_range=Range(0))
    assert message in str(error.value)
