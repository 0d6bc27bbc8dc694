"""Reruns the benchmarks behind tables of the manual, and writes their output into the page.

python -m benchmarks.publish training prediction

A generated table lies between `<!-- NAME: COMMAND -->` and `<!-- end -->`.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

DEFAULT_PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_TABLE = re.compile(
    r"<!-- (?P<name>[\w-]+): python (?P<arguments>[^\n]+) -->\n(?P<body>.*?)<!-- end -->", re.DOTALL
)


def find_tables(text: str) -> dict[str, re.Match[str]]:
    return {match["name"]: match for match in _TABLE.finditer(text)}


def update_table(page: Path, name: str, data_directory: Path) -> None:
    """Runs the command of table `name`, and replaces the table by the command and its stdout."""
    arguments = find_tables(page.read_text(encoding="utf-8"))[name]["arguments"]
    words = [word.replace("DATA", str(data_directory)) for word in shlex.split(arguments)]
    output = subprocess.check_output([sys.executable, "-X", "utf8", *words], encoding="utf-8")
    # Read again, because the page may have been edited while the benchmark ran.
    text = page.read_text(encoding="utf-8")
    start, end = find_tables(text)[name].span("body")
    body = f"`python {arguments}`\n\n{output.strip()}\n"
    page.write_text(text[:start] + body + text[end:], encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(find_tables(DEFAULT_PAGE.read_text(encoding="utf-8")))
    parser.add_argument("tables", nargs="+", choices=names)
    parser.add_argument("--data", type=Path, default=Path("data"), help="replaces DATA in commands")
    options = parser.parse_args()
    for name in options.tables:
        update_table(DEFAULT_PAGE, name, options.data)


if __name__ == "__main__":
    main()
