"""The rows of a data set, from a file of any format or from Python. A file is read as a stream, and may be a pipe."""

import contextlib
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gpuffn.errors import ArgumentTypeError, FileError, MissingFileError, UnsupportedError
from gpuffn.training.json_rows import json_rows
from gpuffn.training.lines import Line, read_lines
from gpuffn.training.rows import Paragraph
from gpuffn.training.tables import HEADER_LINES, Header, find_header, table_rows

Examples = Iterable[Mapping[str, object]] | str | os.PathLike[str]
NamedRows = Iterator[tuple[str, object]]

_FORMATS = "JSON Lines, a JSON array, CSV, TSV, Parquet or plain text"
_TABLES = (".csv", ".tsv")
_PLAIN_TEXTS = (".txt", ".text", ".md")
_OTHER_FORMATS = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "a workbook. Save it as CSV in UTF-8."),
    **dict.fromkeys((".gz", ".zip", ".zst", ".bz2", ".xz"), "compressed. Unpack it first."),
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_PARQUET_ROWS_AT_ONCE = 256
_LONGEST_PARAGRAPH = 1 << 16


def _without_nulls(value: object) -> object:
    """Parquet gives each object all the keys that any object in its column has, with nulls for those that it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_without_nulls(each) for each in value]
    return value


def _parquet_rows(file: io.BufferedReader, name: str) -> NamedRows:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UnsupportedError(
            f"{name} needs pyarrow: install gpuffn with its parquet extra, gpuffn[parquet]"
        ) from error
    try:
        # With a buffer, it does not read a whole row group at once.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(_PARQUET_ROWS_AT_ONCE, use_threads=False)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, 1):
            yield f"{name}, row {number}", _without_nulls(row)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise FileError(f"{name} cannot be read as Parquet: {error}") from error


def _pieces(paragraph: Iterator[Line], name: str) -> NamedRows:
    """A file with no blank line is one paragraph, which must not be in memory all at once."""
    first, text = next(paragraph)
    for line in paragraph:
        if len(text) >= _LONGEST_PARAGRAPH:
            yield f"{name}, line {first}", Paragraph(text, is_finished=False)
            first, text = line
        else:
            text += line.text
    yield f"{name}, line {first}", Paragraph(text.rstrip(), is_finished=True)


def _paragraphs(lines: Iterator[Line], name: str) -> NamedRows:
    for is_blank, paragraph in itertools.groupby(lines, lambda line: line.text.isspace()):
        if not is_blank:
            yield from _pieces(paragraph, name)


def _is_table_in_a_text_file(header: Header | None, first_lines: list[Line]) -> bool:
    """A spreadsheet saves a table with tabs as .txt. Prose may have a line such as "Text", or a Markdown table."""
    if header is None or len(header.known_columns) < 2:
        return False
    above = [line for line in first_lines if line.number < header.line and line.text.strip()]
    has_only_a_title = len(above) <= 1
    return (header.delimiter == "\t" and has_only_a_title) or (header.line == 1 and header.delimiter != "|")


def _text_rows(lines: Iterator[Line], name: str, suffix: str) -> NamedRows:
    first_lines = list(itertools.islice(lines, HEADER_LINES))
    lines = itertools.chain(first_lines, lines)
    start = "".join(line.text for line in first_lines).lstrip()
    if not start or _JSON_START.match(start):
        return json_rows(lines, name)
    header = find_header(first_lines)
    if suffix in _PLAIN_TEXTS:
        if not _is_table_in_a_text_file(header, first_lines):
            return _paragraphs(lines, name)
    elif suffix not in _TABLES:
        if start.startswith(("{", "[")):
            return json_rows(lines, name)
        if header is None:
            raise FileError(f"{name}, line 1 starts with {start[:40]!r}. The file must be {_FORMATS} named .txt.")
    return table_rows(lines, name, header)


def _file_rows(path: Path) -> NamedRows:
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            if suffix in _OTHER_FORMATS:
                raise UnsupportedError(f"{path} is {_OTHER_FORMATS[suffix]}")
            if suffix == ".parquet":
                yield from _parquet_rows(file, str(path))
            else:
                with contextlib.closing(read_lines(file, str(path))) as lines:
                    yield from _text_rows(lines, str(path), suffix)
    except OSError as error:
        raise MissingFileError(f"{path} cannot be read: {error.strerror}") from error


def named_rows(name: str, examples: Examples) -> NamedRows:
    """Each row, after the words by which an error names it."""
    if isinstance(examples, str | os.PathLike):
        return _file_rows(Path(examples).expanduser())
    if isinstance(examples, Mapping) or not isinstance(examples, Iterable):
        raise ArgumentTypeError(f"{name} must be a list of dicts, or the path of a file, got {type(examples).__name__}")
    return ((f"{name}[{index}]", row) for index, row in enumerate(examples))
