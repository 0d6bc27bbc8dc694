"""Benchmark Convolt against PyTorch, stock Keras and ONNX Runtime.

examples:
  python -m benchmarks --json results.json               training, on the 16 fixed models
  python -m benchmarks predict latency --models reference wide mobilenet-v3
  python -m benchmarks startup --models reference        cold start and peak memory
  python -m benchmarks --models random-conv random-rnn --draws 8 --seed 100
  python -m benchmarks --models resnet --contenders convolt pytorch
  python -m benchmarks --load results.json --chart speed.svg
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import chart, runner, tables
from benchmarks.harness.results import BenchmarkResults, ModelResult
from benchmarks.harness.worker import FRAMEWORKS
from benchmarks.workloads import generator
from benchmarks.workloads.layers import Workload
from benchmarks.workloads.mobilenet import MOBILENET
from benchmarks.workloads.model_sets import SETS, WORKLOADS

TASKS = ("train", "predict", "latency", "startup")
GENERATORS = {
    "random-conv": generator.generate_convolutional,
    "random-rnn": generator.generate_recurrent,
}
SINGLE_MODELS = {**WORKLOADS, MOBILENET.name: MOBILENET}


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("tasks", nargs="*", metavar="TASK", help=f"{', '.join(TASKS)} (default: train)")
    add(
        "--models",
        nargs="+",
        default=list(SETS),
        choices=[*SETS, *GENERATORS, *SINGLE_MODELS],
        metavar="NAME",
        help="sets or single models: %(choices)s",
    )
    add("--contenders", nargs="+", default=list(FRAMEWORKS), choices=FRAMEWORKS)
    add("--repeats", type=int, help="timed rounds for each framework (default: 5; 1 for startup)")
    add("--seconds", type=float, default=0.5, help="duration of a round (default: %(default)s)")
    add("--draws", type=int, default=8, help="models in a random set (default: %(default)s)")
    add("--seed", type=int, default=0, help="the first of their seeds (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="save every sample, after each model")
    add("--load", type=Path, metavar="FILE", help="show saved results instead of measuring")
    add("--chart", type=Path, metavar="FILE", help="draw the first task's ratios as SVG")
    options = parser.parse_args(arguments)
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown task {unknown.pop()!r}: choose from {', '.join(TASKS)}")
    return options


def select_workloads(names: Sequence[str], seeds: range) -> dict[Workload, str]:
    """The named models, each with the name of the set that it is summarised in."""
    selected: dict[Workload, str] = {}
    for name in names:
        if name in GENERATORS:
            selected |= {GENERATORS[name](seed): name for seed in seeds}
        elif name in SETS:
            selected |= dict.fromkeys(SETS[name], name)
        else:
            selected[SINGLE_MODELS[name]] = "chosen"
    return selected


def measure_workloads(
    options: argparse.Namespace, models: Sequence[Workload]
) -> Iterator[tuple[str, ModelResult]]:
    trainers = [name for name in options.contenders if name != "onnxruntime"]
    for task in options.tasks or ["train"]:
        if task == "startup":
            for seconds, megabytes in runner.measure_startup(
                models, trainers, options.repeats or 1
            ):
                yield from (("startup", seconds), ("memory", megabytes))
        else:
            names = trainers if task == "train" else options.contenders
            for row in runner.measure_step_times(
                models, task, names, options.repeats or 5, options.seconds
            ):
                yield task, row


def run_benchmarks(options: argparse.Namespace) -> BenchmarkResults:
    selected = select_workloads(options.models, range(options.seed, options.seed + options.draws))
    groups = {workload.name: group for workload, group in selected.items()}
    results = BenchmarkResults.create_for_host()
    for name, row in measure_workloads(options, list(selected)):
        row.group = groups[row.model]
        results.measures.setdefault(name, []).append(row)
        measurements = ", ".join(
            f"{column} {tables.format_measurement(row, column)}" for column in row.samples
        )
        print(f"{name} {row.model}: {measurements}", file=sys.stderr)
        if options.json:
            results.save(options.json)
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    results = BenchmarkResults.load(options.load) if options.load else run_benchmarks(options)
    print(tables.format_markdown(results))
    if options.chart:
        first = next(iter(options.tasks or results.measures))
        options.chart.write_text(chart.render_svg(results, first), encoding="utf-8")


if __name__ == "__main__":
    main()
