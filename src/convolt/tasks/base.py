"""The `Task` protocol: everything that differs between classification, regression and so on.

To add a task, write a module that defines `TASK`, list it in `registry`, and add a report section.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np
from numpy.typing import NDArray

from convolt.data import Preprocessor, Samples, TablePreprocessor, TargetType
from convolt.data.dataset import Array
from convolt.errors import ConvoltError
from convolt.evaluation.metrics import Metrics, SplitPredictions, get_held_out_split
from convolt.evaluation.permutation_importance import compute_permutation_importance
from convolt.evaluation.prediction_writers import OutputBatches
from convolt.training.context import TrainingContext, TrainingResult
from convolt.utils.option_errors import check_option


@dataclass(frozen=True)
class ModelEvaluation:
    """The predictions and metrics of a newly trained model, by split."""

    splits: dict[str, SplitPredictions]
    metrics: dict[str, Metrics]
    importance: dict[str, float] = field(default_factory=dict)  # by column


@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    """The options of `convolt predict`. `Run.predict` takes `top` and `min_confidence`."""

    top: int = 1
    min_confidence: float = 0.0
    sort_into: Path | None = None
    like: Path | None = None
    out: Path | None = None
    protected_paths: Sequence[str | Path] = ()  # which `out` must not overwrite

    def __post_init__(self) -> None:
        check_option("top", self.top, self.top >= 1, "1 or more")
        threshold = self.min_confidence
        check_option("min_confidence", threshold, 0 <= threshold <= 1, "from 0 to 1")
        if self.like and (self.top > 1 or threshold or self.sort_into):
            raise ConvoltError(
                "--like cannot be combined with --top, --min-confidence or --sort-into."
            )

    def get_task_options(self) -> dict[str, object]:
        """The task-specific options. One that was not given has a false value."""
        return {
            "top": self.top > 1,
            "min_confidence": self.min_confidence,
            "sort_into": self.sort_into,
            "like": self.like,
        }


class EvaluationData(Protocol):
    """The argument of `Run.evaluate`, preprocessed. A task calls one of the two methods."""

    def read_labelled_samples(self) -> Samples: ...

    def iterate_inputs(self) -> Iterator[Array]:
        """Batches of inputs, which need no labels."""


class Task(Protocol):
    name: str
    """The value of the `task` option, and of `task` in run.json."""
    target_type: TargetType
    supported_options: tuple[str, ...] = ()
    """The task-specific options of training and prediction that this task accepts."""
    model_families: tuple[str, ...] = ()
    """Requesting a model of one of these families selects this task."""
    default_model: str | None = None
    """Without one, the model is selected from the kind of data."""

    def train_model(self, context: TrainingContext) -> TrainingResult: ...

    def evaluate_model(self, context: TrainingContext, result: TrainingResult) -> ModelEvaluation:
        """Evaluate a newly trained model on every split of its data set."""

    def select_example_rows(self, split: SplitPredictions) -> NDArray[np.intp]:
        """The candidates for the few inputs that a run stores for `inspect`."""
        return np.arange(len(split.names))

    def compute_metrics(
        self,
        model: keras.Model,
        preprocessor: Preprocessor,
        settings: Mapping[str, Any],
        data: EvaluationData,
    ) -> Metrics:
        """Evaluate a stored run on new data. `settings` includes `TrainingResult.settings`."""

    def decode_outputs(self, outputs: Array, preprocessor: Preprocessor) -> Array:
        """Convert the model's outputs to the units of the data."""
        return outputs

    def collect_predictions(
        self, batches: OutputBatches, classes: Sequence[str], options: PredictionOptions
    ) -> Any:
        """The result of `Run.predict`, from decoded outputs."""

    def write_predictions(
        self,
        batches: OutputBatches,
        classes: Sequence[str],
        preprocessor: Preprocessor,
        options: PredictionOptions,
    ) -> None:
        """Write the output of `convolt predict`, from decoded outputs."""


def compute_column_importance(
    context: TrainingContext,
    model: keras.Model,
    splits: dict[str, SplitPredictions],
    metric: Callable[[Array, Array], float],
) -> dict[str, float]:
    """Permutation importance on held-out rows. It is empty unless the data is a table."""
    preprocessor, split = context.dataset.preprocessor, get_held_out_split(splits)
    if not isinstance(preprocessor, TablePreprocessor):
        return {}
    return compute_permutation_importance(
        model, split.inputs, split.targets, preprocessor.column_slices, metric
    )
