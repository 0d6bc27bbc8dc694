"""Converts files and arrays to model inputs and labels, independently of Keras.

`open_data` inspects the data, and `load` on its result returns a `Dataset`. Its `preprocessor` is
stored with the run, and `load_evaluation_samples` and `stream_inputs` apply it to new data.
"""

from convolt.data.dataset import (
    ArrayLike,
    Dataset,
    DuplicatePair,
    Preprocessor,
    Samples,
    SkippedInput,
    TargetType,
)
from convolt.data.images.preprocessing import ImagePreprocessor
from convolt.data.images.source import ImageSource
from convolt.data.io.csv_reader import read_table
from convolt.data.io.csv_writer import CsvWriter
from convolt.data.io.files import DataFile
from convolt.data.io.table import Table
from convolt.data.loading import (
    DataSource,
    deserialize_preprocessor,
    load_evaluation_samples,
    open_data,
)
from convolt.data.prediction_inputs import InputBatch, stream_inputs
from convolt.data.tabular.preprocessing import (
    SeriesPreprocessor,
    TablePreprocessor,
    TabularPreprocessor,
)
from convolt.data.tabular.source import SeriesSource, TableSource

__all__ = [
    "ArrayLike",
    "CsvWriter",
    "DataFile",
    "DataSource",
    "Dataset",
    "DuplicatePair",
    "ImagePreprocessor",
    "ImageSource",
    "InputBatch",
    "Preprocessor",
    "Samples",
    "SeriesPreprocessor",
    "SeriesSource",
    "SkippedInput",
    "Table",
    "TablePreprocessor",
    "TableSource",
    "TabularPreprocessor",
    "TargetType",
    "deserialize_preprocessor",
    "load_evaluation_samples",
    "open_data",
    "read_table",
    "stream_inputs",
]
