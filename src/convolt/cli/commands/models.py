"""`convolt models`."""

from typing import Annotated

import typer

from convolt.errors import ConvoltError


def list_models(
    name: Annotated[str | None, typer.Argument(help="Print this model as Keras source.")] = None,
) -> None:
    """List the models, or print one as a file to edit.

    \b
    convolt models cnn-64-64 > mine.py
    convolt train fashion-mnist --model mine.py
    """
    from convolt.models.registry import MODELS, get_model_entry
    from convolt.utils.tables import print_table

    if name is None:
        print_table([(key, entry.summary) for key, entry in MODELS.items()])
        return
    entry = get_model_entry(name)
    if entry.family == "rbm":
        raise ConvoltError("rbm is not trained as a Keras model. From Python, use convolt.RBM.")
    if entry.family == "backbone":
        raise ConvoltError(
            f"{name} is a pretrained backbone, with no short source to edit. "
            "`convolt models cnn` prints a network to train from scratch."
        )
    print(entry.source, end="")
