"""Time and peak memory of every command and public function, each in a fresh process.

python -m benchmarks.interfaces [ROW...]

A row runs with an empty cache, then with a warm one, then on ten times the data, and its peer or
lower bound runs on the usual data. `export` runs only when it is named: it needs TensorFlow, which
slows every other row's `import keras` once it is installed.
"""

import argparse
import functools
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.commands import ProcessCost, print_header, print_row, run_python

PROGRAMS = Path(__file__).with_name("interface_programs.py")


@dataclass(frozen=True)
class InterfaceCase:
    """A command starts with `convolt`, `python` or a function of `interface_programs.py`.

    In it `@NAME` is a file of `interface_data.py` or the output of the row of that name, `OUT` is
    this row's own output, and `PROGRAMS` is the file of programs.
    """

    command: str
    peer: str
    peer_command: str
    scales_with_data: bool = True


STEPS = "Keras: the steps alone"
KERAS = "`import keras`", "python -c 'import keras'"
SCRIPT = "Keras", "fit_script @images.npz"
KERAS_PREDICTION = "Keras: load and predict", "predict_run @train-images @images.npz"
SKLEARN_RBM = "scikit-learn", "fit_rbm @images.npz sklearn"


def build_training_case(
    options: str, peer: str = STEPS, command: str = "refit_run OUT"
) -> InterfaceCase:
    return InterfaceCase(f"convolt train {options} --out OUT --overwrite", peer, command)


ROWS = {
    "models": InterfaceCase("convolt models", *KERAS, scales_with_data=False),
    "demo": InterfaceCase("convolt demo --out OUT --overwrite", *KERAS, scales_with_data=False),
    "run": InterfaceCase(
        "convolt run PROGRAMS fit_script @images.npz", *SCRIPT, scales_with_data=False
    ),
    "train-images": build_training_case("@images.npz --epochs 1"),
    "train-photos": build_training_case(
        "@photos", "Keras: the features alone", "predict_run OUT @photos"
    ),
    "train-table": build_training_case("@table.csv --target label --epochs 10"),
    "train-series": build_training_case("@series.npz --epochs 1"),
    "train-autoencoder": build_training_case("@images.npz --model autoencoder --epochs 1"),
    "train-rbm": build_training_case("@images.npz --model rbm --epochs 2", *SKLEARN_RBM),
    "evaluate": InterfaceCase("convolt evaluate @train-images @images.npz", *KERAS_PREDICTION),
    "predict-photos": InterfaceCase(
        "convolt predict @train-photos @photos",
        KERAS_PREDICTION[0],
        "predict_run @train-photos @photos",
    ),
    "predict-table": InterfaceCase(
        "convolt predict @train-table @table.csv",
        KERAS_PREDICTION[0],
        "predict_run @train-table @table.csv",
    ),
    "embed": InterfaceCase("convolt embed @train-images @images.npz", *KERAS_PREDICTION),
    "inspect": InterfaceCase(
        "convolt inspect @train-images --out OUT.html", *KERAS, scales_with_data=False
    ),
    "compare": InterfaceCase(
        "convolt compare @train-rbm @train-autoencoder --out OUT.html",
        "`import numpy`",
        "python -c 'import numpy'",
        scales_with_data=False,
    ),
    "export": InterfaceCase(
        "convolt export @train-images OUT.onnx", *KERAS, scales_with_data=False
    ),
    "impute": InterfaceCase(
        "convolt impute @table.csv --target label --out OUT.csv",
        "scikit-learn: iterative",
        "impute_table @table.csv OUT.csv",
    ),
    "balance": InterfaceCase(
        "convolt balance @table.csv --target label --out OUT.csv",
        "pandas: repeated rows",
        "oversample_table @table.csv OUT.csv",
    ),
    "api-enable": InterfaceCase("fit_with_convolt @images.npz", *SCRIPT, scales_with_data=False),
    "api-explain": InterfaceCase("explain_model", *KERAS, scales_with_data=False),
    "api-accelerate": InterfaceCase(
        "compute_gradients @images.npz yes", "JAX", "compute_gradients @images.npz"
    ),
    "api-images": InterfaceCase(
        "read_images @files", "Keras and Pillow", "decode_images @files", scales_with_data=False
    ),
    "api-train-load-predict-evaluate": InterfaceCase(
        "train_and_predict @images.npz OUT",
        STEPS,
        "refit_run @train-images",
        scales_with_data=False,
    ),
    "api-inspect": InterfaceCase(
        "inspect_model @images.npz OUT.html", *KERAS, scales_with_data=False
    ),
    "api-rbm": InterfaceCase("fit_rbm @images.npz convolt", *SKLEARN_RBM),
}


class CaseRunner:
    """Runs rows in a temporary directory, and creates each input file on first use."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._peer_cost = functools.cache(run_python)

    def measure_convolt(self, name: str, scale: int = 1, cache: str = "") -> ProcessCost:
        arguments = self._expand_command(ROWS[name].command, name, scale)
        return run_python(*arguments, CONVOLT_CACHE=self._directory / f"cache-{cache or name}")

    def measure_peer(self, name: str) -> ProcessCost:
        arguments = self._expand_command(ROWS[name].peer_command, name, 1)
        return self._peer_cost(*arguments, KERAS_BACKEND="jax")

    def _expand_command(self, command: str, name: str, scale: int) -> list[str]:
        def expand_word(word: str) -> str:
            if word.startswith("@"):
                return str(self._ensure_file(word[1:], scale))
            if word.startswith("OUT"):
                return str(self._directory / word.replace("OUT", f"{scale}x-{name}"))
            return str(PROGRAMS) if word == "PROGRAMS" else word

        first, *rest = map(expand_word, shlex.split(command))
        starts = {"python": [], "convolt": ["-m", "convolt"]}
        return [*starts.get(first, [str(PROGRAMS), first]), *rest]

    def _ensure_file(self, name: str, scale: int) -> Path:
        path = self._directory / f"{1 if name in ROWS else scale}x-{name}"
        if not path.exists() and name in ROWS:
            self.measure_convolt(name, cache="setup")
        elif not path.exists():
            run_python("-m", "benchmarks.interface_data", name, path, scale)
        return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    names = parser.parse_args().rows or [name for name in ROWS if name != "export"]
    if unknown := set(names) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(unknown)}")

    print_header("Row", "Empty cache", "Warm", "Ten times the data", "Peer or limit", "Its cost")
    with tempfile.TemporaryDirectory() as temporary_directory:
        runner = CaseRunner(Path(temporary_directory))
        for name in names:
            row, cold, warm = ROWS[name], runner.measure_convolt(name), runner.measure_convolt(name)
            large = runner.measure_convolt(name, scale=10) if row.scales_with_data else ""
            print_row(f"`{name}`", cold, warm, large, row.peer, runner.measure_peer(name))


if __name__ == "__main__":
    main()
