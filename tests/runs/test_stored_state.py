"""State that an earlier release stored. The fixtures are never written again."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import convolt
from tests.helpers.stored_runs import STORED_RUNS

pytestmark = pytest.mark.usefixtures("training_environment")

interrupted_runs = pytest.mark.parametrize(
    "fixture", sorted(STORED_RUNS.glob("interrupted-*")), ids=lambda path: path.name
)


def resume_training(fixture, **options):
    (data,) = fixture.glob("data.*")
    model = fixture / "model.py"
    return convolt.train(data, model=model, epochs=4, out="run", resume=True, **options)


@interrupted_runs
def test_resume_with_format_1_checkpoint_gives_the_stored_weights(fixture, capsys):
    shutil.copytree(fixture / "run", "run")
    run = resume_training(fixture)
    assert "Resuming after epoch 2" in capsys.readouterr().err
    weights = np.concatenate([weight.ravel() for weight in run.model.get_weights()])
    with np.load(fixture / "expected.npz") as expected:
        np.testing.assert_allclose(run.record.history["loss"], expected["loss"], rtol=1e-4)
        np.testing.assert_allclose(weights, expected["weights"], rtol=1e-3, atol=1e-5)


@interrupted_runs
def test_resume_with_finished_format_1_run_does_nothing(fixture):
    shutil.copytree(fixture / "finished", "run")
    assert resume_training(fixture).record.format == 1
    assert [path.name for path in Path("run").iterdir()] == ["run.json"]


def test_resume_with_option_that_format_1_lacked_is_refused():
    fixture = STORED_RUNS / "interrupted-format-1-table"
    shutil.copytree(fixture / "run", "run")
    with pytest.raises(convolt.ConvoltError, match="--categorical was"):
        resume_training(fixture, categorical="colour")


def test_rbm_from_stored_pickle_gives_the_stored_results():
    rbm = pickle.loads((STORED_RUNS / "pickled-rbm/rbm.pickle").read_bytes())
    assert isinstance(rbm, convolt.RBM)
    with np.load(STORED_RUNS / "pickled-rbm/expected.npz") as expected:
        results = {
            "hidden": rbm.transform(expected["inputs"]),
            "restored": rbm.inverse_transform(expected["hidden"]),
            "scores": rbm.score_samples(expected["inputs"]),
            "imputed": rbm.impute(expected["incomplete"]),
        }
        for name, result in results.items():
            np.testing.assert_allclose(result, expected[name], rtol=1e-4, err_msg=name)
