"""The `Page` class, and template rendering."""

import html
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from numpy.typing import NDArray

from convolt.errors import ConvoltError
from convolt.report.formatting import (
    format_duration,
    format_number,
    format_percent,
    format_shape,
    redact_paths,
)
from convolt.runs.reader import METADATA_FILE, REPORT_FILE
from convolt.utils.atomic_write import write_atomically

Array = NDArray[Any]


@dataclass(frozen=True)
class Page:
    """One self-contained HTML document. As a notebook cell's value, it displays itself."""

    html: str = field(repr=False)

    def save(self, path: str | Path) -> None:
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return embed_in_iframe(self.html)


def validate_page_path(path: Path) -> Path:
    """Return `path` if a page can be written there without replacing a model, data or report."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConvoltError(f"The page's name must end in .html, but is {path}.")
    if path.name.lower() == REPORT_FILE and path.with_name(METADATA_FILE).exists():
        raise ConvoltError(f"{path} is the run's own report. Choose another name.")
    if not path.parent.is_dir():
        raise ConvoltError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    return path


def embed_in_iframe(document: str) -> str:
    """Wrap `document` in an iframe, which isolates its styles from the notebook's."""
    return (
        '<iframe title="Convolt" sandbox="allow-scripts" style="width:100%;height:48rem;border:0" '
        f'srcdoc="{html.escape(document)}"></iframe>'
    )


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("convolt.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=format_percent,
        duration=format_duration,
        redact_paths=redact_paths,
        number=format_number,
        shape=format_shape,
        count="{:,}".format,
    )
    return environment
