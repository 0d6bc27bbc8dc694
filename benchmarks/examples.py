"""Times an example from start to finish, as stock Keras on JAX and under `convolt run`.

python -m benchmarks.examples [--repeats N] examples/forecast.py SERIES.csv
"""

import argparse
import statistics

from benchmarks.harness.commands import run_python

# Without `disable`, an example that calls `convolt.images` would enable Convolt.
AS_STOCK = (
    "import runpy, sys, convolt; convolt.disable(); del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
COMMANDS = {"stock Keras": ["-c", AS_STOCK], "Convolt": ["-m", "convolt", "run"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    options = parser.parse_args()

    seconds: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(options.repeats):
        for name, command in COMMANDS.items():
            seconds[name].append(run_python(*command, *options.script, KERAS_BACKEND="jax").seconds)
    for name, runs in seconds.items():
        print(f"{name}: {statistics.median(runs):.1f} s ({min(runs):.1f} to {max(runs):.1f})")


if __name__ == "__main__":
    main()
