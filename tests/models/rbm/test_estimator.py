import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import convolt


def test_rbm_passes_scikit_learn_estimator_checks():
    check_estimator(convolt.RBM(2, n_iter=2, batch_size=8), on_skip=None)


def test_rbm_features_in_pipeline_separate_patterns():
    random = np.random.default_rng(0)
    labels = np.arange(400) % 4
    rows = (random.random((4, 24)) < 0.5)[labels] ^ (random.random((400, 24)) < 0.05)
    pipeline = make_pipeline(
        convolt.RBM(6, learning_rate=0.02, random_state=0), LogisticRegression()
    )
    assert pipeline.fit(rows[:300], labels[:300]).score(rows[300:], labels[300:]) > 0.95
    rbm = pipeline[0]
    assert np.abs(rbm.inverse_transform(rbm.transform(rows)) - rows).mean() < 0.15
    assert (
        rbm.score_samples(rows).mean() > rbm.score_samples(random.permuted(rows, axis=1)).mean() + 5
    )

    incremental = convolt.RBM(6, learning_rate=0.02, random_state=0)
    for _ in range(50):
        incremental.partial_fit(rows[:200]).partial_fit(rows[200:])
    assert np.mean(incremental.inverse_transform(incremental.transform(rows)).round() == rows) > 0.9


def test_rbm_with_mixed_columns_samples_and_imputes_in_original_scale():
    random = np.random.default_rng(0)
    category = random.choice([10, 20, 70], 600)
    complete = np.column_stack(
        [category, category * 1e5 + random.normal(0, 2e5, 600), category == 70]
    )
    incomplete = np.where(np.arange(600)[:, None] % 9 == [0, 1, 2], np.nan, complete)
    rbm = convolt.RBM(
        8, visible=["categorical", "gaussian", "bernoulli"], learning_rate=0.02, k=3, random_state=0
    )
    imputed, missing = rbm.fit(incomplete).impute(incomplete), np.isnan(incomplete)
    assert (imputed[~missing] == complete[~missing]).all()
    assert np.abs(imputed - complete)[missing[:, 1], 1].mean() < 0.2 * complete[:, 1].std()
    assert (imputed == complete)[missing[:, 0], 0].mean() > 0.8
    samples = rbm.sample(500)
    assert set(samples[:, 0]) == {10, 20, 70}
    assert np.abs(samples[:, 1] - samples[:, 0] * 1e5).mean() < 0.25 * complete[:, 1].std()
    assert np.isfinite(rbm.transform([[33, np.nan, 1], [np.nan, 1e44, 1]])).all()


@pytest.mark.parametrize(
    "train",
    [
        lambda rbm, rows: rbm.fit(rows),
        lambda rbm, rows: rbm.set_params(persistent=True).fit(rows),
        lambda rbm, rows: rbm.set_params(batch_size=2, n_iter=60).fit(rows),
        lambda rbm, rows: rbm.fit(rows).partial_fit(rows[1:2]),
        lambda rbm, rows: [rbm.partial_fit(rows) for _ in range(200)],
    ],
    ids=["CD", "PCD", "tiny batches", "one more row", "in order"],
)
def test_impute_in_rare_cluster_uses_that_cluster(train):
    random = np.random.default_rng(0)
    is_rare = np.arange(320) % 8 == 2
    wing = random.normal(np.where(is_rare, 30, 20), 2)
    complete = np.column_stack([wing, wing * 100 + random.normal(0, 40, 320), is_rare])
    visible = ["gaussian", "gaussian", "categorical"]
    rbm = convolt.RBM(
        32, visible=visible, learning_rate=0.01, k=5, persistent=False, random_state=0
    )
    train(rbm, np.where(random.random(complete.shape) < [0.25, 0.25, 0], np.nan, complete))
    queries = [[np.nan, np.nan, 0], [np.nan, np.nan, 1]] * 20
    for imputed in rbm.impute(queries), rbm.inverse_transform(rbm.transform(queries)):
        np.testing.assert_allclose(imputed[:, 0], [20, 30] * 20, atol=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"visible": "bernoulli"}, "outside 0 to 1"),
        ({"visible": ["gaussian"]}, "2 columns"),
        ({"k": 0}, "k == 0"),
    ],
)
def test_fit_with_invalid_parameters_raises(options, message):
    with pytest.raises(ValueError, match=message):
        convolt.RBM(**options).fit([[0, 255], [3, 7]])
