"""The registered tasks, and the selection of one. Importing this module does not import Keras."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from convolt.errors import ConvoltError
from convolt.utils.option_errors import check_option, format_option

if TYPE_CHECKING:
    from convolt.data import TargetType
    from convolt.tasks.base import Task

# Of the tasks with the same target type, the first is the default.
_TASK_MODULES = {
    "classify": "convolt.tasks.classification",
    "regress": "convolt.tasks.regression",
    "reconstruct": "convolt.tasks.reconstruction",
}
TASK_NAMES = tuple(_TASK_MODULES)


def get_task(name: str) -> Task:
    check_option("task", name, name in TASK_NAMES, f"one of {', '.join(TASK_NAMES)}")
    task: Task = import_module(_TASK_MODULES[name]).TASK
    return task


def find_requested_task(name: str | None, model_family: str | None) -> Task | None:
    """The task that the requested model implies, or else the task `name`, if either is given."""
    named_task = None if name is None else get_task(name)
    implied_tasks = (task for task in _load_tasks() if model_family in task.model_families)
    return next(implied_tasks, named_task)


def get_default_task(target_type: TargetType) -> Task:
    return next(task for task in _load_tasks() if task.target_type is target_type)


def check_task_options(task: Task, options: Mapping[str, object]) -> None:
    """Reject each task-specific option that has a true value and that `task` does not support."""
    for name, value in options.items():
        if value and name not in task.supported_options:
            uses = [
                other.name + (f" (--model {other.default_model})" if other.default_model else "")
                for other in _load_tasks()
                if name in other.supported_options
            ]
            raise ConvoltError(
                f"{format_option(name)} requires the task {' or '.join(uses)}, not {task.name}."
            )


def check_stored_task(name: str, run_directory: Path) -> None:
    """Reject a run that a later release trained for a task that this one does not have."""
    if name not in TASK_NAMES:
        raise ConvoltError(
            f"{run_directory} has task {name!r}, and this Convolt supports "
            f"{', '.join(TASK_NAMES)}. Upgrade Convolt to open it."
        )


def _load_tasks() -> list[Task]:
    return [get_task(name) for name in TASK_NAMES]
