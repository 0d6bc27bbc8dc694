"""`convolt.train`: the pipeline from data to a finished run directory."""

import functools
import hashlib
import inspect
import time
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path

import keras

from convolt import keras_integration
from convolt.api.builtin_datasets import get_dataset_name
from convolt.api.planning import inspect_data, load_dataset, plan_training
from convolt.api.run import Run, load
from convolt.api.run_artifacts import build_metadata, find_model_source, render_report, save_run
from convolt.data import Dataset
from convolt.models.keras_config import use_default_config
from convolt.runs.writer import acquire_run_directory, check_output_directory, check_same_request
from convolt.tasks.base import Task
from convolt.training.context import TrainingContext, TrainingResult
from convolt.training.distributed import collectives
from convolt.training.loop import DivergedError
from convolt.training.model_selection import ModelSpec
from convolt.training.options import TrainingOptions
from convolt.utils.progress import ProgressReporter


def _adopt_signature[**Parameters](
    create_options: Callable[Parameters, TrainingOptions],
) -> Callable[[Callable[[TrainingOptions], Run]], Callable[Parameters, Run]]:
    """Give a function of one options object the parameters of that object's constructor."""

    def decorate(function: Callable[[TrainingOptions], Run]) -> Callable[Parameters, Run]:
        @functools.wraps(function)
        def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Run:
            return function(create_options(*args, **kwargs))

        signature = inspect.signature(create_options, annotation_format=Format.FORWARDREF)
        vars(wrapper)["__signature__"] = signature.replace(return_annotation=Run)
        return wrapper

    return decorate


@_adopt_signature(TrainingOptions)
def train(options: TrainingOptions) -> Run:
    """Train a model on `data` and store it as a run, as `convolt train` does.

    `data` and `test` are paths, names such as "sample", `(inputs, labels)` arrays or data frames.
    The keyword arguments are the command's options. `model` may also be a Keras model, which is
    trained in place. `images=False` keeps samples of the data out of the run.
    """
    return run_pipeline(options)


@use_default_config()
def run_pipeline(options: TrainingOptions) -> Run:
    keras_integration.enable_by_default()
    start_time, progress = time.perf_counter(), ProgressReporter(options.quiet)
    check_output_directory(options.out, options.resume, options.overwrite)
    plan = plan_training(inspect_data(options), options)
    dataset = load_dataset(plan, options, progress)

    task, spec = plan.task, plan.model_spec
    request = options.to_json() | {"fingerprint": _compute_fingerprint(dataset, spec)}
    default_request = TrainingOptions(None).to_json()
    collectives.check_requests_match(request)
    name = Path(get_dataset_name(options.data)).stem
    # Created only after the data is read, because it may be inside the data directory.
    with acquire_run_directory(options.out, name, options.resume, options.overwrite) as writer:
        if writer.is_finished:
            run = load(writer.directory, trust=options.trust)
            check_same_request(run.record.request, request, default_request)
            progress.log_info("The training had finished already.")
            return run

        writer.check_source(find_model_source(spec.file))
        with writer.open_checkpoints(request, options.resume, default_request):
            context = TrainingContext(dataset, spec, options, writer.checkpoint_directory, progress)
            try:
                result = train_model(task, context)
                evaluation = task.evaluate_model(context, result)
            except DivergedError:
                writer.discard_checkpoints()
                raise
            except KeyboardInterrupt, OSError:
                progress.log_info(
                    "Stopped. To continue from the last checkpoint, repeat with --resume."
                )
                raise
            seconds = time.perf_counter() - start_time
            metadata = build_metadata(plan, context, result, evaluation, request, seconds)
            save_run(writer, task, context, result, evaluation, metadata)
            render_report(writer, context, result, evaluation, metadata)
    return Run(writer.directory, metadata, options.trust or spec.file is not None, result.model)


def train_model(task: Task, context: TrainingContext) -> TrainingResult:
    counts = ", ".join(f"{len(samples):,} {name}" for name, samples in context.splits.items())
    shape = "x".join(map(str, context.dataset.preprocessor.shape))
    name = context.model_spec.name
    context.progress.log_info(f"Training {name} on inputs of shape {shape}: {counts}.")
    keras.utils.set_random_seed(context.options.seed)
    return task.train_model(context)


def _compute_fingerprint(dataset: Dataset, model_spec: ModelSpec) -> str:
    model_bytes = model_spec.file.read_bytes() if model_spec.file else b""
    return hashlib.sha256(dataset.fingerprint.encode() + model_bytes).hexdigest()
