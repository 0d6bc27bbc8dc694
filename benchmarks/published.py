"""Trains the reference models with their default hyperparameters, and lists published results.

python -m benchmarks.published DATA, where DATA holds the IDX directories mnist and fashion-mnist.
"""

from benchmarks.harness.commands import (
    format_metric,
    parse_arguments,
    print_header,
    print_row,
    run_training,
)

PUBLISHED = {
    "mlp": ("fashion-mnist", "89% test"),
    "cnn-64-64": ("fashion-mnist", "99%"),
    "cnn-64-32": ("fashion-mnist", "92% test, 93% validation"),
    "cnn-16": ("mnist", "none"),
    "cnn-16-8": ("mnist", "none"),
    "cnn-32-64": ("mnist", "none"),
}


def main() -> None:
    arguments = parse_arguments(__doc__, PUBLISHED)
    titles = "Training, last epoch", "Epoch kept", "Validation", "Test"
    print_header("Model", "Data", "Published", *titles)
    for model in arguments.rows:
        data, claim = PUBLISHED[model]
        runs = [
            run_training(arguments.data / data, ["--model", model], seed)
            for seed in arguments.seeds
        ]
        last = ", ".join(f"{run['history']['accuracy'][-1]:.1%}" for run in runs)
        kept = ", ".join(f"{run['best_epoch']} of {run['settings']['epochs']}" for run in runs)
        scores = format_metric(runs, "validation"), format_metric(runs, "test")
        print_row(f"`{model}`", data, claim, last, kept, *scores)


if __name__ == "__main__":
    main()
