"""`convolt balance`."""

from typing import Annotated

import typer

from convolt.cli.options import IgnoreOption, SeedOption, TableArgument, TableOutputOption
from convolt.cli.table_output import check_table_paths, log_table_notes, write_table
from convolt.errors import ConvoltError


def balance_table(
    path: TableArgument,
    target: Annotated[
        list[str], typer.Option(metavar="COLUMN", help="A name, a 1-based index, or last.")
    ],
    out: TableOutputOption,
    ratio: Annotated[
        float,
        typer.Option(metavar="R", help="Oversample each class to this fraction of the largest."),
    ] = 1.0,
    ignore: IgnoreOption = None,
    seed: SeedOption = 0,
) -> None:
    """Oversample a table's minority classes with synthetic rows.

    \b
    convolt balance scans.csv --target finding --out balanced.csv
    """
    from convolt import data
    from convolt.data.io.csv_editor import edit_table_text
    from convolt.data.io.table import SYNTHETIC_COLUMN
    from convolt.table_tools.oversampling import oversample_classes
    from convolt.training.options import get_single_target
    from convolt.utils.tables import print_table

    check_table_paths(path, out)
    source = data.open_data(
        path, target=get_single_target(target), ignore=ignore or (), kind="table"
    )
    if not isinstance(source, data.TableSource) or not source.table or not source.table.dialect:
        raise ConvoltError(f"balance takes a text table of measurements, which {path} is not.")
    table, result = source.table, oversample_classes(source, ratio, seed)
    marker = None if table.find_column(SYNTHETIC_COLUMN) else SYNTHETIC_COLUMN
    real_row_markers = {row: {marker: "0"} for row in range(len(table))} if marker else {}
    write_table(
        out,
        edit_table_text(
            data.DataFile.from_path(path), table, real_row_markers, result.rows, marker
        ),
    )
    log_table_notes(table.notes, result.skipped_columns)
    counts = [
        [name, f"{result.original_counts[name]:,}", f"{added:,}"]
        for name, added in result.added_counts.items()
    ]
    print_table([["class", "rows", "added"], *counts], right_aligned=(1, 2))
