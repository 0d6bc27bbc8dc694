"""Builds a `Dataset` from a table or from series."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from convolt.data import splitting
from convolt.data.dataset import (
    Array,
    Dataset,
    ProgressCallback,
    Samples,
    SkippedInput,
    TargetType,
    compute_fingerprint,
)
from convolt.data.io.number_parsing import is_number
from convolt.data.io.table import SYNTHETIC_COLUMN, Table, normalize_column_name
from convolt.data.raw_dataset import RawDataset, RawSplit, find_label_column, list_classes
from convolt.data.tabular.categories import is_code_column
from convolt.data.tabular.feature_selection import (
    IDENTIFIER_REASONS,
    Feature,
    describe_unit_columns,
    find_synthetic_rows,
    select_feature_columns,
)
from convolt.data.tabular.input_drift import DriftCounter, measure_range
from convolt.data.tabular.numeric_transform import (
    NumericTransform,
    choose_offset,
    find_missing_value_codes,
    find_nine_runs,
)
from convolt.data.tabular.preprocessing import (
    SeriesPreprocessor,
    TablePreprocessor,
    TabularPreprocessor,
    as_table,
)
from convolt.data.tabular.repeated_rows import (
    find_natural_repeats,
    get_frequent_threshold,
    remove_leaked_rows,
)
from convolt.data.tabular.target_checks import describe_multi_label_target, describe_one_hot_target
from convolt.data.tabular.targets import (
    build_samples,
    encode_evaluation_rows,
    get_tabular_inputs,
    has_target,
    list_skipped_rows,
    mask_sentinels,
    read_targets,
)
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

# Oversampling is not fitted to the rows that a validation fraction up to this one holds out.
OVERSAMPLING_HOLDOUT_FRACTION = 0.2
_MAX_NUMERIC_CLASS_COUNT = 20
_CLASS_COLUMN_NAMES = ("label", "labels", "class")
# Each oversampling pass appends one block of rows to a class.
_MAX_OVERSAMPLING_PASSES = 2


class TabularSource:
    """Target handling and row-wise splitting for tables and series."""

    kind: ClassVar[str]

    def __init__(
        self,
        raw: RawDataset,
        *,
        target: str | None,
        target_type: TargetType | None,
        ignore: Sequence[str],
        categorical: Sequence[str],
        class_names: Sequence[str] | None,
        is_test_required: bool,
    ) -> None:
        self._splits, self._skipped, self._notes = dict(raw.splits), raw.skipped, list(raw.notes)
        self._train = train = self._splits.pop("train")
        self._labelled, self._class_names = target_type is not TargetType.NONE, class_names
        self._is_target_type_explicit = target_type is not None
        self.sample_count = len(train)
        self.table = table = self._get_table(train)
        self.target: str | None = None
        self.columns: list[str] = []
        self._categorical: set[str] = set()
        self.synthetic = np.zeros(self.sample_count, bool)
        if table is not None:
            if train.labels is None:
                self.target = find_label_column(table, target) or self._get_default_target()
            marker, self.synthetic = find_synthetic_rows(table, self.target)
            self._header = tuple(name for name in table.columns if name != marker)
            ignored = [table.resolve_column(name, "--ignore") for name in ignore]
            self._categorical = {
                table.resolve_column(column, "--categorical") for column in categorical
            }
            dropped = {self.target, marker, *ignored}
            self.columns = [name for name in table.columns if name not in dropped]
        if categorical and self.kind == "series" and self._categorical != {self.target}:
            raise ConvoltError("--categorical is for the columns of a table, not for series.")
        if self._labelled and train.labels is None and self.target is None:
            columns = format_name_list(table.columns, 20) if table else "none: pass (x, y)"
            raise ConvoltError(f"Select the target column with --target. The columns: {columns}.")
        self.target_type = target_type or self._infer_target_type()
        # Unsupervised training still reads any labels, for the report.
        self._label_type = self.target_type if self._labelled else self._infer_target_type()
        self._labels, self._target_sentinels = self._read_labels()
        self.classes: tuple[str, ...] = ()
        if self._labels is not None and self._label_type is TargetType.CATEGORICAL:
            self.classes = list_classes(self._labels[has_target(self._labels)], class_names)
        if self._labelled and not is_test_required and self._has_unlabelled_test():
            del self._splits["test"]
            self._notes.append("The test rows have no target, so they are not evaluated.")

    def load(
        self,
        validation: float = 0.1,
        group: str | None = None,
        size: tuple[int, int] | None = None,
        channels: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Dataset:
        """Encode the rows and hold out the fraction `validation`. `group` names a column."""
        notes, classes, labels = list(self._notes), self.classes, self._labels
        if self.target_type is TargetType.CATEGORICAL:
            self._check_single_label(notes)
        fraction = 0 if "validation" in self._splits else validation
        if has_synthetic := bool(self.synthetic.any()):
            if fraction:
                self._check_oversampling_split(group)
            fraction = min(fraction, OVERSAMPLING_HOLDOUT_FRACTION)
            notes.append(
                f"{self.synthetic.sum():,} synthetic rows are for training only, and validation "
                f"is at most {OVERSAMPLING_HOLDOUT_FRACTION:.0%} of the real rows."
            )
        if labels is not None:
            description = f"{len(classes)} classes" if classes else "continuous"
            notes.append(f"{self.target or 'y'}: the target, {description}")
        is_usable = np.ones(self.sample_count, bool) if labels is None else has_target(labels)
        is_validation = self.select_validation_rows(fraction, group)
        fit_rows = np.flatnonzero(is_usable & ~is_validation & ~self.synthetic)
        targets = labels if self.target_type is TargetType.CONTINUOUS else None
        preprocessor = self._fit_preprocessor(fit_rows, notes, targets)
        if targets is not None:
            offset, sentinels = choose_offset(targets[fit_rows]), self._target_sentinels
            preprocessor = replace(preprocessor, target_offset=offset, target_sentinels=sentinels)
            if offset:
                notes.append(f"The model outputs the target minus its offset, {offset:.15g}.")
            notes += [f"A target of {value:.15g} is a sentinel for missing." for value in sentinels]
            notes += [
                f"A target of {value:.15g} is far from all others, and is used as a measurement. "
                "If it means missing, empty those cells."
                for value in find_nine_runs(targets[is_usable])
            ]
        inputs = preprocessor.encode(self.table or get_tabular_inputs(self._train))
        preprocessor = preprocessor.fit_statistics(inputs[fit_rows])

        encoded = RawSplit(inputs, labels, self._train.names)
        skipped = [*self._skipped, *list_skipped_rows(encoded, ~is_usable, "no target")]
        splits = {
            name: build_samples(encoded.select_rows(np.flatnonzero(mask)), classes)
            for name, mask in (("train", is_usable & ~is_validation), ("validation", is_validation))
            if mask.any()
        }
        for name, split in sorted(self._splits.items()):
            splits[name], rows = encode_evaluation_rows(
                split, preprocessor, classes, self._labelled
            )
            skipped += [SkippedInput(f"{name} {row.path}", row.reason) for row in rows]
            drift = DriftCounter()
            drift.add_inputs(get_tabular_inputs(split), preprocessor)
            notes += [f"In the {name} rows: {message}" for message in drift.get_messages()]
        for name in ("test", "validation"):
            if name in self._splits and name in splits:
                splits = remove_leaked_rows(splits, name, preprocessor, has_synthetic, notes)
        return Dataset(
            splits["train"],
            splits.get("validation"),
            splits.get("test"),
            classes,
            preprocessor,
            _compute_fingerprint(list(splits.values()), preprocessor, classes),
            skipped=tuple(skipped),
            notes=tuple(notes),
        )

    def select_validation_rows(self, fraction: float, group: str | None = None) -> Array:
        """A mask of real, labelled rows. Duplicates and members of a `group` stay together."""
        labels = self._labels
        rows = np.flatnonzero(~self.synthetic & (True if labels is None else has_target(labels)))
        if not len(rows):
            raise ConvoltError("No row has a value for the target.")
        strata = np.zeros(len(rows), int)
        if self.target_type is TargetType.CATEGORICAL and labels is not None:
            strata, is_numeric = labels[rows], all(map(is_number, self.classes))
            advice = " For a continuous target, give --task regress." * is_numeric
            splitting.check_classes(strata, "row", advice)
        # Duplicates are compared in a provisional encoding: the final one depends on the split.
        preprocessor = self._fit_preprocessor(rows, [])
        inputs = preprocessor.encode(self.table or get_tabular_inputs(self._train))
        links = splitting.link_equal_keys(inputs[row].tobytes() for row in rows)
        repeat_counts = np.bincount(links[:, 0], minlength=1)[links[:, 0]]
        if (is_frequent := repeat_counts > get_frequent_threshold(len(rows))).any():
            # A frequent case belongs in both splits, but an oversampled record does not.
            group_ids = splitting.find_connected_components(len(rows), links)
            is_natural = find_natural_repeats(inputs[rows], group_ids, preprocessor)
            links = links[~(is_frequent & is_natural[links[:, 0]])]
        if group:
            if self.table is None:
                raise ConvoltError("--group needs file names, or a column of a table.")
            keys = self.table.get_text(self.table.resolve_column(group, "--group"))[rows]
            links = np.concatenate([links, splitting.link_equal_keys(key or None for key in keys)])
        clusters = splitting.find_connected_components(len(rows), links)
        positions = splitting.compute_row_positions(strata)
        mask = np.zeros(self.sample_count, bool)
        mask[rows] = splitting.select_validation_samples(positions, strata, clusters, fraction)
        return mask

    def _has_unlabelled_test(self) -> bool:
        """Kaggle's `test.csv` is in the directory of `train.csv`, but has no target."""
        test = self._splits.get("test")
        if test is None or test.labels is not None:
            return False
        if not (isinstance(test.inputs, Table) and self.table and self.target):
            return True
        if self.table.has_header:
            return not test.inputs.find_column(self.target)
        return len(test.inputs.columns) != len(self.table.columns)

    def _read_labels(self) -> tuple[Array | None, tuple[float, ...]]:
        """Class names ("" if missing) or numbers (NaN if missing), and the masked sentinels."""
        if self._label_type is TargetType.NONE:
            return None, ()
        is_continuous = self._label_type is TargetType.CONTINUOUS
        labels = read_targets(self._train, self.table, self.target, is_continuous)
        if not is_continuous:
            return labels, ()
        sentinels = find_missing_value_codes(labels[has_target(labels)])
        return mask_sentinels(labels, sentinels), sentinels

    def _check_single_label(self, notes: list[str]) -> None:
        """The detection is a heuristic, so an explicit target type reduces it to a note."""
        problem = describe_multi_label_target(self.classes, self.target or "y")
        if not problem and self.table is not None and self.target is not None:
            rows = np.flatnonzero(~self.synthetic & ~self.table.get_missing_mask(self.target))
            problem = describe_one_hot_target(self.table, self.target, self.columns, rows)
        if problem and not self._is_target_type_explicit:
            raise ConvoltError(f"{problem} To train on the data as it is, give --task classify.")
        if problem:
            notes.append(problem)

    def _check_oversampling_split(self, group: str | None) -> None:
        """Any split but the one that oversampling used leaks validation rows into training."""
        labels = self._labels if self.classes else None
        order = slice(None) if labels is None else np.argsort(labels, kind="stable")
        block_count = np.count_nonzero(np.diff(self.synthetic[order].astype(int)) == 1)
        if group:
            cause = "--group"
        elif self._label_type is TargetType.CONTINUOUS:
            cause = "a regression"
        elif block_count > _MAX_OVERSAMPLING_PASSES * max(1, len(self.classes)):
            cause = "rows that have been shuffled or sorted"
        else:
            return
        raise ConvoltError(
            f"With {cause}, validation would contain rows that the synthetic rows were generated "
            "from (data leakage). Train on the table as `balance` wrote it, or give --validation 0 "
            f"and --test. If the column {SYNTHETIC_COLUMN!r} is your own, rename it."
        )

    def _infer_target_type(self) -> TargetType:
        """Continuous if the target has fractions or many distinct numbers."""
        if self.table is not None and self.target is not None:
            is_code = self.target in self._categorical or is_code_column(self.table, self.target)
            is_numeric = self.table.is_numeric(self.target) and not is_code
        elif self._train.labels is not None:
            is_numeric = self._train.labels.dtype.kind in "iuf"
        else:
            return TargetType.NONE
        if not is_numeric:
            return TargetType.CATEGORICAL
        values = read_targets(self._train, self.table, self.target, True)
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        is_discrete = len(distinct) <= min(_MAX_NUMERIC_CLASS_COUNT, len(values) / 2)
        # Series are usually classified, so they may have many classes, as may a `label` column.
        if self.kind == "series" or normalize_column_name(self.target or "") in _CLASS_COLUMN_NAMES:
            is_discrete = is_discrete or bool((counts > 1).all())
        if len(distinct) <= 2 or (is_discrete and (distinct == np.rint(distinct)).all()):
            return TargetType.CATEGORICAL
        return TargetType.CONTINUOUS

    def _get_table(self, split: RawSplit) -> Table | None:
        return split.inputs if isinstance(split.inputs, Table) else None

    def _get_default_target(self) -> str | None:
        return None

    def _fit_preprocessor(
        self, rows: Array, notes: list[str], targets: Array | None = None
    ) -> TabularPreprocessor:
        """Fitted to `rows`. `targets` are those of all rows, for a regression."""
        raise NotImplementedError


class TableSource(TabularSource):
    kind: ClassVar[str] = "table"

    def _get_table(self, split: RawSplit) -> Table:
        return as_table(get_tabular_inputs(split))

    def _fit_preprocessor(
        self, rows: Array, notes: list[str], targets: Array | None = None
    ) -> TablePreprocessor:
        table = self.table
        assert table is not None
        real_rows = np.flatnonzero(~self.synthetic)
        names, reasons = select_feature_columns(table, self.columns, real_rows, self._categorical)
        if targets is not None:
            real_rows = real_rows[has_target(targets[real_rows])]
        features: list[Feature] = []
        ranges: list[tuple[float, float] | None] = []
        for name in names:
            is_code = name in self._categorical or is_code_column(table, name)
            if is_code or not table.is_numeric(name):
                features.append(Feature.fit_categorical(table, name, rows, is_code))
                ranges.append(None)
            else:
                features.append(Feature.fit_numeric(table, name, rows, real_rows, targets))
                values = table.get_numbers(name)[real_rows]
                ranges.append(measure_range(values[~np.isin(values, features[-1].sentinels)]))
        notes += [
            feature.describe(table.get_missing_mask(feature.name).sum()) for feature in features
        ]
        notes += [f"{name}: excluded, because {reason}" for name, reason in reasons.items()]
        notes += describe_unit_columns(table, self.columns)
        return TablePreprocessor(
            header=self._header, target=self.target, features=tuple(features), ranges=tuple(ranges)
        )


class SeriesSource(TabularSource):
    kind: ClassVar[str] = "series"

    def _get_default_target(self) -> str | None:
        """The UCR archive format has no header, and the label in the first column."""
        table = self.table
        return table.columns[0] if table and self._labelled and not table.has_header else None

    def _fit_preprocessor(
        self, rows: Array, notes: list[str], targets: Array | None = None
    ) -> SeriesPreprocessor:
        preprocessor = self._select_steps(rows, notes)
        series = preprocessor.read_series(self.table or get_tabular_inputs(self._train))
        is_real = ~self.synthetic & (True if targets is None else has_target(targets))
        transforms, ranges = [], []
        for channel in range(preprocessor.channels):
            values = series[is_real, :, channel].astype(np.float64)
            is_finite = np.isfinite(values)
            repeated = None if targets is None else targets[is_real].repeat(is_finite.sum(axis=1))
            transforms.append(transform := NumericTransform.fit(values[is_finite], repeated))
            ranges.append(measure_range(values))
            if transform:
                notes.append(f"Channel {channel + 1}: {transform.describe()}")
        stored_transforms = tuple(transforms) if any(transforms) else ()
        return replace(preprocessor, transforms=stored_transforms, ranges=tuple(ranges))

    def _select_steps(self, rows: Array, notes: list[str]) -> SeriesPreprocessor:
        if self.table is None:
            values = get_tabular_inputs(self._train)
            assert isinstance(values, np.ndarray)
            channels = values.shape[2] if values.ndim > 2 else 1
            return SeriesPreprocessor(steps=values.shape[1], channels=channels)
        _, reasons = select_feature_columns(self.table, self.columns, rows)
        steps = [name for name in self.columns if self.table.is_numeric(name)]
        steps = [name for name in steps if reasons.get(name) not in IDENTIFIER_REASONS]
        if len(steps) < 2:
            raise ConvoltError(f"A series is a row of numbers; {self.table.name} has too few.")
        if others := [name for name in self.columns if name not in steps]:
            notes.append(
                f"Excluded, because they are not steps of the series: {format_name_list(others)}."
            )
        return SeriesPreprocessor(
            header=self._header,
            target=self.target,
            steps=len(steps),
            channels=1,
            columns=tuple(steps),
        )


def _compute_fingerprint(
    splits: Sequence[Samples], preprocessor: TabularPreprocessor, classes: Sequence[str]
) -> str:
    """Covers what the network is trained on. `ranges` affects only warnings, and is excluded."""
    labels = [samples.labels for samples in splits if samples.labels is not None]
    if not classes:
        labels = [(values - preprocessor.target_offset).astype(np.float32) for values in labels]
    description = [replace(preprocessor, ranges=()).to_json(), classes]
    return compute_fingerprint(description, *(samples.inputs[:] for samples in splits), *labels)
