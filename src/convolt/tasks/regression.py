"""Regression of one number from a row of a table or from a sequence."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from convolt.data import Preprocessor, TabularPreprocessor, TargetType
from convolt.data.dataset import Array
from convolt.errors import ConvoltError
from convolt.evaluation.inference import run_model
from convolt.evaluation.kaggle_submission import KaggleSubmission
from convolt.evaluation.metrics import Metrics, compute_regression_metrics
from convolt.evaluation.prediction_writers import OutputBatches, generate_frame_rows, write_csv
from convolt.models.adapters import FeatureScale, wrap_model
from convolt.tasks.base import (
    EvaluationData,
    ModelEvaluation,
    PredictionOptions,
    Task,
    compute_column_importance,
)
from convolt.training.batch_loader import TrainingBatch
from convolt.training.context import TrainingContext, TrainingResult, get_labels
from convolt.training.default_hyperparameters import resolve_hyperparameters
from convolt.training.loop import Objective, find_best_epoch, fit_model


class RegressionTask(Task):
    name = "regress"
    target_type = TargetType.CONTINUOUS
    supported_options = ("like",)

    def train_model(self, context: TrainingContext) -> TrainingResult:
        dataset, targets = context.dataset, get_labels(context.dataset.train)
        mean, std = targets.mean(dtype=np.float64), targets.std(dtype=np.float64) or 1.0
        network = context.build_network(1)
        if (output_shape := network.outputs[0].shape[1:]) != (1,):
            raise ConvoltError(
                f"Regression requires the output shape (1,), not {output_shape}. "
                "End the model with Dense(1)."
            )

        # The network learns standardized targets, so that their scale does not affect Adam.
        def build_batch(
            inputs: Any, rows: NDArray[np.intp], _: np.random.Generator
        ) -> TrainingBatch:
            return inputs, ((targets[rows, None] - mean) / std).astype(np.float32)

        def validate_model(model: keras.Model) -> Metrics:
            if not dataset.validation:
                return {}
            outputs = run_model(model, dataset.validation.inputs)
            standardized = (get_labels(dataset.validation) - mean) / std
            return {"loss": compute_regression_metrics(outputs, standardized)["mse"]}

        hyperparameters = resolve_hyperparameters(context.options, context.model_spec, len(targets))
        objective = Objective(build_batch, keras.losses.mean_squared_error, validate_model)
        stage = context.create_stage("train", hyperparameters)
        history = fit_model(network, dataset.train.inputs, objective, stage)

        # A float32 output cannot represent a large offset, so `decode_outputs` adds it.
        scale = FeatureScale(
            np.array(mean - _get_target_offset(dataset.preprocessor)), np.array(std)
        )
        model = wrap_model(network, dataset.preprocessor.shape, after=[scale.build_inverse_layer()])
        return TrainingResult(model, hyperparameters, history, find_best_epoch(history, objective))

    def evaluate_model(self, context: TrainingContext, result: TrainingResult) -> ModelEvaluation:
        preprocessor, splits, metrics = context.dataset.preprocessor, {}, {}
        for name in context.splits:
            outputs = run_model(result.model, context.get_evaluated_inputs(name))
            split = context.build_predictions(name, self.decode_outputs(outputs, preprocessor))
            splits[name] = split
            metrics[name] = compute_regression_metrics(split.outputs, split.targets)

        def compute_r2(outputs: Array, targets: Array) -> float:
            predictions = self.decode_outputs(outputs, preprocessor)
            return compute_regression_metrics(predictions, targets).get("r2", 0.0)

        importance = compute_column_importance(context, result.model, splits, compute_r2)
        return ModelEvaluation(splits, metrics, importance)

    def compute_metrics(
        self,
        model: keras.Model,
        preprocessor: Preprocessor,
        settings: Mapping[str, Any],
        data: EvaluationData,
    ) -> Metrics:
        samples = data.read_labelled_samples()
        predictions = self.decode_outputs(run_model(model, samples.inputs), preprocessor)
        return compute_regression_metrics(predictions, get_labels(samples))

    def decode_outputs(self, outputs: Array, preprocessor: Preprocessor) -> Array:
        offset = _get_target_offset(preprocessor)
        return outputs.astype(np.float64) + offset if offset else outputs

    def collect_predictions(
        self, batches: OutputBatches, classes: Sequence[str], options: PredictionOptions
    ) -> pd.DataFrame:
        return pd.concat(_generate_frames(batches), ignore_index=True)

    def write_predictions(
        self,
        batches: OutputBatches,
        classes: Sequence[str],
        preprocessor: Preprocessor,
        options: PredictionOptions,
    ) -> None:
        if options.like:
            rows = KaggleSubmission(options.like, classes).generate_rows(batches)
        else:
            rows = generate_frame_rows(_generate_frames(batches))
        write_csv(rows, options.out, options.protected_paths)


TASK = RegressionTask()


def _get_target_offset(preprocessor: Preprocessor) -> float:
    assert isinstance(preprocessor, TabularPreprocessor)
    return preprocessor.target_offset


def _generate_frames(batches: OutputBatches) -> Iterator[pd.DataFrame]:
    for batch, outputs in batches:
        yield pd.DataFrame({"input": batch.names, "value": outputs[:, 0]})
