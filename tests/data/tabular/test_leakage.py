"""Data leakage through repeated rows, and targets that are not one label in one column."""

import numpy as np
import pandas as pd
import pytest

from convolt import data
from convolt.errors import ConvoltError


def make_table(row_count, seed=0, column_count=5, level_count=None):
    random, shape = np.random.default_rng(seed), (row_count, column_count)
    values = random.integers(0, level_count, shape) if level_count else random.normal(size=shape)
    return pd.DataFrame(values).add_prefix("c").assign(label=random.choice(["a", "b"], row_count))


def get_row_set(samples):
    return {row.tobytes() for row in samples.inputs}


@pytest.mark.parametrize("target_type", [None, data.TargetType.NONE])
@pytest.mark.parametrize(("column_count", "copy_count"), [(5, 3), (5, 60), (1, 60)])
def test_test_rows_copied_from_training_are_not_trained_on(column_count, copy_count, target_type):
    train = make_table(300, column_count=column_count)
    test = pd.concat([train[:copy_count], make_table(40, 1, column_count)])
    dataset = data.open_data(train, test=test, target_type=target_type).load()
    assert len(dataset.test) == len(test)
    assert sorted(map(int, [*dataset.train.names, *dataset.validation.names])) == list(
        range(copy_count, 300)
    )
    assert any(f"{copy_count} of {len(test)} test rows repeat" in note for note in dataset.notes)


def test_validation_file_with_training_rows_is_not_trained_on(write_file):
    frame = make_table(100)
    write_file(frame[70:].to_csv(index=False), "valid.csv")
    dataset = data.open_data(write_file(frame[:80].to_csv(index=False), "train.csv").parent).load()
    assert (len(dataset.train), len(dataset.validation)) == (70, 30)


def test_test_table_that_is_shuffled_training_table_raises():
    train = make_table(100)
    with pytest.raises(ConvoltError, match="100 of 100 test rows repeat training rows"):
        data.open_data(train, test=train[::-1]).load()


@pytest.mark.parametrize(("column_count", "level_count"), [(3, 2), (3, 10), (10, 2)])
def test_low_cardinality_table_keeps_natural_repeats(column_count, level_count):
    train, test = (make_table(500, seed, column_count, level_count) for seed in (0, 1))
    dataset = data.open_data(train, test=test).load()
    assert (len(dataset.train) + len(dataset.validation), len(dataset.test)) == (500, 500)
    assert get_row_set(dataset.train) & get_row_set(dataset.test)


def test_mode_of_continuous_table_stays_in_every_split():
    train, test = make_table(300), make_table(100, 1)
    train.iloc[:90, :5] = test.iloc[:30, :5] = 0.0
    dataset = data.open_data(train, test=test).load()
    assert len(dataset.train) + len(dataset.validation) == 300
    assert len(get_row_set(dataset.train) & get_row_set(dataset.validation)) == 1


def test_oversampled_rows_stay_in_one_split():
    frame = make_table(300).assign(label=["rare"] * 10 + ["usual"] * 290)
    dataset = data.open_data(pd.concat([frame, *[frame[:10]] * 28])).load()
    assert not get_row_set(dataset.train) & get_row_set(dataset.validation)


@pytest.mark.parametrize(
    "labels",
    [
        ["rust", "scab", "rust scab", "scab rust"],
        ["rust", "scab", "rust; scab"],
        ["a|b", "b|c", "c|d|e"],
        ["['rust']", "['scab']", "['rust', 'scab']"],
    ],
)
def test_target_with_several_tags_raises(labels):
    frame = make_table(60).assign(label=np.resize(labels, 60))
    with pytest.raises(ConvoltError, match="Multi-label classification is not supported"):
        data.open_data(frame).load()
    assert len(
        data.open_data(frame, target_type=data.TargetType.CATEGORICAL).load().classes
    ) == len(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["good", "very good", "bad", "very bad"],
        ["light blue", "dark blue", "light red", "red", "blue"],
        ["Paris, France", "Lyon, France", "Rome, Italy"],
        ["A+", "A", "B+", "B", "N/A"],
    ],
)
def test_target_with_compound_names_is_accepted(labels):
    dataset = data.open_data(make_table(60).assign(label=np.resize(labels, 60))).load()
    assert set(dataset.classes) == set(labels)


@pytest.mark.parametrize(
    ("options", "target", "siblings"),
    [
        ({"dtype": int}, "cat", ["dog", "owl"]),
        ({"prefix": "pet"}, "pet_cat", ["pet_dog", "pet_owl"]),
        ({"prefix": "pet", "drop_first": True}, "pet_dog", ["pet_owl"]),
    ],
)
def test_target_with_one_hot_siblings_raises(options, target, siblings):
    indicators = pd.get_dummies(["cat", "dog", "owl"] * 20, **options)
    frame = make_table(60, level_count=2).drop(columns="label").join(indicators)
    with pytest.raises(ConvoltError, match=f"{siblings[-1]}.*one-hot target is not supported"):
        data.open_data(frame, target=target).load()
    dataset = data.open_data(frame, target=target, ignore=siblings).load()
    assert list(dataset.preprocessor.column_slices) == [f"c{index}" for index in range(5)]
