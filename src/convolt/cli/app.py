"""The `convolt` application: the command table, process setup and error handling."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from convolt.cli.commands import (
    balance,
    compare,
    demo,
    embed,
    evaluate,
    export,
    impute,
    inspect,
    models,
    predict,
    run,
    train,
)
from convolt.errors import ConvoltError
from convolt.utils.logging import status_logger

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "run": run.run_keras_script,
    "train": train.train_model,
    "evaluate": evaluate.evaluate_run,
    "predict": predict.predict_inputs,
    "embed": embed.embed_inputs,
    "impute": impute.impute_table,
    "balance": balance.balance_table,
    "inspect": inspect.inspect_model,
    "compare": compare.compare_runs,
    "export": export.export_run,
    "models": models.list_models,
}

# All arguments after the script's name belong to the script, including `--help`.
_CONTEXT_SETTINGS = {"run": {"allow_interspersed_args": False}}


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"convolt {version('convolt')}")
        raise typer.Exit


def _configure_application(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train Keras models several times faster on a CPU. For an example, run: convolt demo"""
    # A script needs the same environment as under `python`, and may use another backend.
    if context.invoked_subcommand != "run":
        _prepare_process()


def create_application() -> typer.Typer:
    app = typer.Typer(
        callback=_configure_application,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name, command in COMMANDS.items():
        app.command(name, context_settings=_CONTEXT_SETTINGS.get(name))(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        create_application()(arguments, prog_name="convolt", windows_expand_args=False)
    except (ConvoltError, OSError) as error:
        status_logger.error(f"Error: {error}")
        sys.exit(2)


def _prepare_process() -> None:
    # Keras reads this once, when it is first imported.
    os.environ["KERAS_BACKEND"] = "jax"
    # Keras imports TensorFlow if it is installed. It is unused, but would log a oneDNN notice.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # GPU reductions are otherwise nondeterministic, so neither a seed nor --resume would reproduce
    # a run. The user's flags come last and take precedence. A value without `--` is a file path.
    flags = os.getenv("XLA_FLAGS", "").strip()
    if not flags or flags.startswith("--"):
        os.environ["XLA_FLAGS"] = f"--xla_gpu_deterministic_ops=true {flags}".strip()
    # Garbage collection would spend over a second traversing JAX and Keras, half of it at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
