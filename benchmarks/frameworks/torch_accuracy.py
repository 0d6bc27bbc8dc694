"""The PyTorch trainings that `benchmarks.accuracy` runs as baselines. Prints the test accuracy.

Both use channels-last tensors and the fused optimizer, and hold their decoded images in memory.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from convolt import data


def build_small_cnn() -> nn.Module:
    """A fast, accurate recipe for 28x28 images; Convolt's `cnn` is the same network."""
    layers: list[nn.Module] = []
    for inputs, filters, pooled in (
        (1, 32, True),
        (32, 32, False),
        (32, 64, True),
        (64, 64, False),
    ):
        layers.append(nn.Conv2d(inputs, filters, 3, padding=1, bias=False))
        layers += [nn.MaxPool2d(2)] * pooled + [nn.BatchNorm2d(filters), nn.ReLU(inplace=True)]
    layers += [nn.Flatten(), nn.Linear(64 * 7 * 7, 128, bias=False), nn.BatchNorm1d(128)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))


class BasicBlock(nn.Module):
    """ResNet's basic block, with the names that its published weights use."""

    def __init__(self, inputs: int, filters: int) -> None:
        super().__init__()
        stride = filters // inputs
        self.conv1 = nn.Conv2d(inputs, filters, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(filters), nn.BatchNorm2d(filters)
        shortcut = nn.Conv2d(inputs, filters, 1, stride, bias=False), nn.BatchNorm2d(filters)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        inner = self.bn1(self.conv1(maps)).relu_()
        return (self.bn2(self.conv2(inner)) + self.downsample(maps)).relu_()


def build_resnet18_body() -> nn.Module:
    body = nn.Sequential()
    body.conv1, body.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    body.relu, body.pool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for number, (inputs, filters) in enumerate(((64, 64), (64, 128), (128, 256), (256, 512)), 1):
        stage = nn.Sequential(BasicBlock(inputs, filters), BasicBlock(filters, filters))
        body.add_module(f"layer{number}", stage)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    body.load_state_dict({name: value for name, value in weights.items() if "fc." not in name})
    return body


def train_one_cycle(
    model, batches, epochs: int, rates: list, decay: float, smoothing: float
) -> None:
    """`rates` pairs lists of parameters with their peak learning rate."""
    groups = [{"params": parameters} for parameters, _ in rates]
    optimizer = torch.optim.AdamW(groups, weight_decay=decay, fused=True)
    steps = epochs * batches.count
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [rate for _, rate in rates], steps)
    model.train()
    for _ in range(epochs):
        for images, labels in batches.iterate_shuffled():
            optimizer.zero_grad()
            functional.cross_entropy(model(images), labels, label_smoothing=smoothing).backward()
            optimizer.step()
            schedule.step()


class TensorBatches:
    def __init__(self, samples: data.Samples, size: int, mean=0.0, std=1.0) -> None:
        self._images = torch.from_numpy(np.array(samples.inputs[:])).permute(0, 3, 1, 2)
        self._labels, self._size = torch.from_numpy(samples.labels), size
        self._mean, self._deviation = (torch.tensor(x).view(-1, 1, 1) for x in (mean, std))
        self.count = len(samples) // size

    def iterate_shuffled(self):
        return map(
            self._get_batch, torch.randperm(len(self._labels)).split(self._size)[: self.count]
        )

    @torch.inference_mode()
    def compute_accuracy(self, model: nn.Module) -> float:
        model.eval()
        batches = map(self._get_batch, torch.arange(len(self._labels)).split(self._size))
        correct_count = sum(
            int((model(images).argmax(1) == labels).sum()) for images, labels in batches
        )
        return correct_count / len(self._labels)

    def _get_batch(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        images = (self._images[rows] / 255 - self._mean) / self._deviation
        return images.contiguous(memory_format=torch.channels_last), self._labels[rows]


def train_from_scratch(directory: Path) -> float:
    dataset = data.open_data(directory).load(validation=0)
    model = build_small_cnn().to(memory_format=torch.channels_last)
    train_one_cycle(
        model, TensorBatches(dataset.train, 128), 5, [(list(model.parameters()), 8e-3)], 0.05, 0.1
    )
    return TensorBatches(dataset.test, 128).compute_accuracy(model)


def fine_tune_resnet(directory: Path) -> float:
    """The work of fastai's `fine_tune(1)`: an epoch of the head and the batch norms, then one of
    everything, with a lower rate for the body."""
    dataset = data.open_data(directory).load(validation=0, size=(224, 224), channels=3)
    imagenet = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    train, test = (
        TensorBatches(samples, 64, *imagenet) for samples in (dataset.train, dataset.test)
    )
    body = build_resnet18_body()
    head = nn.Sequential(
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(512), nn.Dropout(0.25)),
        *(nn.Linear(512, 512, bias=False), nn.ReLU(), nn.BatchNorm1d(512), nn.Dropout(0.5)),
        nn.Linear(512, len(dataset.classes), bias=False),
    )
    model = nn.Sequential(body, head).to(memory_format=torch.channels_last)
    for frozen, body_rate, head_rate in ((True, 2e-4, 2e-3), (False, 1e-4, 1e-3)):
        for parameter in body.parameters():
            parameter.requires_grad_(parameter.ndim == 1 or not frozen)
        learning = [parameter for parameter in body.parameters() if parameter.requires_grad]
        rates = [(learning, body_rate), (list(head.parameters()), head_rate)]
        train_one_cycle(model, train, 1, rates, 0.01, 0.0)
    return test.compute_accuracy(model)


if __name__ == "__main__":
    name, directory, seed = sys.argv[1:]
    torch.manual_seed(int(seed))
    print((fine_tune_resnet if name == "trashnet" else train_from_scratch)(Path(directory)))
