"""A Kaggle submission: predictions in the rows and columns of the competition's sample file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from convolt.data import Table, read_table
from convolt.data.dataset import Array
from convolt.errors import ConvoltError
from convolt.evaluation.prediction_writers import CsvRow, OutputBatches, round_to_dtype_precision
from convolt.utils.logging import logger


class KaggleSubmission:
    """The sample has a column of ids, and then one prediction or one probability per class."""

    def __init__(self, sample_path: Path, classes: Sequence[str]) -> None:
        self._path, self._classes, table = sample_path, classes, read_table(sample_path)
        for note in table.notes:
            logger.info(note)
        self._columns = list(table.columns)
        if len(self._columns) < 2:
            raise ConvoltError(f"{sample_path} needs an id column and a prediction column.")
        self._ids = table.get_ids(self._columns[0])
        if len(set(self._ids)) < len(self._ids):
            raise ConvoltError(
                f"The first column of {sample_path}, {self._columns[0]!r}, must have unique ids."
            )
        self._output_indices = self._find_output_indices(table)

    def generate_rows(self, batches: OutputBatches) -> Iterator[CsvRow]:
        names: list[str] = []
        has_files, output_batches, tables = False, [], set()
        for batch, outputs in batches:
            names += batch.names
            has_files |= any(batch.files)
            output_batches.append(outputs)
            tables.add(batch.table)
        table = tables.pop() if len(tables) == 1 else None
        order = self._match_files(names) if has_files else self._match_rows(len(names), table)
        yield self._columns
        for row_id, outputs in zip(self._ids, np.concatenate(output_batches)[order], strict=True):
            yield [row_id, *self._format_prediction(outputs)]

    def _format_prediction(self, outputs: Array) -> list[Any]:
        if self._output_indices is None:
            return [self._classes[int(outputs.argmax())]]
        return [round_to_dtype_precision(value) for value in outputs[self._output_indices]]

    def _find_output_indices(self, table: Table) -> list[int] | None:
        """The model output for each prediction column, or None if the column is a class label."""
        if len(self._columns) > 2:
            return [self._find_class_index(column) for column in self._columns[1:]]
        if not self._classes:
            return [0]
        column = self._columns[1]
        examples = set(table.get_text(column)[~table.get_missing_mask(column)])
        if len(self._classes) > 2 or not table.is_numeric(column) or examples <= set(self._classes):
            return None
        if np.nanmin(values := table.get_numbers(column)) < 0 or np.nanmax(values) > 1:
            return None
        logger.info(f"{column} is the probability of {self._classes[1]}.")
        return [1]

    def _find_class_index(self, column: str) -> int:
        """The class that a column name such as `cat`, `Class_3` or `c3` refers to."""
        classes, header = [name.casefold() for name in self._classes], column.casefold()
        for name in (header, header.partition("_")[2], re.sub(r"^\D+", "", header)):
            if name in classes:
                return classes.index(name)
        raise ConvoltError(f"The column {column!r} of {self._path} is not a class of this run.")

    def _match_files(self, names: Sequence[str]) -> list[int]:
        """The input index for each id, which is a file's stem or a trailing part of its path."""
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            path = PurePosixPath(name)
            suffixes = {"/".join(path.parts[start:]) for start in range(len(path.parts))}
            for key in suffixes | {path.stem}:
                indices.setdefault(key, []).append(index)
        for row_id in self._ids:
            if len(indices.get(row_id, ())) != 1:
                subject = "Several inputs match" if row_id in indices else "No input matches"
                raise ConvoltError(f"{subject} the id {row_id!r} in {self._path}.")
        return [indices[row_id][0] for row_id in self._ids]

    def _match_rows(self, row_count: int, table: Table | None) -> list[int]:
        """The input index for each id: by the id column if `table` has it, or else by position."""
        if row_count != len(self._ids):
            raise ConvoltError(
                f"{self._path} has {len(self._ids):,} rows, and there are {row_count:,} inputs."
            )
        if table is None or not (column := table.find_column(self._columns[0])):
            return list(range(row_count))
        indices = {row_id: index for index, row_id in enumerate(table.get_ids(column))}
        if indices.keys() != set(self._ids):
            raise ConvoltError(f"{table.name} and {self._path} differ in {column!r}.")
        return [indices[row_id] for row_id in self._ids]
