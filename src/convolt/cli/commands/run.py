"""`convolt run`."""

import sys
from typing import Annotated

import typer

from convolt.errors import ConvoltError


def run_keras_script(
    script: Annotated[str, typer.Argument(help="An unmodified Keras script.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to the script.")] = None,
) -> None:
    """Run an unmodified Keras script on Convolt's engine.

    \b
    convolt run train.py --epochs 5
    """
    from convolt.keras_integration import run_script

    try:
        run_script(script, arguments or [])
    except ConvoltError:
        raise
    except Exception as error:
        # As under `python`, the traceback starts at the script, without the launcher's frames.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != script:
            trace = trace.tb_next
        if not (trace or isinstance(error, SyntaxError)):
            raise
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        raise typer.Exit(1) from None
