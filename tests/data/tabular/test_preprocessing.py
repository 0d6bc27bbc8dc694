"""Offsets, outliers, codes and respelled values, checked against the source values."""

import json

import numpy as np
import pandas as pd
import pytest

from convolt import data
from convolt.errors import ConvoltError

ROW_COUNT = 400


@pytest.fixture
def random():
    return np.random.default_rng(0)


def load_table(columns, validation=0, **options):
    frame = pd.DataFrame(columns)
    if "target" not in frame:
        frame["label"] = np.resize(["a", "b"], len(frame))
    return data.open_data(frame, **options).load(validation)


def encode_inputs(inputs, dataset):
    record = json.loads(json.dumps(dataset.preprocessor.to_json()))
    preprocessor = data.deserialize_preprocessor(record)
    assert preprocessor == dataset.preprocessor
    return np.concatenate([batch.inputs for batch in data.stream_inputs(inputs, preprocessor)])


def standardize_inputs(dataset):
    return (dataset.train.inputs - dataset.preprocessor.mean) / dataset.preprocessor.std


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 10), (-5e6, 0.5), (51.5, 1e-5), (1e12, 9)])
def test_column_with_large_offset_keeps_its_variation(random, offset, scale):
    values = offset + scale * random.normal(size=ROW_COUNT)
    dataset = load_table({"reading": values})
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(standardize_inputs(dataset)[:, 0], expected, atol=1e-4)
    decoded = dataset.preprocessor.decode(encode_inputs(pd.DataFrame({"reading": values}), dataset))
    np.testing.assert_allclose(decoded[:, 0], values, rtol=0, atol=1e-5 * scale)


def test_series_with_large_offset_keeps_its_variation(random):
    series = random.normal(size=(20, 6, 2)) + np.array([0, 1.7e9])
    dataset = data.open_data((series, [0, 1] * 10), kind="series").load(0)
    expected = (series - series.mean(axis=(0, 1))) / series.std(axis=(0, 1))
    np.testing.assert_allclose(standardize_inputs(dataset), expected, atol=1e-4)
    np.testing.assert_array_equal(encode_inputs(series, dataset), dataset.train.inputs)


def test_ordinary_table_stores_no_transform(random):
    dataset = load_table({"x": random.gamma(1, size=ROW_COUNT), "target": random.random(ROW_COUNT)})
    record = dataset.preprocessor.to_json()
    assert record.keys() == {"kind", "header", "target", "mean", "spread", "features", "ranges"}
    assert record["features"][0].keys() == {"name", "categories", "fill", "flagged"}


@pytest.mark.parametrize(
    "extremes",
    [[9999999] * 4, [-999] * 160, [-9999, 9999] * 20, [1e12], np.geomspace(1e4, 1e9, 12)],
)
def test_column_with_extreme_values_is_not_flattened(random, extremes):
    values = random.normal(50, 10, ROW_COUNT).round(1)
    values[: len(extremes)] = extremes
    dataset = load_table({"score": values})
    ordinary = standardize_inputs(dataset)[len(extremes) :, 0]
    assert ordinary.std() > 0.3
    assert np.corrcoef(ordinary, values[len(extremes) :])[0, 1] == pytest.approx(1)
    encoded = encode_inputs(pd.DataFrame({"score": values}), dataset)
    assert len(np.unique(encoded, axis=0)) == len(np.unique(values))


def test_rating_with_sentinels_gets_an_indicator_for_each():
    ratings = np.resize([1, 2, 3, 4, 5, 3, 98, 99], ROW_COUNT)
    (feature,) = load_table({"rating": ratings}).preprocessor.features
    assert feature.encoded_names == ["rating", "rating is 98", "rating is 99"]


def test_heavy_tail_that_predicts_the_target_stays_linear(random):
    values = random.lognormal(0, 2.5, ROW_COUNT)
    dataset = load_table({"budget": values, "target": 3 * values})
    np.testing.assert_allclose(dataset.train.inputs[:, 0], values, rtol=1e-6)


@pytest.mark.parametrize("price", [999, 999.99, 99999])
def test_load_target_of_positive_nines_is_kept_with_note(random, price):
    targets = np.where(np.arange(ROW_COUNT) % 20, random.integers(5, 60, ROW_COUNT), price)
    dataset = load_table({"x": random.random(ROW_COUNT), "target": targets})
    np.testing.assert_array_equal(dataset.train.labels, targets)
    assert any(f"{price} is far from all others" in note for note in dataset.notes)


def test_target_with_sentinel_is_missing(random):
    targets = random.normal(20, 3, ROW_COUNT)
    targets[:8] = [-999] * 7 + [9999999]
    columns = {"x": random.random(ROW_COUNT), "target": targets}
    dataset = load_table(columns)
    np.testing.assert_array_equal(dataset.train.labels, targets[8:])
    samples, _ = data.load_evaluation_samples(pd.DataFrame(columns), dataset.preprocessor, ())
    np.testing.assert_array_equal(samples.labels, targets[8:])


@pytest.mark.parametrize(
    ("name", "category_count"),
    [
        *((name, 12) for name in ("zip", "ZIP Code", "homePostcode", "PLZ", "store_id", "zip5")),
        *((name, 0) for name in ("price", "lines_of_code", "zip_size", "humid")),
    ],
)
def test_integer_column_with_code_name_is_categorical(random, name, category_count):
    codes = random.choice(random.integers(10000, 99999, 12), ROW_COUNT)
    (feature,) = load_table({name: codes}).preprocessor.features
    assert len(feature.categories or ()) == category_count


def test_code_column_with_many_values_keeps_them_all():
    codes = np.tile(np.arange(150) * 37 + 10000, 4)
    assert load_table({"zip": codes}).preprocessor.shape == (150,)


def test_categorical_option_overrides_inference(random):
    columns = {"area": random.choice([7, 30, 12], ROW_COUNT), "user_id": np.arange(ROW_COUNT) % 40}
    column_slices = load_table(columns, categorical=["AREA", "2"]).preprocessor.column_slices
    assert column_slices == {"area": slice(0, 3), "user_id": slice(3, 43)}


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        (pd.DataFrame({"x": [1, 2]}), None, "--categorical area: .* no such column"),
        (np.zeros((2, 8, 8), np.uint8), "images", "not for images"),
        (np.zeros((2, 8, 2)), "series", "not for series"),
    ],
)
def test_categorical_option_without_such_column_raises(inputs, kind, message):
    with pytest.raises(ConvoltError, match=message):
        data.open_data((inputs, [0, 1]), kind=kind, categorical=["area"])


BOOLEAN_SPELLINGS = [(True, False), (1, 0), ("yes", "no"), ("Y", "N"), ("TRUE", "FALSE")]


@pytest.mark.parametrize("trained", BOOLEAN_SPELLINGS)
@pytest.mark.parametrize("given", [*BOOLEAN_SPELLINGS, ("1.0", "0.0"), (1.0, 0.0), ("y", "n")])
def test_boolean_in_another_spelling_is_encoded_alike(trained, given, capsys):
    dataset = load_table({"member": list(trained) * 10})
    encoded = encode_inputs(pd.DataFrame({"member": given}), dataset)
    np.testing.assert_array_equal(encoded, dataset.train.inputs[:2])
    assert not capsys.readouterr().err


def test_code_without_leading_zeros_matches_its_category():
    dataset = load_table({"area": ["02134", "00501", "10001"] * 10})
    encoded = encode_inputs(pd.DataFrame({"area": ["2134", "501.0", "10001"]}), dataset)
    np.testing.assert_array_equal(encoded, dataset.train.inputs[:3])
    assert dataset.preprocessor.shape == (3,)


def test_category_that_only_resembles_a_boolean_matches_no_number():
    dataset = load_table({"sex": ["F", "M"] * 10})
    encoded = encode_inputs(pd.DataFrame({"sex": ["0", "1", "f"]}), dataset)
    assert encoded.tolist() == [[0, 0], [0, 0], [1, 0]]


def test_boolean_target_in_another_spelling_is_scored():
    dataset = load_table({"x": np.linspace(0, 1, 20), "target": [True, False] * 10})
    frame = pd.DataFrame({"x": [0.1, 0.2], "target": [1, 0]})
    samples, _ = data.load_evaluation_samples(frame, dataset.preprocessor, dataset.classes)
    assert [dataset.classes[index] for index in samples.labels] == ["True", "False"]


def test_unseen_and_out_of_range_values_are_logged_once_per_call(random, capsys):
    columns = {"mass": random.uniform(500, 6000, 20), "town": ["Oslo", "Lima"] * 10}
    dataset = load_table(columns)
    encode_inputs(pd.DataFrame(columns), dataset)
    assert not capsys.readouterr().err

    frame = pd.DataFrame({"mass": [3.5, 3000, 1e5] * 100, "town": ["Kyiv", "Oslo", ""] * 100})
    encode_inputs([frame, frame], dataset)
    unseen, out_of_range = capsys.readouterr().err.splitlines()
    assert "'town'" in unseen and unseen.endswith(": 'Kyiv' (200).")
    assert "'mass'" in out_of_range and "in 400 of" in out_of_range

    data.load_evaluation_samples(frame.assign(label="a"), dataset.preprocessor, dataset.classes)
    unseen, out_of_range = capsys.readouterr().err.splitlines()
    assert "'Kyiv' (100)" in unseen and "in 200 of" in out_of_range


def test_series_out_of_range_is_logged(random, capsys):
    series = random.normal(size=(20, 6, 2))
    dataset = data.open_data((series, [0, 1] * 10), kind="series").load(0)
    encode_inputs(series + np.array([0, 100]), dataset)
    (message,) = capsys.readouterr().err.splitlines()
    assert "Channel 2" in message and "in 120 of" in message
