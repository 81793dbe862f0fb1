"""Each export is read back by an independent parser or compiler."""

import csv
import json
import math
import shutil
import subprocess
import sys
from io import StringIO

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from scipy.stats import binomtest

from feint import FeintError
from feint.evaluation.report import Rate
from feint.report import Table, export_tables

NAMES = [
    "a_b & 50%",
    "[best] $x^2$ #1 {y} ~z",
    "*starred* _a_ __b__ `c` ~~d~~",
    r"C:\input{x}\\",
    "<b>a|b</b> &amp; [link](x)",
    'naïve, "quoted" --flag',
]
RATES = Table(
    "Accuracy",
    "A note.",
    ["Model", "Robust", "Distance"],
    [["a", Rate(3, 10), 0.123456789], ["b", Rate(0, 0), math.inf], ["c", None, math.nan]],
)
INTERVAL = tuple(binomtest(3, 10).proportion_ci())


def create_name_table(text: str) -> Table:
    return Table(text, text, [text, NAMES[1]], [[name, Rate(1, 4)] for name in NAMES])


def test_csv_and_dataframe_have_numeric_rate_columns():
    frame = pd.read_csv(StringIO(RATES.export("csv")))
    pd.testing.assert_frame_equal(frame, RATES.to_dataframe())
    assert list(frame.columns[1:6]) == [
        f"Robust{suffix}" for suffix in ("", " count", " total", " CI low", " CI high")
    ]
    assert frame.iloc[0, 1:].tolist() == pytest.approx([0.3, 3, 10, *INTERVAL, 0.123456789])
    assert frame["Robust"].isna().tolist() == [False, True, True]


def test_csv_escapes_formulas_and_control_characters():
    table = Table("", "", ["=name", "x"], [["=1+1", -2], ["a\x1b[2J\n", 0], [NAMES[-1], 1]])
    assert list(csv.reader(StringIO(table.export("csv")))) == [
        ["'=name", "x"],
        ["'=1+1", "-2"],
        [r"a\x1b[2J\n", "0"],
        [NAMES[-1], "1"],
    ]


def test_csv_of_several_tables_has_their_titles():
    sections = export_tables([RATES, create_name_table("Names")], "csv").split("\n\n")
    assert [section.partition("\n")[0] for section in sections] == ["Accuracy", "Names"]


def test_json_is_strict_and_unrounded():
    (table,) = json.loads(RATES.export("json"), parse_constant=pytest.fail)
    assert (table["title"], table["note"]) == ("Accuracy", "A note.")
    interval = pytest.approx(INTERVAL)
    assert table["rows"] == [
        ["a", {"count": 3, "total": 10, "fraction": 0.3, "interval": interval}, 0.123456789],
        ["b", {"count": 0, "total": 0, "fraction": None, "interval": None}, None],
        ["c", None, None],
    ]


@pytest.mark.parametrize("text", [*NAMES, "1. first", "- item", "---", "# heading", "> quote"])
def test_markdown_renders_names_literally(text):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    page = BeautifulSoup(parser.render(create_name_table(text).export("markdown")), "html.parser")
    assert [element.name for element in page.find_all(recursive=False)] == ["h3", "table", "p"]
    assert page.h3.text == page.p.text == page.th.text == text
    assert [row.td.text for row in page.select("tbody tr")] == NAMES


def test_latex_has_rates_intervals_and_totals():
    source = RATES.export("latex")
    assert r"a & 30.0\% & 0.1235 \\" in source
    assert "[6.7, 65.2]" in source
    assert "over 10 images" in source
    mixed = Table("", "", ["Model", "Rate"], [["a", Rate(1, 2)], [NAMES[0], Rate(1, 4)]])
    assert r"a\_b \& 50\% & 25.0\% (1/4)" in mixed.export("latex")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_fits_the_page(tmp_path):
    tables = [
        RATES,
        *map(create_name_table, NAMES),
        Table("Text\n\nonly", "", ["[a]"], [[name] for name in NAMES[1:]]),
        Table("Wide", "", ["Robust accuracy"] * 12, [[Rate(1, 2)] * 12]),
        Table("Empty", "", ["Image"], []),
    ]
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        f"\n{export_tables(tables, 'latex')}\\end{{document}}",
        encoding="utf-8",
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert process.returncode == 0, process.stdout.decode(errors="replace")
    assert b"Overfull" not in process.stdout


def test_unknown_format_is_rejected():
    with pytest.raises(FeintError, match=r"format must be one of 'csv'.*not 'xlsx'"):
        RATES.export("xlsx")


def test_missing_pandas_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(FeintError, match="pandas extra"):
        RATES.to_dataframe()
