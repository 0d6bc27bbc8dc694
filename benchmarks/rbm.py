"""The RBM against the usual methods for each of its three uses.

python -m benchmarks.rbm features MNIST_DIRECTORY
python -m benchmarks.rbm impute penguins.csv
python -m benchmarks.rbm balance mammography.csv
"""

import argparse
import time
import warnings
from collections import defaultdict

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, precision_score, recall_score
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.neural_network import BernoulliRBM
from sklearn.preprocessing import StandardScaler

import convolt
from convolt import data
from convolt.table_tools.imputation import impute_missing_values as impute_table
from convolt.table_tools.oversampling import oversample_classes as balance_table

EPOCHS, LABELLED_ROWS = 5, 10_000
MEASUREMENTS = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]


def benchmark_features(path: str, repeats: int):
    """Seconds per epoch, compilation included, and logistic regression on the hidden units."""
    dataset = data.open_data(path).load(validation=0)
    train, test = (
        samples.inputs.reshape(len(samples), -1).astype(np.float32) / 255
        for samples in (dataset.train, dataset.test)
    )

    def compute_accuracy(encode) -> float:
        classifier = LogisticRegression(max_iter=200)
        classifier.fit(encode(train[:LABELLED_ROWS]), dataset.train.labels[:LABELLED_ROWS])
        return classifier.score(encode(test), dataset.test.labels)

    yield "pixels", {"accuracy": compute_accuracy(np.asarray)}
    for seed in range(repeats):
        shared = {"n_components": 256, "batch_size": 64, "n_iter": EPOCHS, "random_state": seed}
        # BernoulliRBM gets float32 too, which it runs twice as fast as float64.
        for estimator in (convolt.RBM(**shared), BernoulliRBM(**shared)):
            started = time.perf_counter()
            estimator.fit(train)
            seconds = (time.perf_counter() - started) / EPOCHS
            scores = {
                "accuracy": compute_accuracy(estimator.transform),
                "seconds per epoch": seconds,
            }
            yield type(estimator).__name__, scores


def benchmark_imputation(path: str, repeats: int):
    """The standardised RMSE on a fifth of the four measurements, with the same masks for all."""
    complete = pd.read_csv(path)[MEASUREMENTS].dropna().to_numpy()
    for seed in range(repeats):
        hidden = np.random.default_rng(seed).random(complete.shape) < 0.2
        masked = np.where(hidden, np.nan, complete)
        scaler = StandardScaler().fit(masked)
        imputations = {
            type(peer).__name__: scaler.inverse_transform(
                peer.fit_transform(scaler.transform(masked))
            )
            for peer in (SimpleImputer(), KNNImputer(), IterativeImputer())
        }
        imputations["convolt impute"] = filled = masked.copy()
        table = data.Table.from_frame(pd.DataFrame(masked, columns=MEASUREMENTS))
        for row, cells in impute_table(table, seed=seed).changes.items():
            filled[row, [MEASUREMENTS.index(name) for name in cells]] = list(cells.values())
        for name, imputed in imputations.items():
            errors = ((imputed - complete) / complete.std(axis=0))[hidden]
            yield name, {"RMSE": np.sqrt(np.mean(errors**2))}


def benchmark_oversampling(path: str, repeats: int):
    """Five-fold scores of two classifiers, with only the training part balanced."""
    from imblearn.over_sampling import SMOTE

    frame = pd.read_csv(path, header=None)
    inputs, labels = frame.iloc[:, :-1].to_numpy(), frame.iloc[:, -1]
    labels = (labels == labels.value_counts().idxmin()).to_numpy(int)
    folds = RepeatedStratifiedKFold(n_repeats=repeats, random_state=0).split(inputs, labels)
    for seed, (train, test) in enumerate(folds):
        x, y = inputs[train], labels[train]
        source = data.open_data(np.column_stack([x, y]), target="last")
        synthetic = pd.DataFrame(balance_table(source, seed=seed).rows)
        synthetic = synthetic[list(source.table.columns)].to_numpy(float)
        methods = {
            "none": (x, y, None),
            "class weights": (x, y, "balanced"),
            "SMOTE": (*SMOTE(random_state=seed).fit_resample(x, y), None),
            "convolt balance": (
                np.vstack([x, synthetic[:, :-1]]),
                np.append(y, synthetic[:, -1]),
                None,
            ),
        }
        for kind in (HistGradientBoostingClassifier, LogisticRegression):
            for method, (rows, targets, weights) in methods.items():
                classifier = kind(class_weight=weights, random_state=seed).fit(rows, targets)
                probabilities, truth = classifier.predict_proba(inputs[test])[:, 1], labels[test]
                scores = {
                    "recall": recall_score(truth, probabilities > 0.5),
                    "precision": precision_score(truth, probabilities > 0.5),
                    "average precision": average_precision_score(truth, probabilities),
                }
                yield f"{kind.__name__}, {method}", scores


def main() -> None:
    jobs = {
        job.__name__: job
        for job in (benchmark_features, benchmark_imputation, benchmark_oversampling)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("path")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    results = defaultdict(list)
    for name, scores in jobs[arguments.job](arguments.path, arguments.repeats):
        results[name].append(scores)
    for name, runs in results.items():
        columns = pd.DataFrame(runs).items()
        cells = [f"{key} {values.mean():.4f} ± {values.std(ddof=0):.4f}" for key, values in columns]
        print(name, *cells, sep=" | ")


if __name__ == "__main__":
    main()
