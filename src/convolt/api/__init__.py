"""The public functions `train`, `load` and `images`, and `Run`.

Importing this package patches nothing: each entry point enables Convolt when it is called.
"""

from convolt.keras_integration.lifecycle import load_keras

# Keras selects its backend on first import, and every module here imports it.
load_keras()
