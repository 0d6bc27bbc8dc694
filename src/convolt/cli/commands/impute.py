"""`convolt impute`."""

from typing import Annotated

import typer

from convolt.cli.options import IgnoreOption, SeedOption, TableArgument, TableOutputOption
from convolt.cli.table_output import check_table_paths, log_table_notes, write_table
from convolt.errors import ConvoltError
from convolt.utils.logging import logger


def impute_table(
    path: TableArgument,
    out: TableOutputOption,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column to predict later: not filled or used."),
    ] = None,
    no_target: Annotated[
        bool, typer.Option("--no-target", help="No column is a target: fill and use them all.")
    ] = False,
    ignore: IgnoreOption = None,
    seed: SeedOption = 0,
) -> None:
    """Impute a table's missing values, and estimate the error.

    \b
    convolt impute penguins.csv --target species --out imputed.csv
    """
    from convolt import data
    from convolt.data.io.csv_editor import edit_table_text
    from convolt.table_tools.imputation import impute_missing_values, infer_targets
    from convolt.utils.tables import print_table
    from convolt.utils.text import format_name_list

    check_table_paths(path, out)
    table = data.read_table(path)
    if target and no_target:
        raise ConvoltError("--target and --no-target exclude each other.")
    targets = [table.resolve_column(name, "--target") for name in target or ()]
    if not targets and not no_target:
        targets = infer_targets(table)
        logger.info(
            f"Excluded as likely targets: {format_name_list(targets) or 'no column'}. If you will "
            "train on another column, give it as --target; to use all columns, give --no-target."
        )
    result = impute_missing_values(table, ignore or (), seed, targets)
    write_table(out, edit_table_text(data.DataFile.from_path(path), table, result.changes))
    log_table_notes(table.notes, result.skipped_columns)
    if not result.scores:
        print("There are no missing values to impute.")
        return
    rows = [["column", "filled", "hidden", "error", "RBM", "mean or mode"]]
    for trial in result.scores:
        metric, format_spec = ("error rate", ".1%") if trial.is_categorical else ("RMSE", ".4g")
        errors = [f"{error:{format_spec}}" for error in (trial.error, trial.baseline_error)]
        counts = [f"{trial.imputed_count:,}", f"{trial.holdout_count:,}"]
        rows.append([trial.column, *counts, metric, *(errors if trial.holdout_count else "--")])
    print_table(rows, right_aligned=(1, 2, 4, 5))
    print("The errors are measured on known values that were hidden in a validation pass.")
