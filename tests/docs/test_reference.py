"""The reference pages and the manual's tables of defaults agree with the code."""

import re
from typing import get_args

import pytest

import convolt
from convolt.training.default_hyperparameters import get_default_hyperparameters
from convolt.training.options import Effort
from scripts.generate_reference import DOCS_DIRECTORY, PAGE_BUILDERS


def read_page(name):
    return (DOCS_DIRECTORY / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PAGE_BUILDERS)
def test_reference_page_matches_generated_text(name):
    assert read_page(name) == PAGE_BUILDERS[name](), "Run: python scripts/generate_reference.py"


def test_api_page_lists_every_public_name():
    assert set(re.findall(r"(?m)^## `convolt\.(\w+)`", read_page("api.md"))) == set(dir(convolt))


@pytest.mark.parametrize(
    ("row_label", "family", "model_name"),
    [
        ("`cnn`", "modern", "cnn"),
        ("A backbone's head", "backbone", "mobilenet-v3"),
        ("`dense`", "table", "dense"),
        ("`lstm`, `gru`", "recurrent", "gru"),
        ("`rnn`", "recurrent", "rnn"),
        ("`autoencoder`, `denoiser`", "autoencoder", "autoencoder"),
        ("A custom model", "custom", "mine.py"),
    ],
)
def test_hyperparameter_table_matches_defaults(row_label, family, model_name):
    def list_defaults(row_count):
        return [
            get_default_hyperparameters(family, model_name, effort, row_count)
            for effort in get_args(Effort)
        ]

    row = re.search(rf"(?m)^\| {row_label} \| (\d.*) \|$", read_page("models.md"))[1]
    budgets, max_epochs, learning_rate = row.split(" | ")
    assert max_epochs == ", ".join(str(defaults.epochs) for defaults in list_defaults(1))
    assert float(learning_rate) == list_defaults(1)[0].learning_rate
    for level, thousands in enumerate(budgets.split(", ")):
        # A tenth of the budget trains for 10 epochs, which no maximum is below.
        assert list_defaults(int(thousands.replace(",", "")) * 100)[level].epochs == 10
