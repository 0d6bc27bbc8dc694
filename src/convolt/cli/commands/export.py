"""`convolt export`."""

from pathlib import Path
from typing import Annotated

import typer

from convolt.cli.options import RunArgument, TrustOption
from convolt.tasks.registry import check_stored_task


def export_run(
    run_directory: RunArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The file to write.")],
    trust: TrustOption = False,
) -> None:
    """Export a run's model to ONNX. It is verified in ONNX Runtime first.

    \b
    convolt export runs/photos photos.onnx
    """
    from convolt.runs import open_run
    from convolt.runs.onnx_export import export_onnx

    run = open_run(run_directory, trust)
    check_stored_task(run.metadata.task, run_directory)
    difference = export_onnx(run, file)
    print(f"Wrote {file}. In ONNX Runtime it matches the Keras model to {difference:.0e}.")
