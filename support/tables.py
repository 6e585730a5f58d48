"""Our own tables: CSV files, grouping and printing."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Container, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from support import files

type Row = dict[str, Any]
type Table = list[Row]


def escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would evaluate."""
    return re.sub(r"^(?=[-+=@](?![\d.]*$))", "'", value) if isinstance(value, str) else value


def write_csv(path: Path, table: Table) -> None:
    text = io.StringIO()
    columns = dict.fromkeys(chain(*table))
    rows = [[escape_formula(row.get(name)) for name in columns] for row in table]
    csv.writer(text, lineterminator="\n").writerows([columns, *rows])
    files.write_result(path, text.getvalue().encode())


def read_csv(path: Path) -> Table:
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def group_rows(table: Table, *columns: str) -> dict[tuple[Any, ...], Table]:
    groups = defaultdict(list)
    for row in table:
        groups[tuple(row[name] for name in columns)].append(row)
    return groups


def format_cell(value: Any, spec: str) -> str:
    """Format a float with spec, and a dict as a mean with its interval."""
    if isinstance(value, dict):
        return f"{value['mean']:{spec}} ({value['low']:{spec}} to {value['high']:{spec}})"
    return format(value, spec if isinstance(value, float) else "")


def print_table(
    title: str, rows: Mapping[str, Row], spec: str = "z.2f", skip: Container[str] = ()
) -> None:
    """Print rows, each after its key, in aligned columns."""
    columns = [name for name in dict.fromkeys(chain(*rows.values())) if name not in skip]
    lines = [[title, *columns]]
    for label, row in rows.items():
        lines.append([label, *(format_cell(row.get(name, ""), spec) for name in columns)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for label, *cells in lines:
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True), sep="  ")
    print()
