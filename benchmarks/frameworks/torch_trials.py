"""Trials of PyTorch, and of ONNX Runtime on the graph that PyTorch exports.

Inputs are put into the peer's layout before timing starts.
"""

import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.frameworks.torch_models import build_model, to_tensor
from benchmarks.harness.trial import BenchmarkTask, Trial, get_rows_per_step, time_call
from benchmarks.workloads.data import make_data
from benchmarks.workloads.layers import Workload

_OPTIMIZERS = {
    "adam": partial(torch.optim.Adam, fused=True),
    "sgd": partial(torch.optim.SGD, lr=0.01, fused=True),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.001, alpha=0.9, foreach=True),
}

# XLA and TensorFlow flush denormal numbers too.
torch.set_flush_denormal(True)
warnings.filterwarnings("ignore", module=r"torch\.(onnx|nn\.modules\.rnn)")


def build_pytorch_trials(workload: Workload, task: BenchmarkTask) -> Iterator[Trial]:
    # After eight models, `torch.compile` would silently run the next ones eagerly.
    torch.compiler.reset()
    layouts = [torch.channels_last, torch.contiguous_format]
    for layout in layouts if workload.is_convolutional else layouts[1:]:
        torch.manual_seed(0)
        model = build_model(workload, layout)
        setting, parameters = str(layout).removeprefix("torch."), _count_parameters(model)
        if task == "train":
            optimizer = _OPTIMIZERS[workload.optimizer](model.parameters())
            yield Trial(
                setting, partial(_time_training, workload, layout, model, optimizer), parameters
            )
            continue
        predictor = _append_output_activation(workload, model)
        for name, predict_batch in _build_predictors(
            predictor, _build_example_batch(workload, task, layout)
        ).items():
            run = partial(_time_prediction, workload, task, layout, predict_batch)
            yield Trial(f"{setting}, {name}", run, parameters)


@torch.no_grad()
def _build_predictors(
    predictor: nn.Module, example: torch.Tensor
) -> dict[str, Callable[..., object]]:
    # Freezing folds batch normalisation into the convolutions, and packs their weights once.
    options = {"freezing": True}
    program = torch.export.export(predictor, (example,))
    package = torch._inductor.aoti_compile_and_package(program, inductor_configs=dict(options))
    return {
        "eager": predictor,
        "compiled": torch.compile(
            predictor, dynamic=False, options=options | {"cpp_wrapper": True}
        ),
        "compiled ahead of time": torch._inductor.aoti_load_package(package),
    }


def build_onnxruntime_trials(workload: Workload, task: BenchmarkTask) -> Iterator[Trial]:
    import onnxruntime

    layout = torch.contiguous_format
    model = build_model(workload, layout)
    graph = io.BytesIO()
    torch.onnx.export(
        _append_output_activation(workload, model),
        (_build_example_batch(workload, task, layout),),
        graph,
        input_names=["inputs"],
        dynamo=False,
    )
    options = onnxruntime.SessionOptions()
    # Its default counts physical cores, which a virtual machine may under-report.
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph.getvalue(), options)

    def predict_batch(batch: torch.Tensor) -> object:
        return session.run(None, {"inputs": batch.numpy()})

    yield Trial(
        "default",
        partial(_time_prediction, workload, task, layout, predict_batch),
        _count_parameters(model),
    )


def _count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def _append_output_activation(workload: Workload, model: nn.Module) -> nn.Module:
    return nn.Sequential(model, nn.Sigmoid() if workload.reconstructs else nn.Softmax(-1)).eval()


def _build_example_batch(
    workload: Workload, task: BenchmarkTask, layout: torch.memory_format
) -> torch.Tensor:
    return to_tensor(workload, make_data(workload, get_rows_per_step(workload, task))[0], layout)


def _time_training(
    workload: Workload,
    layout: torch.memory_format,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    inputs: np.ndarray,
    targets: np.ndarray,
) -> float:
    x = to_tensor(workload, inputs, layout)
    y = x if workload.reconstructs else torch.from_numpy(targets).long()

    def run_epoch() -> None:
        total_loss, correct = torch.zeros(()), torch.zeros((), dtype=torch.long)
        for rows in torch.randperm(len(x)).split(workload.batch):
            logits, batch_targets = model(x[rows]), y[rows]
            if workload.reconstructs:
                loss = functional.binary_cross_entropy_with_logits(logits, batch_targets)
            else:
                loss = functional.cross_entropy(logits, batch_targets)
                correct += (logits.argmax(1) == batch_targets).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total_loss += loss.detach()

    return time_call(run_epoch)


@torch.inference_mode()
def _time_prediction(
    workload: Workload,
    task: BenchmarkTask,
    layout: torch.memory_format,
    predict_batch: Callable[[torch.Tensor], object],
    inputs: np.ndarray,
    _: np.ndarray,
) -> float:
    batches = to_tensor(workload, inputs, layout).split(get_rows_per_step(workload, task))
    return time_call(lambda: [predict_batch(batch) for batch in batches])
