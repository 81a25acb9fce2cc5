"""Describes plans to people."""

from .report import Decisions, Report
from .summary import build_report

__all__ = ["Decisions", "Report", "build_report"]
