import json

import numpy as np
import pandas as pd
import pytest

from convolt import data
from convolt.errors import ConvoltError


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "PassengerId": random.permutation(1000)[:60],
            "name": [f"person {n}" for n in range(60)],
            "joined": [f"2024-05-{n % 9 + 10}" for n in range(60)],
            "planet": "Earth",
            "height": np.where(np.arange(60) % 7, random.normal(1.7e-9, 1e-10, 60), np.nan),
            "port": random.choice(["Cork", "Hull"], 60),
            "fare": random.gamma(2, 20, 60).round(2),
            "fate": ["lost", "saved", "saved"] * 20,
        }
    )


def encode_inputs(inputs, dataset):
    record = json.loads(json.dumps(dataset.preprocessor.to_json()))
    batches = data.stream_inputs(inputs, data.deserialize_preprocessor(record))
    return np.concatenate([batch.inputs for batch in batches])


def test_load_mixed_columns_encodes_and_describes_each(frame, write_file):
    dataset = data.open_data(write_file(frame.to_csv()), target="Fate").load()
    assert dataset.preprocessor.column_slices == {
        "height": slice(0, 2),
        "port": slice(2, 4),
        "fare": slice(4, 5),
    }
    assert {note.partition(":")[0] for note in dataset.notes} == {"1", *frame.columns}
    assert dataset.classes == ("lost", "saved") and dataset.train.inputs.dtype == np.float32


def test_load_statistics_use_only_training_rows(frame):
    dataset = data.open_data(frame, target="last").load(0.3)
    train = frame.iloc[list(map(int, dataset.train.names))]
    height = train.height.fillna(train.height.median())
    preprocessor = dataset.preprocessor
    np.testing.assert_allclose(dataset.train.inputs[:, 0], height, rtol=1e-6)
    np.testing.assert_allclose(
        preprocessor.mean[::4], [height.mean(), train.fare.mean()], rtol=1e-5
    )
    np.testing.assert_allclose(preprocessor.std[:2], [height.std(ddof=0), 1], rtol=1e-5)


def test_stream_inputs_reordered_columns_and_unseen_values_are_encoded(frame, write_file):
    dataset = data.open_data(frame, target="fate").load()
    inputs = encode_inputs(
        write_file("FARE;extra;Port;height\n7,5;x;hull;NA\n;y;Oslo;2\n"), dataset
    )
    height, _, fare = (feature.fill_value for feature in dataset.preprocessor.features)
    np.testing.assert_allclose(inputs, [[height, 1, 0, 1, 7.5], [2, 0, 0, 0, fare]], rtol=1e-6)
    with pytest.raises(ConvoltError, match=r"lacks columns.*'port'"):
        encode_inputs(frame.drop(columns="port"), dataset)


@pytest.mark.parametrize("target", [0, 2])
def test_stream_inputs_headerless_table_matches_by_position(write_file, target):
    values = np.random.default_rng(0).normal(size=(20, 2)).round(3)
    with_target = np.insert(values, target, np.arange(20) % 2, axis=1)

    def write_rows(rows):
        return write_file(pd.DataFrame(rows).to_csv(header=False, index=False))

    dataset = data.open_data(write_rows(with_target), target=str(target + 1)).load(0)
    assert dataset.classes == ("0", "1")
    for rows in (with_target, values):
        np.testing.assert_allclose(encode_inputs(write_rows(rows), dataset), values, rtol=1e-6)
        np.testing.assert_allclose(encode_inputs(rows, dataset), values, rtol=1e-6)


def test_load_target_type_is_inferred_unless_explicit(frame):
    assert data.open_data(frame, target="fare").load(0).train.labels == pytest.approx(frame.fare)
    frame, options = frame.assign(stars=[1, 2, 5] * 20), {"target": "stars", "ignore": ["FATE"]}
    assert data.open_data(frame, **options).load().classes == ("1", "2", "5")
    regression = data.open_data(frame, **options, target_type=data.TargetType.CONTINUOUS).load()
    assert (
        set(regression.train.labels) == {1, 2, 5}
        and "fate" not in regression.preprocessor.column_slices
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--target.*'fate'"),
        ({"target": "fat"}, "no such column"),
        ({"target": "name"}, "only one row"),
        ({"target": "fate", "ignore": ["x"]}, "--ignore x"),
    ],
)
def test_load_invalid_column_option_raises(frame, options, message):
    with pytest.raises(ConvoltError, match=message):
        data.open_data(frame, **options).load()


def test_load_rows_without_target_are_skipped(frame, write_file):
    frame.loc[3, "fate"] = None
    path = write_file(frame.to_csv(index=False, na_rep="NA"))
    dataset = data.open_data(path, target="fate").load()
    assert dataset.skipped == (data.SkippedInput("row 4", "no target"),)
    samples, skipped = data.load_evaluation_samples(path, dataset.preprocessor, dataset.classes)
    assert len(samples) == 59 and tuple(skipped) == dataset.skipped


def test_load_unlabelled_test_table_raises_only_if_explicit(frame, write_file):
    train = write_file(frame.to_csv(index=False), "train.csv")
    test = write_file(frame.drop(columns="fate").to_csv(index=False), "test.csv")
    assert data.open_data(train.parent, target="fate").load().test is None
    with pytest.raises(ConvoltError, match="no labels"):
        data.open_data(train, test=test, target="fate").load()


def test_load_duplicate_and_grouped_rows_share_a_split(frame):
    validation_names = (
        data.open_data(pd.concat([frame, frame]), target="fate").load(0.3).validation.names
    )
    assert len({int(name) % 60 for name in validation_names}) * 2 == len(validation_names)
    validation_names = (
        data.open_data(frame, target="fate").load(0.3, group="joined").validation.names
    )
    assert set(frame.joined[list(map(int, validation_names))]).isdisjoint(
        frame.joined.drop(map(int, validation_names))
    )


def test_load_synthetic_rows_are_only_in_training(frame):
    synthetic = frame[:30].assign(fare=frame.fare[:30] + 1, synthetic=1)
    combined = pd.concat([frame.assign(synthetic=0), synthetic])
    baseline, dataset = (
        data.open_data(rows, test=rows.assign(fare=rows.fare + 7), target="fate").load(0.2)
        for rows in (frame, combined)
    )
    assert dataset.validation.names == baseline.validation.names
    assert dataset.preprocessor.mean == baseline.preprocessor.mean
    assert (len(dataset.train), len(dataset.test)) == (len(baseline.train) + 30, 60)


def test_load_ucr_files_reads_one_series_per_row(write_files):
    values = np.random.default_rng(0).normal(size=(8, 30))
    lines = [
        "".join(f" {value: .7e}" for value in (n % 2 + 1, *row)) for n, row in enumerate(values)
    ]
    root = write_files(
        **{
            "Gun_TRAIN.txt": "\n".join(lines[:6]),
            "Gun_TEST.txt": "\n".join(lines[6:]),
            "Gun.txt": "About",
        }
    )
    dataset = data.open_data(root, kind="series").load()
    assert dataset.classes == ("1", "2") and dataset.test.labels.tolist() == [0, 1]
    np.testing.assert_allclose(dataset.test.inputs[..., 0], values[6:], rtol=1e-6)
    np.testing.assert_equal(encode_inputs(root / "Gun_TEST.txt", dataset), dataset.test.inputs)


def test_load_series_with_missing_steps_interpolates():
    series = np.random.default_rng(0).normal(size=(8, 5, 3))
    series[0, :, 1] = [1, np.nan, 3, np.nan, np.nan]
    dataset = data.open_data((series, [0, 1] * 4), kind="series").load(0)
    assert dataset.train.inputs[0, :, 1].tolist() == [1, 2, 3, 3, 3]
    np.testing.assert_allclose(encode_inputs(series[1], dataset)[0], series[1], rtol=1e-6)
    with pytest.raises(ConvoltError, match=r"\(samples, 5, 3\)"):
        encode_inputs(series[:, :4], dataset)


def test_load_none_in_data_frame_is_missing(frame):
    frame.loc[0, "port"] = None
    assert data.open_data(frame, target="fate").load(0).train.inputs[0, 2:4].tolist() == [0, 0]


def test_load_test_table_equal_to_another_split_does_not_leak(frame, write_file):
    train = write_file(frame[:40].to_csv(index=False), "train.csv")
    valid = write_file(frame[40:].to_csv(index=False), "valid.csv")
    dataset = data.open_data(train.parent, test=valid, target="fate").load()
    assert (len(dataset.train) + len(dataset.validation), len(dataset.test)) == (40, 20)
    with pytest.raises(ConvoltError, match="are the training rows"):
        data.open_data(train, test=train, target="fate")


def test_load_synthetic_rows_with_changed_split_raises(frame):
    combined = pd.concat(
        [frame.assign(synthetic=0), frame.assign(fare=frame.fare + 1, synthetic=1)]
    )
    with pytest.raises(ConvoltError, match="With --group"):
        data.open_data(combined, target="fate").load(group="joined")
    shuffled = data.open_data(combined.sample(frac=1, random_state=0), target="fate")
    with pytest.raises(ConvoltError, match="shuffled"):
        shuffled.load()
    assert len(shuffled.load(0).train) == 120


def test_target_type_many_integer_labels_is_categorical(frame):
    numbers = np.arange(60) % 30
    assert data.open_data(frame.assign(label=numbers)).target_type is data.TargetType.CATEGORICAL
    assert (
        data.open_data((np.ones((60, 9, 2)), numbers), kind="series").target_type
        is data.TargetType.CATEGORICAL
    )
    assert (
        data.open_data(frame.assign(age=numbers), target="age").target_type
        is data.TargetType.CONTINUOUS
    )
    with pytest.raises(ConvoltError, match="--task regress"):
        data.open_data(frame.assign(stars=[1, 2] * 29 + [1, 5]), target="stars").load()


def test_stream_inputs_total_row_is_dropped_with_note(frame, write_file):
    preprocessor = data.open_data(frame, target="fate").load().preprocessor
    (batch,) = data.stream_inputs(
        write_file("port,fare,height\nHull,1,2\nTotal,1,2\n"), preprocessor
    )
    assert batch.names == ["1"] and "line 3" in batch.notes[0]


def test_load_cells_with_units_adds_note(write_file):
    rows = [f"{30 + row / 4} mm,{row * 7 % 5},{'ab'[row % 2]}" for row in range(24)]
    notes = data.open_data(write_file("\n".join(["bill,age,label", *rows]))).load().notes
    assert [note for note in notes if "unit" in note] == [
        "bill: cells like '30.0 mm' are text. For numbers, remove the unit."
    ]
