"""Read a user's table: a graph, its pairs or a word list. An ambiguous file is an error."""

import csv
import json
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from support.cli import UserError, print_once
from support.files import report_corruption

type Records = dict[str, dict[str, str]]  # each row's cells by column, under its file and line

MAX_INPUT_BYTES = 5_000_000
CELL_SUFFIXES = (".csv", ".tsv", ".json")  # in these files, a cell may contain any punctuation
HEADER_NAMES = {  # each column's usual names
    "source": "source head subject from src entity word word1 query question input",
    "relation": "relation predicate label type rel relationship interaction",
    "target": "word2 target tail object to dst match answer output",
}
# Quoted text, thousands separators and the spaces around a comma do not count as delimiters.
NOT_DELIMITERS = r'"[^"]*"|(?<=\w )\d+(,\d{3})+$| +(?=[,;])|(?<=[,;]) +'
NOT_CONTENT = r'^#( .*|$)|(?<=[>"]) \.$'  # a comment, or the period that ends an N-Triples line
LIST_MARKUP = r"\d+[.)]|[-=>:|*\u2013\u2014\u2192]+|.+[:,;]"  # as in "1. walk - walked"
HEADING = r":( .*|[^:]*)|[^:]*\w:|##+( .*|#)"  # ": past tense", "Past tense:" or "## Past tense"


def normalize_name(name: str) -> str:
    """Return name in NFC form, with each run of whitespace replaced by one space."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def choose_delimiter(path: Path, lines: list[str]) -> str:
    """Return the delimiter that occurs in the most lines. Only a tab wins a tie."""
    lines = [re.sub(NOT_DELIMITERS, "", line) for line in lines]
    candidates = "\t,;" if path.suffix.lower() in CELL_SUFFIXES else "\t,; "
    counts = {candidate: sum(candidate in line for line in lines) for candidate in candidates}
    tied = [candidate for candidate in counts if counts[candidate] == max(counts.values())]
    if tied[0] != "\t" and tied[1:]:
        raise UserError(f"{path}: the delimiter could be any of {tied}; separate columns by tabs")
    return tied[0]


def read_cells(path: Path) -> list[list[str]]:
    """Return the cells of each line, or of each object in a JSON list after a row of keys."""
    with open(path, "rb") as file:
        content = file.read(MAX_INPUT_BYTES + 1)
    if len(content) > MAX_INPUT_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_INPUT_BYTES // 10**6} MB")
    try:
        text = content.decode().replace("\ufeff", "")  # concatenated files have several BOMs
    except ValueError as error:
        raise UserError(f'{path} is not UTF-8; save it as "CSV UTF-8" or UTF-8 text') from error
    if path.suffix.lower() == ".json":
        with suppress(LookupError, TypeError, ValueError):
            items = json.loads(text, parse_int=str, parse_float=str)
            return [list(items[0]), *(["" + item[key] for key in items[0]] for item in items)]
        raise UserError(f'{path} is not a list such as [{{"input": "cat", "output": "kitten"}}]')
    lines = [re.sub(NOT_CONTENT, "", line.strip(" ")) for line in text.splitlines()]
    options: Any = dict(delimiter=choose_delimiter(path, lines), skipinitialspace=True)
    with report_corruption(path):  # each line is parsed alone, so an unclosed quote keeps its \n
        return [next(csv.reader([line + "\n"], **options)) for line in lines]


def parse_header(cells: list[str], location: str) -> dict[str, int]:
    """Return the index of each column, or nothing unless cells name a source and a target."""
    indices = {cell.lower().lstrip("#:"): index for index, cell in enumerate(cells)}
    found = {
        column: [name for name in names.split() if name in indices]
        for column, names in HEADER_NAMES.items()
    }
    if not (found["source"] and found["target"]):
        return {}
    for column, names in found.items():
        if names[1:] and names[0] != "word2":  # word1 is to word2 as word3 is to target
            raise UserError(f"{location}: any of {names} could be the {column}; rename the others")
    return {column: indices[names[0]] for column, names in found.items() if names}


def read_table(path: Path, *layouts: str) -> Records:
    """Return the rows of a file. Without a header, their columns are the layout of their width,
    such as "source target". A row without a relation takes the last heading, or path.stem."""
    records: Records = {}
    header: list[str] = []
    columns: dict[str, int] = {}
    relation = path.stem
    for line_number, row in enumerate(read_cells(path), 1):
        location = f"{path}, line {line_number}"
        if "\n" in "".join(row):
            raise UserError(f"{location}: a quote is not closed, or a cell has several lines")
        cells = list(map(normalize_name, row))
        while cells and not cells[-1]:
            cells.pop()
        text = " ".join(cells)
        if not cells or text.lower() == " ".join(header).lower():
            continue
        if re.fullmatch(HEADING, text):
            relation = text.strip(":# ") or relation
            columns = parse_header(
                header, location
            )  # without a header, each section has its own layout
        elif not columns and parse_header(cells, location):
            header = cells
            columns = parse_header(cells, location)
            used = {name: cells[index] for name, index in columns.items()}
            ignored = [cell for cell in cells if cell not in used.values()]
            print_once(
                f"{location}: a header; reading {used}"
                + f", and ignoring {ignored}" * bool(ignored)
            )
        elif not columns and len(cells) == 1:
            print_once(f"{location}: skipped the title {text!r:.80}")
        else:
            for layout in map(str.split, layouts):
                if not columns and len(layout) == len(cells):
                    columns = {name: index for index, name in enumerate(layout)}
            record = {name: "".join(cells[index : index + 1]) for name, index in columns.items()}
            records[location] = {"relation": relation} | record
            if len(cells) > len(header or columns) or not all(records[location].values()):
                expected = " ".join(columns) or f"{layouts[0]}, or a header of those"
                raise UserError(f"{location}: expected {expected}, and found {cells!r:.80}")
            is_markup = any(re.fullmatch(LIST_MARKUP, cell) for cell in cells)
            if is_markup and path.suffix.lower() not in CELL_SUFFIXES:
                raise UserError(f"{location}: remove the list's punctuation from {text!r:.80}")
            if text.startswith("#") and not header:
                raise UserError(f"{location}: put a space after a comment's #, or add a header")
            if min(text) < " ":
                raise UserError(f"{location} has a control character; save the file as UTF-8")
    return records
