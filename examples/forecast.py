"""An LSTM that forecasts the next value of a series from the last 60.

The series is the last column of a CSV file, oldest row first. Plain Keras; to run it on Convolt's
engine: convolt run examples/forecast.py SERIES.csv
"""

import sys

import keras
import numpy as np
import pandas as pd
from keras import layers

WINDOW_LENGTH = 60

series = pd.read_csv(sys.argv[1]).iloc[:, -1].to_numpy("float32")
windows = np.lib.stride_tricks.sliding_window_view(series, WINDOW_LENGTH + 1)
x, y = windows[:, :-1, None], windows[:, -1]

# The last fifth is the test split. To avoid data leakage, the normalization excludes it too.
train_count = len(windows) * 4 // 5
mean, variance = y[:train_count].mean(), y[:train_count].var()

model = keras.Sequential(
    [
        keras.Input((WINDOW_LENGTH, 1)),
        layers.Normalization(mean=mean, variance=variance),
        layers.LSTM(64),
        layers.Dense(1),
        layers.Normalization(mean=mean, variance=variance, invert=True),
    ]
)
model.compile("adam", "mse")
model.fit(x[:train_count], y[:train_count], epochs=20)

forecast = model.predict(x[train_count:])[:, 0]
targets, last_values = y[train_count:], x[train_count:, -1, 0]
print(f"MAE of the LSTM:                 {np.abs(forecast - targets).mean():.2f}")
print(f"MAE of the persistence forecast: {np.abs(last_values - targets).mean():.2f}")
