"""The formats that print to standard output. Each is a module with `render(report)`."""

import importlib

from .report import Report

FORMATS = {"markdown": "markdown", "csv": "csv_table", "junit": "junit", "prometheus": "prometheus"}


def render(name: str, report: Report) -> str:
    text: str = importlib.import_module(f".{FORMATS[name]}", __package__).render(report)
    return text
