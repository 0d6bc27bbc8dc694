"""Reconstruction of the input by an autoencoder, a denoising autoencoder or an RBM."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from convolt.data import (
    ArrayLike,
    Preprocessor,
    TablePreprocessor,
    TabularPreprocessor,
    TargetType,
)
from convolt.data.dataset import Array
from convolt.errors import ConvoltError
from convolt.evaluation.inference import run_model
from convolt.evaluation.metrics import Metrics, SplitPredictions
from convolt.evaluation.prediction_writers import (
    OutputBatches,
    generate_vector_rows,
    write_csv,
    write_images,
)
from convolt.evaluation.sampling import sample_row_indices
from convolt.models.adapters import FeatureScale, has_input_scaling, wrap_model
from convolt.models.architectures.autoencoders import build_dense_autoencoder
from convolt.tasks.base import EvaluationData, ModelEvaluation, PredictionOptions, Task
from convolt.training.batch_loader import TrainingBatch
from convolt.training.context import TrainingContext, TrainingResult, get_input_scale
from convolt.training.default_hyperparameters import resolve_hyperparameters
from convolt.training.loop import Objective, find_best_epoch, fit_model
from convolt.training.rbm_training import train_rbm

_DEFAULT_NOISE = 0.3
# Outputs are as large as inputs, so at most this many elements are processed or kept at a time.
_MAX_CHUNK_ELEMENTS = 2048 * 28 * 28


class ReconstructionTask(Task):
    name = "reconstruct"
    target_type = TargetType.NONE
    supported_options = ("latent", "noise")
    model_families = ("autoencoder", "rbm")
    default_model = "autoencoder"

    def train_model(self, context: TrainingContext) -> TrainingResult:
        is_rbm = context.model_spec.family == "rbm"
        return train_rbm(context) if is_rbm else _train_autoencoder(context)

    def evaluate_model(self, context: TrainingContext, result: TrainingResult) -> ModelEvaluation:
        model, preprocessor = result.model, context.dataset.preprocessor
        noise, splits, metrics = result.settings["noise"], {}, {}
        for name, samples in context.splits.items():
            chunks = _iterate_chunks(context.get_evaluated_inputs(name))
            metrics[name] = _compute_error_metrics(model, chunks, preprocessor, noise)
            rows = sample_row_indices(len(samples), _get_chunk_size(samples.inputs))
            clean = samples.inputs[rows]
            inputs = _add_noise(clean, preprocessor, noise, np.random.default_rng(0))
            names = [samples.names[row] for row in rows]
            labels = None if samples.labels is None else samples.labels[rows]
            splits[name] = SplitPredictions(inputs, names, clean, run_model(model, inputs), labels)
        return ModelEvaluation(splits, metrics)

    def compute_metrics(
        self,
        model: keras.Model,
        preprocessor: Preprocessor,
        settings: Mapping[str, Any],
        data: EvaluationData,
    ) -> Metrics:
        return _compute_error_metrics(model, data.iterate_inputs(), preprocessor, settings["noise"])

    def decode_outputs(self, outputs: Array, preprocessor: Preprocessor) -> Array:
        if isinstance(preprocessor, TabularPreprocessor):
            return preprocessor.decode(outputs)
        return outputs

    def collect_predictions(
        self, batches: OutputBatches, classes: Sequence[str], options: PredictionOptions
    ) -> Array:
        return np.concatenate([outputs for _, outputs in batches])

    def write_predictions(
        self,
        batches: OutputBatches,
        classes: Sequence[str],
        preprocessor: Preprocessor,
        options: PredictionOptions,
    ) -> None:
        if preprocessor.kind == "images":
            if options.out is None:
                raise ConvoltError("This run reconstructs images: give their directory as --out.")
            write_images(batches, options.out)
            return
        features = preprocessor.features if isinstance(preprocessor, TablePreprocessor) else ()
        column_names = [name for feature in features for name in feature.encoded_names]
        rows = generate_vector_rows(batches, "value", column_names)
        write_csv(rows, options.out, options.protected_paths)


TASK = ReconstructionTask()


def _train_autoencoder(context: TrainingContext) -> TrainingResult:
    dataset, options, spec = context.dataset, context.options, context.model_spec
    preprocessor = dataset.preprocessor
    noise = options.noise or (_DEFAULT_NOISE if spec.name == "denoiser" else 0.0)
    latent_size = options.latent or _get_default_latent_size(context, noise)
    network = _build_network(context, latent_size)
    std = get_input_scale(preprocessor).std.astype(np.float32)
    clipping = [keras.layers.ReLU(255)] if context.has_images else []
    model = wrap_model(network, preprocessor.shape, after=clipping)

    def build_batch(clean: Any, _: NDArray[np.intp], random: np.random.Generator) -> TrainingBatch:
        return _add_noise(clean, preprocessor, noise, random), clean

    def compute_loss(clean: Any, outputs: Any) -> Any:
        if context.has_images:
            # Overshooting a saturated pixel is no error, because the final model clips its output.
            outputs = ops.where(clean <= 0, ops.maximum(outputs, 0), outputs)
            outputs = ops.where(clean >= 255, ops.minimum(outputs, 255), outputs)
        return keras.losses.mean_squared_error(clean / std, outputs / std)

    def validate_model(_: keras.Model) -> Metrics:
        if not dataset.validation:
            return {}
        chunks = _iterate_chunks(dataset.validation.inputs)
        return {"loss": _compute_error_metrics(model, chunks, preprocessor, noise)["mse"]}

    hyperparameters = resolve_hyperparameters(options, spec, len(dataset.train))
    objective = Objective(build_batch, compute_loss, validate_model)
    stage = context.create_stage("train", hyperparameters)
    history = fit_model(network, dataset.train.inputs, objective, stage)
    best_epoch = find_best_epoch(history, objective)
    settings = {"latent": latent_size, "noise": noise}
    return TrainingResult(model, hyperparameters, history, best_epoch, settings)


def _add_noise(
    clean: Any, preprocessor: Preprocessor, noise: float, random: np.random.Generator
) -> Any:
    """Add Gaussian noise of `noise` times the pixel range, or a column's standard deviation."""
    if not noise:
        return clean
    std = (noise * get_input_scale(preprocessor).std).astype(np.float32)
    values = clean + std * random.standard_normal(clean.shape, np.float32)
    return values.clip(0, 255) if preprocessor.kind == "images" else values


def _compute_error_metrics(
    model: keras.Model, chunks: Iterable[Array], preprocessor: Preprocessor, noise: float
) -> Metrics:
    """The mean squared error, of pixels from 0 to 1 or of standardized columns."""
    random, std = np.random.default_rng(0), get_input_scale(preprocessor).std
    squared_error, element_count = 0.0, 0
    for clean in chunks:
        outputs = run_model(model, _add_noise(clean, preprocessor, noise, random))
        squared_error += float(np.square((outputs - clean) / std).sum())
        element_count += clean.size
    mse = squared_error / element_count
    if preprocessor.kind != "images":
        return {"mse": mse}
    return {"mse": mse, "psnr": -10 * math.log10(max(mse, 1e-12))}


def _get_chunk_size(inputs: ArrayLike) -> int:
    return min(2048, max(16, _MAX_CHUNK_ELEMENTS // math.prod(inputs.shape[1:])))


def _iterate_chunks(inputs: ArrayLike) -> Iterator[Array]:
    size = _get_chunk_size(inputs)
    return (inputs[start : start + size] for start in range(0, len(inputs), size))


def _get_default_latent_size(context: TrainingContext, noise: float) -> int:
    """Half of a row's values is a bottleneck. A denoiser needs none."""
    if context.has_images or noise:
        return 32
    return min(32, max(1, math.prod(context.dataset.preprocessor.shape) // 2))


def _build_network(context: TrainingContext, latent_size: int) -> keras.Model:
    preprocessor, spec = context.dataset.preprocessor, context.model_spec
    shape, scale = preprocessor.shape, get_input_scale(preprocessor)
    if spec.family == "autoencoder" and not context.has_images:
        return _add_scaling(build_dense_autoencoder(shape, latent_size), shape, scale)
    assert spec.build
    model = wrap_model(spec.build(shape, latent_size), shape)
    if not has_input_scaling(model):
        model = _add_scaling(model, shape, scale)
    if model.outputs[0].shape[1:] != shape:
        raise ConvoltError(
            f"To reconstruct inputs of shape {shape}, the model's output must have that shape, "
            f"not {model.outputs[0].shape[1:]}."
        )
    return model


def _add_scaling(model: keras.Model, shape: tuple[int, ...], scale: FeatureScale) -> keras.Model:
    return wrap_model(
        model, shape, [scale.build_standardization_layer()], [scale.build_inverse_layer()]
    )
