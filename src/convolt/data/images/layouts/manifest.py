"""The split and label of each image file, while they are being collected."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from convolt.data.dataset import SkippedInput
from convolt.data.io.files import DataFile
from convolt.data.raw_dataset import RawDataset, RawSplit


class ManifestEntry(NamedTuple):
    split_name: str
    label: str = ""
    unlabelled_reason: str = ""
    """Why the file is skipped, if `label` is empty and other files of its split have labels."""


@dataclass
class ImageManifest:
    entries: dict[DataFile, ManifestEntry] = field(default_factory=dict)
    skipped: list[SkippedInput] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unsupported_task: str | None = None
    """The error message for supervised training, if the labels are not one class per image."""

    def get_labels(self, split_name: str | None = None) -> set[str]:
        entries = self.entries.values()
        return {entry.label for entry in entries if split_name in (None, entry.split_name)} - {""}

    def get_split_names(self) -> set[str]:
        return {entry.split_name for entry in self.entries.values()}

    def to_raw_dataset(self) -> RawDataset:
        splits, skipped = {}, list(self.skipped)
        for name in sorted(self.get_split_names()):
            files = [file for file, entry in self.entries.items() if entry.split_name == name]
            labels = None
            # One string per class: a text array would pad every label to the longest.
            if classes := {label: str(label) for label in self.get_labels(name)}:
                skipped += [
                    SkippedInput(file.name, entry.unlabelled_reason)
                    for file in files
                    if not (entry := self.entries[file]).label
                ]
                files = [file for file in files if self.entries[file].label]
                labels = np.array([classes[self.entries[file].label] for file in files], object)
            names = [file.name for file in files]
            splits[name] = RawSplit(files, labels, names, self.unsupported_task)
        return RawDataset(splits, skipped, self.notes)
