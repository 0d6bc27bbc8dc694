"""The stages of the training pipeline that write the run directory."""

import platform
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from convolt.api.builtin_datasets import get_dataset_name
from convolt.api.planning import TrainingPlan
from convolt.evaluation.metrics import get_held_out_split
from convolt.report.page import Page
from convolt.report.training import render_training_report
from convolt.runs import RunMetadata, reader
from convolt.runs.writer import RunWriter
from convolt.tasks.base import ModelEvaluation, Task
from convolt.training.context import TrainingContext, TrainingResult
from convolt.utils.logging import logger

_MAX_STORED_SAMPLES = 12


def build_metadata(
    plan: TrainingPlan,
    context: TrainingContext,
    result: TrainingResult,
    evaluation: ModelEvaluation,
    request: dict[str, Any],
    seconds: float,
) -> RunMetadata:
    dataset, options, history = context.dataset, context.options, result.history
    settings = {"seed": options.seed, "effort": options.effort, "validation": options.validation}
    libraries = {name: version(name) for name in ("convolt", "keras", "jax", "numpy")}
    return RunMetadata(
        task=plan.task.name,
        model=plan.model_spec.name,
        data=get_dataset_name(options.data),
        preprocessing=dataset.preprocessor.to_json(),
        classes=list(dataset.classes),
        metrics=evaluation.metrics,
        samples={name: len(samples) for name, samples in context.splits.items()},
        parameters=result.model.count_params(),
        # A resumed training has epochs that this process did not time.
        seconds=round(max(seconds, sum(log["seconds"] for log in history)), 2),
        history={name: [log[name] for log in history] for name in history[0]},
        best_epoch=result.best_epoch,
        importance=evaluation.importance,
        notes=[*plan.notes, *dataset.notes, *context.notes],
        settings=settings | result.hyperparameters.to_json() | result.settings,
        request=request,
        versions=libraries | {"python": platform.python_version()},
        skipped=[skipped.to_json() for skipped in dataset.skipped],
    )


def save_run(
    writer: RunWriter,
    task: Task,
    context: TrainingContext,
    result: TrainingResult,
    evaluation: ModelEvaluation,
    metadata: RunMetadata,
) -> None:
    files: dict[str, Callable[[Path], object]] = {
        reader.MODEL_FILE: result.model.save,
        reader.METADATA_FILE: metadata.write_file,
    }
    if context.options.images:
        split = get_held_out_split(evaluation.splits)
        rows = task.select_example_rows(split)[:_MAX_STORED_SAMPLES]
        files[reader.SAMPLES_FILE] = lambda path: np.savez_compressed(
            path, inputs=split.inputs[rows], labels=split.targets[rows]
        )
    if source := find_model_source(context.model_spec.file):
        files[reader.SOURCE_FILE] = lambda path: shutil.copyfile(source, path)
    writer.publish_files(files)


def render_report(
    writer: RunWriter,
    context: TrainingContext,
    result: TrainingResult,
    evaluation: ModelEvaluation,
    metadata: RunMetadata,
) -> None:
    # The report calls the model in ways that training did not. A failure must not lose the run.
    try:
        page = render_training_report(
            metadata,
            result.model,
            evaluation.splits,
            context.options.images,
            context.dataset.duplicates,
            result.galleries,
        )
    except Exception as error:
        logger.warning(f"the run is saved, but has no report: {error!r}")
        return
    Page(page).save(writer.directory / reader.REPORT_FILE)


def find_model_source(model_file: Path | None) -> Path | None:
    """The Python file that defines the model: `model_file`, or the source stored in its run."""
    if model_file is None or model_file.suffix.lower() == ".py":
        return model_file
    source = model_file.with_name(reader.SOURCE_FILE)
    return source if reader.find_run(model_file) and source.is_file() else None
