"""Tables, sequences and autoencoders, each compared with a standard baseline.

python -m benchmarks.beyond_images DATA, where DATA holds mnist, fashion-mnist, penguins and
mammography. It needs scikit-learn.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import accuracy_score, average_precision_score
from sklearn.model_selection import StratifiedKFold

import convolt
from benchmarks.harness.commands import (
    format_mean_and_range,
    format_metric,
    parse_arguments,
    print_header,
    print_row,
    run_training,
)
from convolt.data import open_data


def cross_validate(table: pd.DataFrame, target: str, metric, seeds: list[int]) -> tuple[str, str]:
    """Gradient boosting's score and ours: the mean of five folds, reshuffled for each seed."""
    labels = table[target].astype(str)
    features = table.drop(columns=target)
    texts = features.select_dtypes(exclude="number").columns
    features = features.astype(dict.fromkeys(texts, "category"))
    scores = np.zeros((len(seeds), 2))
    for repeat, seed in enumerate(seeds):
        for rows, test_rows in StratifiedKFold(shuffle=True, random_state=seed).split(
            table, labels
        ):
            peer = HistGradientBoostingClassifier(random_state=seed)
            peer.fit(features.iloc[rows], labels.iloc[rows])
            with tempfile.TemporaryDirectory() as out:
                run = convolt.train(table.iloc[rows], target=target, seed=seed, out=out, quiet=True)
            probabilities = (
                pd.DataFrame(peer.predict_proba(features.iloc[test_rows]), columns=peer.classes_),
                pd.DataFrame(run.outputs(table.iloc[test_rows]), columns=run.classes),
            )
            scores[repeat] += [
                metric(labels.iloc[test_rows], prediction) / 5 for prediction in probabilities
            ]
    return format_mean_and_range(scores[:, 0], ".3f"), format_mean_and_range(scores[:, 1], ".3f")


def evaluate_penguins(root: Path, seeds: list[int]) -> tuple[str, ...]:
    def compute_accuracy(labels: pd.Series, probabilities: pd.DataFrame) -> float:
        return accuracy_score(labels, probabilities.idxmax(axis=1))

    table = pd.read_csv(root / "penguins/penguins.csv")
    return (
        "accuracy",
        "gradient boosting",
        *cross_validate(table, "species", compute_accuracy, seeds),
    )


def evaluate_mammography(root: Path, seeds: list[int]) -> tuple[str, ...]:
    def compute_average_precision(labels: pd.Series, probabilities: pd.DataFrame) -> float:
        return average_precision_score(labels == "1", probabilities["1"])

    path, names = root / "mammography/mammography.csv", [*"abcdef", "class"]
    table = pd.read_csv(path, names=names, quotechar="'")
    return (
        "average precision",
        "gradient boosting",
        *cross_validate(table, "class", compute_average_precision, seeds),
    )


def evaluate_lstm(root: Path, seeds: list[int]) -> tuple[str, ...]:
    runs = [run_training(root / "mnist", ["--model", "lstm"], seed) for seed in seeds]
    return "test accuracy", "", "", format_metric(runs, "test")


def load_pixels(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """The training and the test images, from 0 to 1."""
    dataset = open_data(directory).load(validation=0)
    return tuple(part.inputs[:][..., 0] / np.float32(255) for part in (dataset.train, dataset.test))


def evaluate_autoencoder(name: str, root: Path, seeds: list[int]) -> tuple[str, ...]:
    training, test = (images.reshape(len(images), -1) for images in load_pixels(root / name))
    pca = PCA(32).fit(training)
    error = np.mean((pca.inverse_transform(pca.transform(test)) - test) ** 2)
    runs = [
        run_training(root / name, ["--model", "autoencoder", "--latent", 32], seed)
        for seed in seeds
    ]
    return "test MSE", "PCA", f"{error:.4f}", format_metric(runs, "test", "mse")


def evaluate_denoiser(root: Path, seeds: list[int]) -> tuple[str, ...]:
    _, test = load_pixels(root / "mnist")
    noisy = (test + np.random.default_rng(0).normal(0, 0.5, test.shape)).clip(0, 1)
    blurred = (gaussian_filter(noisy, width, axes=(1, 2)) for width in np.arange(0.4, 2.1, 0.1))
    psnr = -10 * np.log10(min(np.mean((images - test) ** 2) for images in blurred))
    runs = [
        run_training(root / "mnist", ["--model", "denoiser", "--noise", 0.5], seed)
        for seed in seeds
    ]
    return (
        "test PSNR, dB",
        "the best Gaussian blur",
        f"{psnr:.2f}",
        format_metric(runs, "test", "psnr"),
    )


ROWS = {
    "penguins": evaluate_penguins,
    "mammography": evaluate_mammography,
    "mnist/lstm": evaluate_lstm,
    "mnist/autoencoder": partial(evaluate_autoencoder, "mnist"),
    "fashion-mnist/autoencoder": partial(evaluate_autoencoder, "fashion-mnist"),
    "mnist/denoiser": evaluate_denoiser,
}


def main() -> None:
    arguments = parse_arguments(__doc__, ROWS)
    print_header("Task", "Metric", "Baseline", "Baseline score", "Convolt")
    for row in arguments.rows:
        print_row(row, *ROWS[row](arguments.data, arguments.seeds))


if __name__ == "__main__":
    main()
