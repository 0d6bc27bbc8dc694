"""The warning about an input pipeline that is slower than the model."""

from collections.abc import Callable


class PipelineMonitor:
    """Detects steps that repeatedly wait for their batches. It never blocks."""

    _WARM_UP_STEP_COUNT = 2
    _MIN_STEP_COUNT = 6
    _MIN_TOTAL_WAIT_SECONDS = 0.25
    _MIN_WAIT_SECONDS = 0.005

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._step_count = -self._WARM_UP_STEP_COUNT
        self._starved_step_count = 0
        self._total_wait_seconds = 0.0
        self._last_arrival = 0.0
        self._is_done = False

    def record_fetch(self, request_time: float, arrival_time: float, is_idle: bool) -> None:
        """`is_idle` is whether the previous step had finished when the batch arrived."""
        wait_seconds, other_seconds = arrival_time - request_time, request_time - self._last_arrival
        self._last_arrival = arrival_time
        self._step_count += 1
        if self._step_count <= 0 or self._is_done:
            return
        self._total_wait_seconds += wait_seconds
        # The step overlaps the fetch, or `other_seconds` if a callback waits for it.
        self._starved_step_count += is_idle and wait_seconds > max(
            other_seconds, self._MIN_WAIT_SECONDS
        )
        has_enough_samples = (
            self._step_count >= self._MIN_STEP_COUNT
            and self._total_wait_seconds >= self._MIN_TOTAL_WAIT_SECONDS
        )
        if has_enough_samples and self._starved_step_count >= 0.8 * self._step_count:
            self._is_done = True
            self._warn(
                "the input pipeline takes longer than the training step, so the model waits for "
                "data. Load it once into arrays, or use convolt.images(path), "
                "PyDataset(workers=...) or tf.data's cache() and prefetch()."
            )
