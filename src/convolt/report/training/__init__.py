"""`report.html`: a trained model's metrics and error analysis."""

from convolt.report.training.page import render_training_report

__all__ = ["render_training_report"]
