"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

from convolt.errors import ConvoltError


def create_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory from `train`.")]
IgnoreOption = Annotated[list[str] | None, create_option("COLUMN", "Exclude a column. Repeatable.")]
TrustOption = Annotated[
    bool, typer.Option("--trust", help="Allow a saved model to execute arbitrary code.")
]
# A list, because the parser would otherwise keep the last of several without an error.
TargetOption = Annotated[
    list[str] | None,
    create_option("COLUMN", "The target column: a name, a 1-based index, or last."),
]
LabelFromOption = Annotated[
    str | None, create_option("REGEX", 'Take labels from file names: "^([a-z]+)" for cat.0.jpg.')
]
InputsArgument = Annotated[
    list[str],
    typer.Argument(metavar="INPUT...", help="Files, directories, globs, ZIP archives or tables."),
]
RunOutputOption = Annotated[
    Path | None, create_option("RUN", "The run directory to write. [default: runs/DATA]")
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")]
TableArgument = Annotated[Path, typer.Argument(metavar="TABLE", help="A CSV or other text table.")]
TableOutputOption = Annotated[Path, typer.Option(metavar="FILE", help="The table to write.")]
SeedOption = Annotated[
    int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The random seed.")
]


def get_single_value(flag: str, values: list[str] | None) -> str | None:
    """The value of an option that is declared as a list only to detect repetition."""
    if values and len(values) > 1:
        raise ConvoltError(f"{flag} takes one value, but got {len(values)}: {', '.join(values)}.")
    return values[0] if values else None
