"""A real notebook in a real kernel: train, interrupt, run the same cell again."""

import sys

import nbformat
from nbclient import NotebookClient

SET_UP = """
import convolt
convolt.enable()
"""
MODEL = """
import numpy as np
from tensorflow import keras
x = np.random.default_rng(0).normal(size=(4096, 8, 8, 1))
y = x.mean(axis=(1, 2))
model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Conv2D(4, 3), keras.layers.Flatten(),
                          keras.layers.Dense(1)])
model.compile("adam", "mse")
epochs = 1
"""
TRAIN = "history = model.fit(x, y, epochs=epochs).history"
INTERRUPTED = """
import _thread, threading
first_loss, epochs = history["loss"][0], 1_000_000
threading.Timer(0.5, _thread.interrupt_main).start()
"""
AGAIN = "steps, epochs = int(model.optimizer.iterations.numpy()), 1"
CHECK = """
assert steps > 128 and model.optimizer.iterations.numpy() == steps + 128
assert history["loss"][0] < first_loss / 2
"""


def test_fit_in_notebook_survives_interrupt(tmp_path, monkeypatch):
    monkeypatch.delenv("KERAS_BACKEND")
    sources = [SET_UP, MODEL, TRAIN, INTERRUPTED + TRAIN, AGAIN, TRAIN, CHECK]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = NotebookClient(notebook, timeout=120, allow_error_names=["KeyboardInterrupt"])
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable
    client.execute(cwd=tmp_path, cleanup_kc=True)

    errors = [[out.ename for out in cell.outputs if "ename" in out] for cell in notebook.cells]
    assert errors == [[], [], [], ["KeyboardInterrupt"], [], [], []]
    assert "128/128" in "".join(out.text for out in notebook.cells[5].outputs)
