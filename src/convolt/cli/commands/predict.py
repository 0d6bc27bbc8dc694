"""`convolt predict`."""

from pathlib import Path
from typing import Annotated

import typer

from convolt.cli.options import InputsArgument, RunArgument, TrustOption


def predict_inputs(
    run_directory: RunArgument,
    inputs: InputsArgument,
    out: Annotated[
        Path | None, typer.Option(help="A CSV file; for reconstructed images, a directory.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="K", help="Output the K most probable classes.")] = 1,
    min_confidence: Annotated[
        float, typer.Option(metavar="P", help="Output `unsure` below this probability.")
    ] = 0.0,
    sort_into: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="Copy files into a subdirectory per class."),
    ] = None,
    like: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Fill in a Kaggle sample submission.")
    ] = None,
    trust: TrustOption = False,
) -> None:
    """Write predictions for new inputs as CSV. The exit status is 1 if any is unreadable.

    \b
    convolt predict runs/photos "holiday/*.jpg" --top 3
    convolt predict runs/digits test.csv --like sample_submission.csv --out mine.csv
    """
    from convolt.api.run import load
    from convolt.tasks.base import PredictionOptions

    options = PredictionOptions(
        top=top, min_confidence=min_confidence, sort_into=sort_into, like=like, out=out
    )
    skipped = load(run_directory, trust=trust).write_predictions(inputs, options)
    raise typer.Exit(1 if skipped else 0)
