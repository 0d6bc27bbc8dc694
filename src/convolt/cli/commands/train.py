"""`convolt train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from convolt.cli.options import (
    IgnoreOption,
    LabelFromOption,
    OverwriteOption,
    RunOutputOption,
    TargetOption,
    TrustOption,
    create_option,
    get_single_value,
)
from convolt.tasks.registry import TASK_NAMES

if TYPE_CHECKING:
    from convolt.api.run import Run
    from convolt.training.options import TrainingOptions


def train_model(
    data: Annotated[
        str,
        typer.Argument(help="A directory, ZIP, CSV or .npz; or sample, mnist or fashion-mnist."),
    ],
    model: Annotated[
        str | None, create_option("NAME|FILE", "From `convolt models`, or a .keras or .py file.")
    ] = None,
    effort: Annotated[
        str, typer.Option(metavar="quick|normal|best", help="Trades time for accuracy.")
    ] = "normal",
    test: Annotated[
        list[str] | None, create_option("DATA", "Evaluated once, after training.")
    ] = None,
    out: RunOutputOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the same command's interrupted training.")
    ] = False,
    overwrite: OverwriteOption = False,
    epochs: Annotated[int | None, create_option("N", "Passes over the training data.")] = None,
    batch_size: Annotated[int | None, create_option("N", "Samples per training step.")] = None,
    learning_rate: Annotated[float | None, create_option("RATE", "The peak learning rate.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds weights and shuffling.")] = 0,
    validation: Annotated[
        float, typer.Option(metavar="FRACTION", help="The fraction of training data held out.")
    ] = 0.1,
    group: Annotated[
        list[str] | None,
        create_option(
            "REGEX|COLUMN", "Keep each group of files or rows in one split, against data leakage."
        ),
    ] = None,
    label_from: LabelFromOption = None,
    image_size: Annotated[
        str | None, create_option("SIZE|HxW", "Resize images to this size.")
    ] = None,
    augment: Annotated[
        str | None,
        create_option(
            "KINDS",
            "none, or any of shift, turn (rotation), mirror (flip), erase, joined by commas.",
        ),
    ] = None,
    weights: Annotated[
        Path | None, create_option("DIRECTORY", "A backbone's weights, for offline use.")
    ] = None,
    target: TargetOption = None,
    ignore: IgnoreOption = None,
    categorical: Annotated[
        list[str] | None,
        create_option("COLUMN", "Treat a numeric column as categories. Repeatable."),
    ] = None,
    task: Annotated[str | None, create_option("TASK", f"One of {', '.join(TASK_NAMES)}.")] = None,
    latent: Annotated[int | None, create_option("N", "An autoencoder's latent dimension.")] = None,
    noise: Annotated[
        float | None, create_option("S", "A denoiser's noise level; 1 is the full pixel range.")
    ] = None,
    no_images: Annotated[
        bool, typer.Option("--no-images", help="Omit all data samples from the run.")
    ] = False,
    trust: TrustOption = False,
    coordinator: Annotated[
        str | None,
        create_option("HOST:PORT|auto", "The coordinator of a distributed training."),
    ] = None,
    processes: Annotated[
        int | None, create_option("N", "The number of training processes.")
    ] = None,
    rank: Annotated[int | None, create_option("K", "The rank of this process, from 0.")] = None,
) -> None:
    """Train a model and write a run directory. Omitted options are inferred from the data.

    \b
    convolt train photos/
    convolt train fashion-mnist --model cnn-64-64 --epochs 5
    convolt train penguins.csv --target species
    """
    from convolt.training.options import Effort, TrainingOptions, get_single_target

    options = TrainingOptions(
        data,
        model=model,
        test=get_single_value("--test", test),
        out=out,
        resume=resume,
        overwrite=overwrite,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
        validation=validation,
        group=get_single_value("--group", group),
        label_from=label_from,
        image_size=image_size,
        augment=augment,
        weights=weights,
        task=task,
        latent=latent,
        noise=noise,
        trust=trust,
        effort=cast(Effort, effort),
        target=get_single_target(target),
        ignore=tuple(ignore or ()),
        categorical=tuple(categorical or ()),
        images=not no_images,
    )
    if coordinator is None and processes is None and rank is None:
        return _train_and_summarize(options)
    from convolt.cli.process_supervisor import run_distributed_training
    from convolt.training.distributed.cluster_config import ClusterConfig

    run_distributed_training(
        ClusterConfig.from_options(coordinator, processes, rank), _train_and_summarize, options
    )


def _train_and_summarize(options: TrainingOptions) -> None:
    from convolt.api import training

    run = training.run_pipeline(options)
    if not options.quiet:
        print_run_summary(run)


def print_run_summary(run: Run) -> None:
    from convolt.evaluation.metrics import format_metrics
    from convolt.runs.reader import REPORT_FILE

    metadata = run.record
    print(f"{metadata.model}: {metadata.parameters:,} parameters, {metadata.seconds:.0f} s")
    for split, scores in run.metrics.items():
        print(f"{split:<11} {format_metrics(scores)}")
    if top_columns := list(metadata.importance.items())[:5]:
        print(
            "Importance  "
            + ", ".join(f"{column} ({importance:.2f})" for column, importance in top_columns)
        )
    print(f"Saved in    {run.folder}")
    if (report := run.folder / REPORT_FILE).exists():
        print(f"Report      {report}")
