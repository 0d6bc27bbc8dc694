"""`convolt compare`."""

from pathlib import Path
from typing import Annotated

import typer

from convolt.tasks.registry import check_stored_task
from convolt.utils.logging import status_logger


def compare_runs(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    out: Annotated[Path, typer.Option(metavar="PAGE.html", help="The page to write.")] = Path(
        "comparison.html"
    ),
) -> None:
    """Compare runs. It prints a table, and writes a page with their learning curves.

    \b
    convolt compare runs/mlp runs/cnn
    """
    from convolt.report import comparison
    from convolt.report.page import validate_page_path
    from convolt.runs import open_run
    from convolt.utils.tables import print_table

    out = validate_page_path(out)
    metadata_by_directory = {
        directory.resolve(): open_run(directory).metadata for directory in runs
    }
    for directory, metadata in metadata_by_directory.items():
        check_stored_task(metadata.task, directory)
    # Only the directory's name goes on the page, because its parents may identify the user.
    names = [directory.name for directory in metadata_by_directory]
    names = [f"{name} ({n})" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
    page = comparison.compare_runs(dict(zip(names, metadata_by_directory.values(), strict=True)))
    print_table(page.table, right_aligned=range(3, len(page.table[0])))
    page.save(out)
    for message in (*page.notes, f"Wrote {out}"):
        status_logger.info(message)
