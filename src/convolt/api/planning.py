"""The stages of the training pipeline that precede training: inspect, plan and load."""

from dataclasses import dataclass

from convolt.api.builtin_datasets import fetch_builtin_dataset
from convolt.api.skipped_inputs import log_skipped_inputs
from convolt.data import Dataset, DataSource, open_data
from convolt.tasks.base import Task
from convolt.tasks.registry import check_task_options, find_requested_task, get_default_task
from convolt.training.model_selection import (
    ModelSpec,
    get_builtin_spec,
    get_requested_model_spec,
    resolve_model_spec,
)
from convolt.training.options import TrainingOptions
from convolt.utils.progress import ProgressReporter


@dataclass(frozen=True)
class DataInspection:
    """The undecoded data, and the model and task that the options request, if any."""

    source: DataSource
    requested_model: ModelSpec | None
    requested_task: Task | None


@dataclass(frozen=True)
class TrainingPlan:
    source: DataSource
    task: Task
    model_spec: ModelSpec
    notes: tuple[str, ...]  # for run.json


def inspect_data(options: TrainingOptions) -> DataInspection:
    """Open the data. A requested model or task determines how it is interpreted."""
    model = get_requested_model_spec(options)
    family = model.family if model else None
    task = find_requested_task(options.task, family)
    data, class_names = fetch_builtin_dataset(options.data)
    source = open_data(
        data,
        test=fetch_builtin_dataset(options.test)[0],
        target=options.target,
        label_from=options.label_from,
        ignore=options.ignore,
        categorical=options.categorical,
        kind="series" if family == "recurrent" else None,
        target_type=task.target_type if task else None,
        class_names=class_names,
    )
    return DataInspection(source, model, task)


def plan_training(inspection: DataInspection, options: TrainingOptions) -> TrainingPlan:
    """Decide the task and the model."""
    source, model = inspection.source, inspection.requested_model
    task = inspection.requested_task or get_default_task(source.target_type)
    check_task_options(task, {"latent": options.latent, "noise": options.noise})
    if model is None and task.default_model:
        model = get_builtin_spec(task.default_model, options.effort)
    model, note = resolve_model_spec(model, source, options)
    return TrainingPlan(source, task, model, (note,) if note else ())


def load_dataset(
    plan: TrainingPlan, options: TrainingOptions, progress: ProgressReporter
) -> Dataset:
    """Decode and split the data. Print the notes of the plan and of the data set."""
    for note in plan.notes:
        progress.log_info(note)
    with progress.show_bar("Reading") as update_progress:
        dataset = plan.source.load(
            validation=options.validation,
            group=options.group,
            size=plan.model_spec.image_size,
            channels=plan.model_spec.channels,
            progress=update_progress,
        )
    log_skipped_inputs(dataset.skipped)
    for note in dataset.notes:
        progress.log_info(note)
    return dataset
