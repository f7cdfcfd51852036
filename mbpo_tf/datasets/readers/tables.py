"""CSV, TSV and Parquet logs, with a row per step. pyarrow reads them; this module finds the header and the steps."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from mbpo_tf.config.dataset_section import Columns
from mbpo_tf.config.yaml_text import decode_text
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import check_size
from mbpo_tf.datasets.log import Log, Origin, Where
from mbpo_tf.datasets.readers.buffers import drop_unfilled
from mbpo_tf.datasets.readers.cells import decimal_mark, is_text, matches, read_clue, read_column
from mbpo_tf.datasets.readers.gathering import gather
from mbpo_tf.datasets.readers.titles import CLUES, Titles, count_known, titles_of_fields

MAX_TITLE_LINES = 50
_BLOCK_BYTES = 2**22  # also the longest that a row may be
# A line that starts with #, unless that begins a cell such as #N/A.
_COMMENT = re.compile(r"#(?<![^\r\n]#)(?![\w/#!?]+[,;\t|])[^\r\n]*")
_HAS_NUMBER = r"^\PL*\pN|\(\W*\d"


def read_parquet(path: Path, columns: Columns) -> Log:
    with pyarrow.parquet.ParquetFile(path) as file:
        titles = [title for title in file.schema_arrow.names if "__index" not in title]
        numeric = [title for title in titles if not is_text(file.schema_arrow.field(title))]
        found = titles_of_fields(titles, columns, numeric)
        used = {title for each in found.values() for title in each}
        groups = (file.metadata.row_group(i) for i in range(file.num_row_groups))
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        check_size(sum(8 * each.num_values for each in chunks if each.path_in_schema.split(".list")[0] in used))
        table = file.read(list(used))
    if not len(table):
        raise InputError("It has no rows. Give a log with one row per step.")
    origin = Origin("Parquet", mapped=set(columns.given))
    return drop_unfilled(_gather(table, found, titles, origin, ".", "row {}".format))


def read_csv(path: Path, columns: Columns) -> Log:
    text = decode_text(_unpacked(path))
    lines = list(islice(io.StringIO(text[:_BLOCK_BYTES], newline=""), MAX_TITLE_LINES + 1))
    header_line, delimiter, titles = _find_header(lines, columns)
    example = zip(titles, _cells(lines[min(header_line + 1, len(lines) - 1)], delimiter), strict=False)
    found = titles_of_fields(titles, columns, [title for title, cell in example if re.match(r"\W*\d", cell)])
    # NumPy writes a header as a comment. A second one stays, since it may name other columns.
    header_width = len(titles) if titles[0].startswith("#") else None
    text = _COMMENT.sub(lambda comment: comment[0] * (len(_cells(comment[0], delimiter)) == header_width), text)
    text += "\n\n" * (len(text) < _BLOCK_BYTES)  # pyarrow refuses a file that ends with its header
    encoded = text.encode()
    del text
    table, misfits = _read_cells(encoded, header_line, delimiter, titles)
    del encoded

    def line(row: int) -> str:
        # A quoted cell may span lines, as NumPy's print of a long array does.
        breaks = sum(pc.sum(pc.count_substring(column, "\n"), min_count=0).as_py() for column in table[:row].columns)
        return f"line {header_line + 1 + row + breaks}"

    steps = _rows_of_steps(table, found, line)
    if len(wrong := np.intersect1d(steps, list(misfits))):
        raise InputError(f"The row in {line(wrong[0])} {misfits[wrong[0]]}. Correct or remove it.")
    origin = Origin("TSV" if delimiter == "\t" else "CSV", mapped=set(columns.given), is_text=True)
    kept = table[steps[0] : steps[-1] + 1] if np.ptp(steps) < len(steps) else table.take(steps)  # a slice is no copy
    log = _gather(kept, found, titles, origin, "," if delimiter == ";" else ".", lambda row: line(steps[row]))
    log.marks["recording"] = steps - np.arange(len(steps))
    return drop_unfilled(log)


def _unpacked(path: Path) -> bytes:
    def unzip(path: Path) -> Any:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
            if len(names) != 1:
                raise InputError("It is a workbook or a zip of several files. Save it as CSV, or unpack it.")
            return archive.open(names[0])

    openers: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zX": lzma.open}
    openers |= {b"PK\x03\x04": unzip, b"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, compression="zstd")}
    check_size(1.5 * path.stat().st_size)
    raw = path.read_bytes()
    if not (opener := next((openers[magic] for magic in openers if raw.startswith(magic)), None)):
        return raw
    with opener(path) as stream, io.BytesIO() as unpacked:
        while unpacked.write(stream.read(_BLOCK_BYTES)):
            check_size(unpacked.tell())
        return unpacked.getvalue()


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The line above the steps with the most titles. A comment may list fields too, and so comes second."""
    best, header = (0, False, 0, 0), None
    for (number, line), delimiter in product(enumerate(lines, start=1), ",;\t|"):
        cells = _cells(line, delimiter) if delimiter in line and "\0" not in line else []
        known, words = count_known(cells, columns), sum(bool(re.search(r"[^\W\deE_]", cell)) for cell in cells)
        if known >= 2 or words >= max(2, 0.6 * len(list(filter(None, cells)))):
            if (score := (min(known, 3) * (known >= 2), not line.startswith("#"), known, words)) > best:
                best, header = score, (number, delimiter, cells)
        elif best[0] >= 3 and len(cells) >= 3:
            break
    if header is None:
        raise InputError(
            f"It is not HDF5, NPZ or Parquet, nor text with a header in its first {MAX_TITLE_LINES + 1} lines. "
            "A CSV needs a title for each column, and reads best as UTF-8."
        )
    return header


def _read_cells(text: bytes, header_line: int, delimiter: str, titles: list[str]) -> tuple[Any, dict[int, str]]:
    """A row of text cells for each line below the header, and what is wrong with those that do not fit it."""
    names, uneven = [str(place) for place in range(len(titles))], {}

    def set_aside(row: Any) -> str:
        uneven[row.number - header_line - 1] = _cells(row.text, delimiter)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        # Rows are numbered only on one thread.
        pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES, skip_rows=header_line, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    if uneven:
        padded = [dict(zip(names, cells + [""] * len(names), strict=False)) for cells in uneven.values()]
        places = np.append(np.delete(np.arange(len(table) + len(uneven)), list(uneven)), list(uneven))
        table = pa.concat_tables([table, pa.Table.from_pylist(padded, table.schema)]).take(places.argsort())
    width = max(place for place, title in enumerate(titles) if title) + 1
    long = [row for row, cells in uneven.items() if any(cells[width:])]
    long += [row for column in table.columns[width:] for row in np.flatnonzero(matches(column, r"\S"))]
    misfits = {row: f"ends before {titles[len(cells)]}" for row, cells in uneven.items() if len(cells) < width}
    misfits |= dict.fromkeys(long, f"runs past {titles[width - 1]}")
    return table.rename_columns(titles), misfits


def _rows_of_steps(table: Any, found: Titles, line: Where) -> np.ndarray:
    """Not blank rows or repeated headers, nor the units above the steps or the totals below them."""
    titles, wordy = table.column_names, np.arange(len(table))
    for title in (*found["actions"], *found["observations"]):
        wordy = wordy[~matches(table[title].take(wordy), _HAS_NUMBER)]
    wordy = np.union1d(wordy, np.flatnonzero(pc.is_in(table[title], pa.array(titles)).to_numpy()))
    numbered = np.delete(np.arange(len(table)), wordy)
    has_figure = matches(table[0], r"\pN|^\s*$")[numbered]
    if has_figure.sum() > len(numbered) / 2:  # then a row that starts with a word is a total
        numbered = numbered[: np.flatnonzero(has_figure)[-1] + 1]
    if not len(numbered):
        raise InputError("No rows of numbers follow the header. Give a log with one row per step.")
    between, faulty = wordy[(wordy > numbered[0]) & (wordy < numbered[-1])], []
    for row, *cells in zip(between, *(column.to_pylist() for column in table.take(between).columns), strict=True):
        cells = [cell.strip('\ufeff\x1a \t\xa0"') for cell in cells]
        if any(cells) and cells != titles:
            if count_known(cells, Columns()) >= 2 or len(set(filter(None, cells)) & set(titles)) >= 2:
                raise InputError(f"The header in {line(row)} differs from the first. Give both the same columns.")
            faulty.append(row)
    return np.sort(np.append(numbered, np.array(faulty, int)))


def _gather(table: Any, found: Titles, titles: list[str], origin: Origin, usual_mark: str, where: Where) -> Log:
    mark = decimal_mark([table[title] for name in found if name not in CLUES for title in found[name]], usual_mark)

    def read(name: str, title: str) -> np.ndarray:
        column, own_mark = table[title], decimal_mark([table[title]], mark)
        return read_clue(column, own_mark) if name in CLUES else read_column(title, column, own_mark, where)

    return gather(found, filter(None, titles), read, origin, where, lambda title, row: table[title][row].as_py())
