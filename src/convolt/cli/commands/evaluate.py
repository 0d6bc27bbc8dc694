"""`convolt evaluate`."""

import json
from typing import Annotated

import typer

from convolt.cli.options import (
    LabelFromOption,
    RunArgument,
    TargetOption,
    TrustOption,
)


def evaluate_run(
    run_directory: RunArgument,
    data: Annotated[str, typer.Argument(help="Labelled data; its test split, if it has one.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    target: TargetOption = None,
    label_from: LabelFromOption = None,
    trust: TrustOption = False,
) -> None:
    """Evaluate a run on labelled data.

    \b
    convolt evaluate runs/photos new-photos/
    """
    from convolt.api.run import load
    from convolt.evaluation.metrics import format_metrics
    from convolt.training.options import get_single_target

    column = get_single_target(target)
    result = load(run_directory, trust=trust).evaluate(data, target=column, label_from=label_from)
    metrics = {name: value for name, value in result.items() if isinstance(value, float)}
    print(
        json.dumps(result)
        if as_json
        else f"{format_metrics(metrics)} on {result['count']:,} inputs"
    )
