from tiny_run import read_samples, read_summary


def test_attack_stops_at_the_first_budget_that_fools_the_validation_models(feint):
    feint(
        "attack geometryaware net.py:build+net.py:build data "
        "--validation net.py:build,net.py:build --eps 20/255 --out run"
    )
    settings = read_summary("run")["settings"]
    assert settings["model"] == "net.py:build+net.py:build"
    assert len(settings["validation"]) == 2
    # Each image's channel leads by 10 levels. At 6/255 the image is adversarial, but its label has
    # the probability 0.23, which exceeds the default threshold.
    assert {round(float(row["distance"]) * 255) for row in read_samples("run")} == {8}
