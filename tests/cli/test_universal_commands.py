import re

import pytest
import tiny_run


@pytest.mark.parametrize(
    ("training", "attack"),
    [("patch --area 0.3", "adversarialpatch"), ("universal", "universalperturbation")],
)
def test_pattern_is_fitted_and_scored_beside_its_control(feint, training, attack):
    budget = "--eps 8/255" if training == "universal" else ""
    feint(f"train {training} net.py:build data {budget} --target 1 --steps 20 --out pattern")
    command = f"attack {attack} net.py:build data {budget} --weights pattern --out run"
    output = feint(command).out
    counts = {}
    for name, directory in (("fitted", "run"), ("random control", "run/control")):
        counts[name] = sum(row["status"] == "broken" for row in tiny_run.read_samples(directory))
        assert re.search(rf"Attack success, {name} +{counts[name]} / 6", output)
        assert re.search(rf"Changed predictions, {name} +{counts[name]} / 6", output)
    assert counts["random control"] < counts["fitted"] == 4  # every image that is not of class 1
    assert re.search(r"Changed predictions, fitted +4 / 6", feint(command).out)  # a stored run
    assert "Verified" in feint("report run --verify --model net.py:build").out
