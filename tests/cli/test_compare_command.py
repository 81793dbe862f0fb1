import csv
import json
import shutil
from io import StringIO
from pathlib import Path

import pytest
from scipy.stats import binomtest
from tiny_run import read_samples

EVALUATE = "evaluate net.py:build data --effort quick"


def parse_csv(text):
    return list(csv.DictReader(StringIO(text)))


def test_compare_prints_and_exports(feint):
    feint(f"{EVALUATE} --eps 1/255 --out weak")
    feint(f"{EVALUATE} --eps 8/255 --out [red]")
    out = " ".join(feint("compare weak [red]").out.split())
    assert "[red] Untargeted, Linf budget 8/255 100.0% 0.0% 6 0 0.03125" in out
    assert "5.png 5 robust broken" in out

    _, row = parse_csv(feint("compare weak [red] --format csv --names a,=b").out)
    assert (row["Run"], row["Lost"], row["Robust accuracy count"]) == ("'=b", "6", "0")
    assert float(row["McNemar p"]) == pytest.approx(binomtest(0, 6).pvalue)
    assert r"a\_b\&50\%" in feint("compare weak [red] --format latex --names a_b&50%,c").out
    assert feint("compare weak [red] --format markdown").out.startswith("### Comparison")

    Path("differences.csv").write_text(feint("compare weak [red] --format csv --differences").out)
    feint(f"{EVALUATE} --eps 1/255 --ids differences.csv --first 2 --out two")
    assert [row["name"] for row in read_samples("two")] == ["0.png", "1.png"]
    for line, message in {
        "weak two": "different images",
        "weak": "at least 2 runs",
        "weak weak": "given twice",
        "weak data": "not a run directory",
        "weak [red] --names a": "2 distinct",
        "weak [red] --format xlsx": "xlsx",
    }.items():
        assert message in feint(f"compare {line}", code=2).err


def test_ids_repeat_the_images_of_a_run(feint):
    feint("attack fgsm net.py:build data --eps 8/255 --ids 4,1 --out listed")
    feint(f"{EVALUATE} --eps 1/255 --ids listed --out repeated")
    assert [row["id"] for row in read_samples("repeated")] == ["4", "1"]
    assert "runs differ: 2" in feint("compare listed repeated").out


def test_report_exports_only_the_table_to_stdout(feint):
    Path("data/0.png").write_text("damaged")
    feint(f"{EVALUATE} --eps 1/255 --out run")
    (table,) = json.loads(feint("report run --format json").out)
    values = dict(table["rows"])
    assert values["Robust accuracy, lower endpoint"]["count"] == 5
    assert values["Robust accuracy, upper endpoint (an upper bound)"]["count"] == 6
    assert values["Errors"] == 1
    assert "Not conclusive" in table["note"]

    feint(f"{EVALUATE} --ids 1,2 --out minimal")
    verify = "report minimal --verify --model net.py:build --format csv"
    values = {row["Metric"]: row["Value"] for row in parse_csv(feint(verify).out)}
    assert float(values["Median distance (an upper bound)"]) == pytest.approx(5 / 255, rel=0.05)
    shutil.copy("minimal/originals/1.png", "minimal/originals/2.png")
    assert feint(verify, code=3).out == ""
