"""The rows of a table, as spreadsheets save one in CSV or TSV."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuffn.errors import FileError
from gpuffn.text.arguments import MALFORMED
from gpuffn.training.lines import Line
from gpuffn.training.rows import FORMS, KEYS, MEDIA, has_a_form, plain_key

HEADER_LINES = 20
"""The header is among this many lines. Those above it are a title or notes."""

# A file of one column has no delimiter, and no text that is read has a NUL.
_DELIMITERS = "\0,;\t|"
_OPENING_QUOTE = re.compile(f'(^|[{_DELIMITERS[1:]}]) ?"')
_LONGEST_CELL = 1 << 26


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    @property
    def columns(self) -> list[str]:
        # After a space, the parser leaves a cell's quotes on it.
        names = (plain_key(cell).strip('"') for cell in self.cells)
        return [name or f"column {number}" for number, name in enumerate(names, 1)]

    @property
    def known_columns(self) -> list[str]:
        return [column for column in self.columns if column in KEYS]


def _outside_cells(lines: Sequence[Line]) -> Iterator[Line]:
    """The lines that do not begin within the quotes of a cell. A title may have a lone quote, as in 5" disks."""
    is_quoted = False
    for line in lines:
        if not is_quoted:
            yield line
        has_unpaired_quote = line.text.count('"') % 2 == 1
        if has_unpaired_quote and (is_quoted or _OPENING_QUOTE.search(line.text)):
            is_quoted = not is_quoted


def find_header(first_lines: Sequence[Line]) -> Header | None:
    """The line and the delimiter that give the most columns of an example."""
    headers = []
    for delimiter in _DELIMITERS:
        widest = 0
        for line in _outside_cells(first_lines):
            header = Header(line.number, delimiter, next(csv.reader([line.text], delimiter=delimiter)))
            width = sum(bool(cell.strip()) for cell in header.cells)
            # Under a line that is as wide as itself, a cell that says "text" is data.
            is_data = len(header.known_columns) == 1 and 1 < width <= widest
            if has_a_form(header.columns) and not is_data:
                headers.append(header)
            widest = max(widest, width)
    return max(headers, key=lambda header: len(header.known_columns), default=None)


def _whole_lines(lines: Iterator[Line], after: int) -> Iterator[str]:
    for number, pieces in itertools.groupby(lines, lambda line: line.number):
        if number > after:
            yield "".join(piece.text for piece in pieces)


def _records(lines: Iterator[Line], name: str, header: Header) -> Iterator[tuple[str, list[str]]]:
    # The module's own limit is less than a long conversation.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    # A completion may start with a space of its own, so spaces are padding only if the header has them too.
    is_padded = any(cell.startswith(" ") for cell in header.cells[1:])
    reader = csv.reader(
        _whole_lines(lines, header.line), delimiter=header.delimiter, skipinitialspace=is_padded, strict=True
    )
    while True:
        place = f"{name}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise FileError(
                f"{place} has a stray quote: {error}. Put its cell in quotes, and double each quote inside."
            ) from error
        if cells is None:
            return
        yield place, cells


def _value(column: str, cell: str) -> object:
    """A prompt or a completion may be a list of messages, which a cell holds as JSON, or as pandas writes a list."""
    if cell == "[]" and column in MEDIA:
        return []
    if column not in ("prompt", "completion") or not cell.startswith("["):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(*MALFORMED):
            parsed = parse(cell)
            if parsed and all("role" in each and each.keys() & {"content", "tool_calls"} for each in parsed):
                return parsed
    return cell


def table_rows(lines: Iterator[Line], name: str, header: Header | None) -> Iterator[tuple[str, object]]:
    if header is None:
        first = next((line.text.strip() for line in lines if line.text.strip()), "")
        raise FileError(f"{name} must have a header with the columns {FORMS}, got {first!r:.80}")
    columns = header.columns
    for column in header.known_columns:
        if columns.count(column) > 1:
            raise FileError(f"{name}, line {header.line} has the column {column!r} twice. Rename one.")
    for place, cells in _records(lines, name, header):
        if cells == header.cells:  # Tables that were joined end to end repeat it.
            continue
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise FileError(
                f"{place} has {len(cells)} cells, and the header has {len(columns)}. "
                f"Put quotes around a cell that holds {header.delimiter!r}."
            )
        yield place, {column: _value(column, cell) for column, cell in zip(columns, cells, strict=False) if cell}
