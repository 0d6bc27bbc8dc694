import importlib.util
import math
from xml.etree import ElementTree

import pytest

from benchmarks import publish
from benchmarks.__main__ import main
from benchmarks.frameworks import keras_models
from benchmarks.harness import chart, tables
from benchmarks.harness.results import BenchmarkResults, ModelResult
from benchmarks.workloads import generator, layers
from benchmarks.workloads.mobilenet import MOBILENET


@pytest.fixture
def results():
    def build_row(model, convolt, pytorch, tensorflow):
        samples = {"convolt": convolt, "pytorch": pytorch, "keras-tf": tensorflow}
        return ModelResult(model, samples | {"onnxruntime": [1.0]}, group="wide")

    rows = [build_row("a", [1.0, 2.0, 9.0], [4.0], [6.0]), build_row("b", [1.0], [9.0], [8.0])]
    return BenchmarkResults("2 cores", {"python": "3.14"}, {"predict": rows})


def test_markdown_table_ratios_use_medians_of_fastest_peer(results, tmp_path):
    results.save(tmp_path / "results.json")
    lines = tables.format_markdown(BenchmarkResults.load(tmp_path / "results.json")).splitlines()
    assert lines[-4:] == [
        "| `a` | 2.00 ±200% | 4.00 | 6.00 | 1.00 | 2.00 | 0.50 |",
        "| `b` | 1.00 | 9.00 | 8.00 | 1.00 | 8.00 | 1.00 |",
        "| **wide: geometric mean** |  |  |  |  | **4.00** | **0.71** |",
        "| **wide: worst** |  |  |  |  | **2.00** | **0.50** |",
    ]


def test_chart_bar_width_is_proportional_to_ratio(results):
    bars = ElementTree.fromstring(chart.render_svg(results, "predict")).findall(
        "{*}rect[@class='bar']"
    )
    assert float(bars[1].get("width")) == pytest.approx(4 * float(bars[0].get("width")))


def test_generator_seeded_draws_cover_every_layer_type():
    draws = [generator.generate_convolutional, generator.generate_recurrent]
    assert all(draw(7) == draw(7) != draw(8) for draw in draws)
    drawn = [layer for draw in draws for seed in range(80) for layer in draw(seed, True).layers]
    assert {type(layer) for layer in drawn} == set(layers.Layer.__args__) - {layers.SqueezeExcite}
    convolutions = [layer for layer in drawn if isinstance(layer, layers.Conv)]
    assert len({conv.kind for conv in convolutions}) == 4
    assert {conv.activation for conv in convolutions} > set(generator.ACTIVATIONS)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed.")
def test_torch_models_parameter_counts_match_keras():
    from benchmarks.frameworks import torch_models

    def count_trainable(workload):
        weights = torch_models.build_model(workload).parameters()
        return sum(weight.numel() for weight in weights if weight.requires_grad)

    # The benchmark itself compares the counts for every model that it runs.
    assert count_trainable(MOBILENET) == 5_483_032
    for workload in (
        generator.generate_convolutional(0, True),
        generator.generate_recurrent(0, True),
    ):
        weights = keras_models.build_model(workload).trainable_weights
        assert count_trainable(workload) == sum(math.prod(weight.shape) for weight in weights)


def test_main_single_model_saves_samples_and_prints_table(tmp_path, capsys):
    options = "--models mlp --contenders convolt --repeats 2 --seconds 0.01 --json"
    main([*options.split(), str(tmp_path / "results.json")])
    (row,) = BenchmarkResults.load(tmp_path / "results.json").measures["train"]
    assert len(row.samples["convolt"]) == 2
    assert f"| `mlp` | {tables.format_measurement(row, 'convolt')} |" in capsys.readouterr().out


def test_update_table_marked_region_gets_command_output(tmp_path):
    marker = "<!-- sum: python -c 'print(1 + 2)' -->\n"
    suffix = "<!-- end -->\n<!-- other: python -V -->\nkept\n<!-- end -->\n"
    page = tmp_path / "page.md"
    page.write_text(f"Title\n{marker}stale\n{suffix}")
    publish.update_table(page, "sum", tmp_path)
    assert page.read_text() == f"Title\n{marker}`python -c 'print(1 + 2)'`\n\n3\n{suffix}"
