"""CSV, TSV and Parquet logs, with a row per step. pyarrow reads them; this module finds the header and the steps."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from mbpo_tf.config.yaml_text import decode_text
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets import fields as schema
from mbpo_tf.datasets.cells import Where, decimal_mark, missing, read_clue, read_column
from mbpo_tf.datasets.dataset import Log, Origin
from mbpo_tf.datasets.gathering import UNSET_IN_BARE_ROWS, drop_unfilled, gather
from mbpo_tf.datasets.titles import CLUES, Titles, meaning, titles_of_fields

MAX_TITLE_LINES = 50
_BLOCK_BYTES = 2**22  # also the longest that a row may be
_BLANK = "\x1a \t\xa0"
# A line that starts with #, unless that begins a cell such as #N/A.
_COMMENT = re.compile(r"#(?<![^\r\n]#)(?![\w/#!?]+[,;\t|])[^\r\n]*")


def read_parquet(path: Path) -> Log:
    with pyarrow.parquet.ParquetFile(path) as file:
        titles, metadata = file.schema_arrow.names, file.metadata
        groups = (metadata.row_group(i) for i in range(metadata.num_row_groups))
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        schema.check_size(sum(8 * each.num_values for each in chunks if meaning(each.path_in_schema.split(".")[0])[0]))
        found = _find_fields(titles, "")
        table = file.read([title for each in found.values() for title in each])
    return _read_columns(table, titles, found, Origin("Parquet"), ",", "row {}".format, {})


def read_csv(path: Path, start: bytes) -> Log:
    """`start` is the file's first bytes, which tell whether it is compressed."""
    text = decode_text(_unpacked(path, start))
    header_line, delimiter, titles = _find_header(text[:_BLOCK_BYTES])
    found = _find_fields(titles, f" in line {header_line}")
    # NumPy writes a header as a comment. A second one stays, since it may name other columns.
    header_width = len(titles) if titles[0].startswith("#") else None
    text = _COMMENT.sub(lambda comment: comment[0] * (len(_cells(comment[0], delimiter)) == header_width), text)
    text += "\n\n" * (len(text) < _BLOCK_BYTES)  # pyarrow refuses a file that ends with its header
    encoded = text.encode()
    del text
    table, where, recording = _read_rows(encoded, header_line, delimiter, titles, titles.index(found["rewards"][0]))
    del encoded
    origin = Origin("TSV" if delimiter == "\t" else "CSV")
    return _read_columns(
        table.rename_columns(titles), titles, found, origin, delimiter, where, {"recording": recording}
    )


def _unpacked(path: Path, start: bytes) -> bytes:
    def unzip(path: Path) -> Any:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
            if len(names) != 1:
                raise InputError("It is a workbook or a zip of several files. Save it as CSV, or unpack it.")
            return archive.open(names[0])

    openers: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zX": lzma.open}
    openers |= {b"PK": unzip, b"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, compression="zstd")}
    schema.check_size(1.5 * path.stat().st_size)
    if not (opener := next((openers[magic] for magic in openers if start.startswith(magic)), None)):
        return path.read_bytes()
    with opener(path) as stream, io.BytesIO() as unpacked:
        while unpacked.write(stream.read(_BLOCK_BYTES)):
            schema.check_size(unpacked.tell())
        return unpacked.getvalue()


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(text: str) -> tuple[int, str, list[str]]:
    """A title or a comment may list fields too, so this is the last such line above the steps, a bare one if any."""
    headers: dict[bool, tuple[int, str, list[str]]] = {}
    for number, line in enumerate(islice(io.StringIO(text, newline=""), MAX_TITLE_LINES + 1), start=1):
        for delimiter in ",;\t|":
            titles = _cells(line, delimiter) if delimiter in line and "\0" not in line else []
            if len({meaning(title)[0] for title in titles} - {None, *CLUES[1:]}) >= 3:
                headers[line.startswith("#")] = number, delimiter, titles
                break
        else:
            if headers and re.match(r"(?!#)(?=.*\d)(.*?[,;\t|]){2}", line[:10_000]):
                break
    if not headers:
        raise InputError(
            f"It is not HDF5, NPZ or Parquet, nor text with a header in its first {MAX_TITLE_LINES + 1} lines. "
            "A CSV needs columns such as obs_0, action_0, reward and terminated, and reads best as UTF-8."
        )
    return headers[min(headers)]


def _find_fields(titles: list[str], where: str) -> Titles:
    found = titles_of_fields(titles, where)
    needed = {"observations": "obs_0", "actions": "action_0", "rewards": "reward"}
    if found.keys().isdisjoint({"dones", "ends", "episode", "firsts", "lasts", "discounts"}):
        needed["terminals"] = "terminated"
    for name, example in needed.items():
        if name not in found:
            raise InputError(f"The header{where} has no column {example}. Add it, or rename the one meant.")
    return found


def _read_rows(
    text: bytes, header_line: int, delimiter: str, titles: list[str], probe: int
) -> tuple[Any, Where, np.ndarray]:
    """The steps as a table of text cells, their lines, and for each the number of lines above it that are no steps.

    Only uneven rows, and those without a `probe` cell, pass through Python.
    """
    names, uneven = [str(place) for place in range(len(titles))], {}

    def set_aside(row: Any) -> str:
        uneven[row.number] = row.text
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
    first = header_line + 1
    numbers = np.delete(np.arange(len(table) + len(uneven)) + first, [number - first for number in uneven])

    def line(number: int) -> str:
        # A quoted cell may span lines, as NumPy's print of a long array does.
        above = table[: np.searchsorted(numbers, number)].columns
        breaks = sum(pc.sum(pc.count_substring(column, "\n"), min_count=0).as_py() for column in above)
        return f"line {number + breaks}"

    width = max(place for place, title in enumerate(titles) if title) + 1
    odd = pc.is_in(pc.utf8_trim(table[probe], _BLANK + '"'), pa.array(["", titles[probe]])).to_numpy()
    for column in table.columns[width:]:
        odd = odd | pc.not_equal(pc.utf8_trim(column, _BLANK), "").to_numpy()
    rows = {number: _cells(row, delimiter) for number, row in uneven.items()}
    for number, row in zip(numbers[odd].tolist(), table.filter(odd).to_pylist(), strict=True):
        rows[number] = [cell.strip() for cell in row.values()]
    mended = {
        number: dict(zip(names[:width], row, strict=False))
        for number, row in sorted(rows.items())
        if _holds_a_step(row, titles[:width], partial(line, number))
    }

    steps = pa.concat_tables([table, pa.Table.from_pylist(list(mended.values()), table.schema)])
    every_number = np.append(numbers, np.array(list(mended), int))
    kept = np.flatnonzero(np.append(~odd, np.ones(len(mended), bool)))
    kept = kept[every_number[kept].argsort()]
    if not len(kept):
        raise InputError(f"No rows follow the header in line {header_line}. Give a log with one row per step.")
    steps = steps[: len(kept)] if (kept == np.arange(len(kept))).all() else steps.take(kept)  # a slice is no copy
    return steps, lambda row: line(every_number[kept[row]]), every_number[kept] - np.arange(len(kept))


def _holds_a_step(row: list[str], titles: list[str], line: Callable[[], str]) -> bool:
    width = len(titles)
    if not "".join(row).strip(_BLANK) or row[:width] == titles:
        return False  # a blank row, or the header of a second log that was appended
    if len(row) < width or "".join(row[width:]):
        fault = f"ends before {titles[len(row)]}" if len(row) < width else f"runs past {titles[-1]}"
        raise InputError(
            f"The row in {line()} {fault}: it has {len(row)} cells, and the header has {width}. Correct or remove it."
        )
    return True


def _read_columns(
    table: Any,
    titles: list[str],
    found: Titles,
    origin: Origin,
    delimiter: str,
    where: Where,
    marks: dict[str, np.ndarray],
) -> Log:
    mark = decimal_mark([table[title] for name in found if name not in CLUES for title in found[name]], delimiter)
    if (bare := missing(table[found["rewards"][0]])).any():
        bare &= missing(table[found["actions"][0]]) & ~missing(table[found["observations"][0]])

    def read(name: str, title: str) -> np.ndarray:
        if name in CLUES:
            return read_clue(name, title, table[title], mark, where)
        if name not in UNSET_IN_BARE_ROWS or not bare.any():
            return schema.checked(name, title, read_column(name, title, table[title], mark, where))
        rows = np.flatnonzero(~(bare & missing(table[title])))
        stored = read_column(name, title, table[title].take(rows), mark, lambda row: where(rows[row]))
        values = np.zeros((len(table), stored.shape[1]), np.float32)
        values[rows] = stored
        return schema.checked(name, title, values)

    log = gather(found, [title for title in titles if title and "__index" not in title], read, origin)
    log.marks |= marks | ({"bare": bare} if bare.any() else {})
    drop_unfilled(log)
    log.where = where
    return log
