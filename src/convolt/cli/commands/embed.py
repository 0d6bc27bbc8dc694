"""`convolt embed`."""

from pathlib import Path
from typing import Annotated

import typer

from convolt.cli.options import InputsArgument, RunArgument, TrustOption


def embed_inputs(
    run_directory: RunArgument,
    inputs: InputsArgument,
    out: Annotated[Path | None, typer.Option(help="The CSV file to write.")] = None,
    trust: TrustOption = False,
) -> None:
    """Write each input's embedding as CSV. It is the latent code, or the last hidden layer.

    \b
    convolt embed runs/photos photos/ --out codes.csv
    """
    from convolt.api.run import load

    skipped = load(run_directory, trust=trust).write_embeddings(inputs, out)
    raise typer.Exit(1 if skipped else 0)
