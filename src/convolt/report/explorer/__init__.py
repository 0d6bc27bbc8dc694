"""The layer explorer: one input traced through any Keras model."""

from convolt.report.explorer.page import ExplorerPage, inspect

__all__ = ["ExplorerPage", "inspect"]
