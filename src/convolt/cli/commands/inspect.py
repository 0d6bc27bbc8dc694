"""`convolt inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from convolt.cli.options import TrustOption
from convolt.errors import ConvoltError
from convolt.tasks.registry import check_stored_task, get_task
from convolt.utils.logging import status_logger

if TYPE_CHECKING:
    from convolt.report.explorer import ExplorerPage
    from convolt.runs import StoredRun


def inspect_model(
    source: Annotated[Path, typer.Argument(metavar="RUN|MODEL.keras")],
    image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The input image. [default: a run's sample]")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="PAGE.html", help="[default: RUN/layers.html or MODEL.layers.html]"),
    ] = None,
    pixel_max: Annotated[
        float | None,
        typer.Option(metavar="N", help="The value of white that MODEL.keras expects: 1 or 255."),
    ] = None,
    no_images: Annotated[
        bool, typer.Option("--no-images", help="Omit all data samples from the page.")
    ] = False,
    trust: TrustOption = False,
) -> None:
    """Trace an image through a model, layer by layer. It writes an interactive page.

    \b
    convolt inspect runs/fashion
    convolt inspect model.keras --image shoe.png --out shoe.html
    """
    if not source.exists():
        raise ConvoltError(f"{source} does not exist. Give a run directory or a .keras file.")
    if pixel_max is not None and not (pixel_max > 0 and source.is_file()):
        raise ConvoltError("--pixel-max takes a number above 0, and is for a .keras file only.")
    from convolt import keras_integration

    keras_integration.enable()
    from convolt.data import TargetType
    from convolt.report.explorer import inspect
    from convolt.report.page import validate_page_path
    from convolt.runs import open_model, open_run
    from convolt.runs.reader import LAYERS_FILE

    default = source / LAYERS_FILE if source.is_dir() else source.with_suffix(".layers.html")
    out = validate_page_path(out or default)
    if source.is_dir():
        run = open_run(source, trust)
        check_stored_task(run.metadata.task, source)
        has_class_targets = get_task(run.metadata.task).target_type is TargetType.CATEGORICAL
        classes = run.metadata.classes if has_class_targets else None
        sample, notes = (None, []) if no_images else _select_input(run, image, classes)
        title = f"{run.metadata.model} on {run.metadata.data}"
        page = inspect(run.model, sample, classes, title=title, notes=notes)
    else:
        model = open_model(source, trust)
        image = None if no_images else image
        page = inspect(model, image, pixel_max=pixel_max, title=source.stem)
    _print_layer_table(page)
    page.save(out)
    for message in (*page.notes, f"Wrote {out}"):
        status_logger.info(message)


def _select_input(
    run: StoredRun, image: Path | None, classes: list[str] | None
) -> tuple[Any, list[str]]:
    """The input to trace, and the notes about it for the page."""
    from convolt.data import ImagePreprocessor
    from convolt.report.explorer.inputs import read_image

    if image is None:
        if not (samples := run.samples):
            return None, []
        inputs, labels = samples
        if classes is None:
            return inputs[0], []
        return inputs[0], [f"The input is labelled “{classes[labels[0]]}”."]
    if run.metadata.preprocessing["kind"] != ImagePreprocessor.kind:
        raise ConvoltError(f"{run.directory} was not trained on images. Omit --image.")
    return read_image(image, ImagePreprocessor.from_json(run.metadata.preprocessing)), []


def _print_layer_table(page: ExplorerPage) -> None:
    from convolt.utils.tables import print_table

    table = [["Layer", "Output", "Parameters", "Multiplications", "Receptive field", "Runs on"]]
    for row in page.layers:
        multiplications = "?" if row.multiplications is None else f"{row.multiplications:,}"
        engine = "Convolt" if row.accelerated else "XLA"
        table.append(
            [row.name, row.shape, row.parameters, multiplications, row.receptive_field, engine]
        )
    table.append(["Total", "", f"{page.parameters:,}", f"{page.multiplications:,}", "", ""])
    print_table(table, right_aligned={2, 3, 4})
