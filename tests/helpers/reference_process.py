"""Runs functions on stock Keras, in a long-lived process that never imports Convolt."""

import os
import pickle
import subprocess
import sys
import traceback

import cloudpickle


class ReferenceProcess:
    def __init__(self, backend):
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def run_function(self, function, *arguments, **options):
        # By value, because importing the test module would import Convolt.
        module = sys.modules[function.__module__]
        cloudpickle.register_pickle_by_value(module)
        try:
            request = cloudpickle.dumps((function, arguments, options))
        finally:
            cloudpickle.unregister_pickle_by_value(module)
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        error, result = pickle.load(self._process.stdout)
        assert error is None, f"The reference process failed:\n{error}"
        return result

    def close(self):
        self._process.kill()
        self._process.communicate()


def serve_requests():
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import keras

    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        try:
            function, arguments, options = pickle.loads(request)
            keras.utils.set_random_seed(0)
            response = pickle.dumps((None, function(*arguments, **options)))
            assert "convolt" not in sys.modules, "The function imported Convolt."
        except Exception:
            response = pickle.dumps((traceback.format_exc(), None))
        responses.write(response)
        responses.flush()


if __name__ == "__main__":
    serve_requests()
