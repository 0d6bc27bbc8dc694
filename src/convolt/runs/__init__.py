"""The run directory: its metadata, writer, reader and ONNX export."""

from convolt.runs.metadata import FORMAT_VERSION, RunMetadata
from convolt.runs.reader import StoredRun, open_model, open_run

__all__ = ["FORMAT_VERSION", "RunMetadata", "StoredRun", "open_model", "open_run"]
