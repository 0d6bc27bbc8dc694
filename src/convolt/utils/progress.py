"""Progress messages and progress bars, on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich import progress
from rich.console import Console

from convolt.utils.logging import status_logger


@dataclass(frozen=True)
class ProgressReporter:
    quiet: bool = False

    def log_info(self, message: str) -> None:
        if not self.quiet:
            status_logger.info(message)

    @contextmanager
    def show_bar(self, label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
        """Show a transient progress bar, and yield its `update(completed, total=None)` function."""
        # While the bar is shown, this console also prints log messages, which contain user text.
        console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        with progress.Progress(
            progress.TextColumn(label, markup=False),
            progress.BarColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=self.quiet or not console.is_terminal,
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda completed, total=None: bar.update(task, completed=completed, total=total)
