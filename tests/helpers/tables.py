"""A small table with correlated columns and a minority class."""

import numpy as np
import pandas as pd


def build_bird_table():
    random = np.random.default_rng(0)
    is_minority = np.arange(200) % 5 == 0
    wing = random.normal(np.where(is_minority, 30, 20), 2).round(1)
    columns = {
        "id": np.arange(200),
        "wing": wing,
        "mass": (wing * 100 + random.normal(0, 40, 200)).astype(int),
    }
    columns |= {
        "coat": np.where(is_minority, "grey, dark", random.choice(["red", "white"], 200)),
        "site": "bay",
    }
    return pd.DataFrame(columns | {"kind": np.where(is_minority, "-ve", "NA")})
