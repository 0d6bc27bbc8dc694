"""Plain-text tables that are never wrapped or truncated, so that they can be searched and piped."""

from collections.abc import Container, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 1_000_000


def print_table(rows: Sequence[Sequence[str]], right_aligned: Container[int] = ()) -> None:
    """Print `rows` to stdout. `right_aligned` holds column indices. No cell is parsed as markup."""
    table = Table.grid(padding=(0, 2))
    for index in range(len(rows[0])):
        table.add_column(justify="right" if index in right_aligned else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    for line in Console(width=_UNLIMITED_WIDTH).render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())
