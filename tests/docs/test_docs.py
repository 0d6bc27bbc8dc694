"""The manual's links, paths and names exist, its commands parse, and its examples run."""

import ast
import contextlib
import itertools
import re
import shlex
from pathlib import Path

import pytest
import typer

from convolt.cli.app import create_application, main

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORY = ROOT / "src/convolt"
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    "CHANGELOG.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]
DEVELOPER_PAGES = ["CONTRIBUTING.md", "docs/architecture.md"]
# The examples in the help text are alternatives, and cannot run in sequence.
RUNNABLE_PAGES = [page for page in PAGES if page != "docs/commands.md"]
# These need a download, TensorFlow, a GPU or several machines. The tests of backbones, export and
# distributed training cover them where possible.
SKIPPED_EXAMPLE = re.compile(r"mobilenet|onnx|cuda|--coordinator")

BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
COMMAND = re.compile(r"(?m)^(?:\$ |srun |\S*python\S* -m |\S+/)?convolt (.*)")


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def read_prose(page):
    return BLOCK.sub("", read_page(page))


def parse_commands(code):
    """The arguments of each `convolt` line, and the file that its output is redirected to."""
    for line in COMMAND.findall(code.replace("\\\n", " ")):
        words = shlex.split(line, comments=True)
        arguments = list(itertools.takewhile(lambda word: word not in (">", "|", "&&"), words))
        yield arguments, words[words.index(">") + 1] if ">" in words else None


def list_examples(page):
    return [
        (language, code)
        for language, code in BLOCK.findall(read_page(page))
        if (language == "python" or COMMAND.search(code)) and not SKIPPED_EXAMPLE.search(code)
    ]


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r'(?:\]\(|src=")(?!\w+:)([^)"\s]+)', read_prose(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        is_section = anchor and target.suffix == ".md"
        if not target.exists() or (is_section and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


@pytest.mark.parametrize("page", PAGES)
def test_quoted_source_paths_exist(page):
    """A path is relative to the repository, the package or `keras_integration`."""
    bases = [ROOT, SOURCE_DIRECTORY, SOURCE_DIRECTORY / "keras_integration"]
    paths = re.findall(r"`(?:python |pytest )?([\w./-]+(?:/[\w./-]*|\.py))`", read_prose(page))
    if page not in DEVELOPER_PAGES:
        # The other pages also quote the user's files, such as `cats/1.jpg` and `model.py`.
        paths = [path for path in paths if re.match(r"(src|tests|examples)/|.*/.*\.py$", path)]
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []


@pytest.mark.parametrize("page", DEVELOPER_PAGES)
def test_quoted_identifiers_occur_in_code(page):
    files = [*SOURCE_DIRECTORY.rglob("*.py"), *(ROOT / "tests").rglob("*.py")]
    words = {word for file in files for word in re.findall(r"\w+", file.read_text("utf-8"))}
    assert set(re.findall(r"`@?(\w+)[`(]", read_prose(page))) - words == set()


@pytest.mark.parametrize("page", PAGES)
def test_install_commands_name_checkout_without_single_quotes(page):
    """cmd.exe passes single quotes on to pip."""
    assert re.findall(r"""pip install (?:'|"?convolt).*""", read_page(page)) == []


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_snippets_parse(page):
    subcommands = typer.main.get_command(create_application()).commands
    for language, code in BLOCK.findall(read_page(page)):
        if language == "python":
            ast.parse(code)
        for (name, *arguments), _ in parse_commands(code):
            if name not in ("--help", "--version") and "--help" not in arguments:
                assert subcommands[name].make_context(name, arguments).args == []


@pytest.mark.parametrize("page", list(filter(list_examples, RUNNABLE_PAGES)))
def test_examples_run_in_page_order(page, working_directory, snippet_globals):
    for language, code in list_examples(page):
        if language == "python":
            exec(code, dict(snippet_globals))
        for arguments, output in parse_commands(code):
            with (
                Path(output or "stdout.txt").open("w", encoding="utf-8") as file,
                contextlib.redirect_stdout(file),
                pytest.raises(SystemExit) as exit_info,
            ):
                main(arguments)
            assert exit_info.value.code == 0, arguments
