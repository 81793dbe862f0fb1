"""HTML reports of runs and studies, and human annotation of adversarial examples."""

from feint.report.annotation import Judgement, export_sheet, read_judgement
from feint.report.export import export_tables
from feint.report.metric_table import build_metric_table
from feint.report.pages import write_page, write_study_page
from feint.report.tables import BoxPlot, Table

__all__ = [
    "BoxPlot",
    "Judgement",
    "Table",
    "build_metric_table",
    "export_sheet",
    "export_tables",
    "read_judgement",
    "write_page",
    "write_study_page",
]
