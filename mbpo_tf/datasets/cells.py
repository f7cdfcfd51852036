"""A table's column as numbers, whether its cells hold numbers, vectors, or text as people and spreadsheets write it."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import FLAGS, OPTIONAL

_LARGEST = float(np.finfo(np.float32).max)
_FLAG_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso"), 0.0),
}
_GROUPED = {
    # The other mark separates thousands only beside a decimal part; alone, 1,234 could be either.
    mark: re.compile(rf"[+-]?\d{{1,3}}(({other}\d{{3}})+(?=[{mark}])|([\s'’]\d{{3}})+)([{mark}]\d*)?")
    for mark, other in ((".", ","), (",", r"\."))
}
# A printed list, array, tensor or tuple, or two bare numbers; then what such a cell has beside its numbers.
_PRINTED_VECTOR = re.compile(r"[\[{]|\w\(|\(.*,[ )]|\.\d*[\s,]+[-+]?\d*\.")
_VECTOR_SYNTAX = r"""\w+=[^,)]+|[A-Za-z_][\w.]*\(|[\[\](){},;"]"""

# Names a row's place in its file, such as "line 7".
Where = Callable[[int], str]


def _is_text(column: Any) -> bool:
    return column.type in (pa.string(), pa.large_string())


def missing(column: Any) -> np.ndarray:
    """bool [N]: the cell is empty or NaN, or a vector that starts so."""
    if _is_text(column):
        return pc.match_substring_regex(column, r"^\W*(nan|none|null|$)", ignore_case=True).fill_null(True).to_numpy()
    if pa.types.is_list(column.type) and pc.min(pc.list_value_length(column)).as_py():
        return missing(pc.list_element(column, 0))
    return pc.is_null(column, nan_is_null=True).to_numpy()


def read_clue(name: str, title: str, column: Any, mark: str, where: Where) -> np.ndarray:
    """A label or a clock: numbers if most cells are, and else times or text."""
    if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
        return column.to_numpy()
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        column = pc.utf8_trim_whitespace(column.cast(pa.string()))
    if name in ("episode", "stream"):
        if (blank := missing(column)).any():
            raise InputError(f"{title} is empty in {where(int(blank.argmax()))}. Fill it in on every row.")
    elif (
        np.isnan(
            _numbers(title, column[:100], mark := decimal_mark([column], ";" if mark == "," else ","), False)
        ).mean()
        < 0.5
    ):
        return _numbers(title, column, mark, False)
    return column.to_numpy()


def read_column(name: str, title: str, column: Any, mark: str, where: Where) -> np.ndarray:
    """float32 [N, width], where the width is 1 unless each cell holds a vector."""
    count, width = len(column), 1
    if not count:
        raise InputError("It has no rows. Give a log with one row per step.")
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.combine_chunks().storage
    if _is_text(column) and _PRINTED_VECTOR.search(column[0].as_py() or ""):
        if mark == "," and re.fullmatch(r"[^.]*\d,\d[^.]*", column[0].as_py()):
            raise InputError(f"{title} in {where(0)} may hold decimal commas. Write vectors with points: [0.5, 1.5].")
        numbers = pc.ascii_trim(pc.replace_substring(column, ",", " "), "[] ")
        if pc.any(pc.match_substring_regex(numbers, r'[\[({;"]')).as_py():  # plain lists are spared this slow pass
            numbers = pc.replace_substring_regex(column, _VECTOR_SYNTAX, " ")
        column, mark = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(numbers)), "."
    while hasattr(column.type, "list_size") or pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        sizes = pc.list_value_length(column).fill_null(0).to_numpy()
        if (uneven := (sizes != sizes[0]) | (sizes == 0)).any():
            place = int(uneven.argmax())
            raise InputError(
                f"{title} has {sizes[place]} values in {where(place // width)}, and the first row has {sizes[0]}. "
                "Store a whole vector of one length in every row."
            )
        column, width = pc.list_flatten(column), width * sizes[0]

    values = _numbers(title, column, mark, name in FLAGS)
    bad = (values != 0) & (values != 1) if name in FLAGS else ~(abs(values) <= _LARGEST)
    if name not in OPTIONAL and bad.any():
        cell = column[bad.argmax()].as_py()
        found = "empty" if cell is None or not str(cell).strip() else repr(str(cell)[:40])
        wanted = "true, false, 1 or 0" if name in FLAGS else f"a finite number such as -1234{mark}5"
        remedy = "NumPy left values out when it printed the array. Save lists, or Parquet" * (cell == "...")
        raise InputError(
            f"{title} is {found} in {where(int(bad.argmax()) // width)}. "
            f"{remedy or f'Write {wanted} there, or remove the episode'}."
        )
    with np.errstate(over="ignore"):
        return values.astype(np.float32).reshape(count, width)


def _numbers(title: str, column: Any, mark: str, is_flag: bool) -> np.ndarray:
    """float64 [N], with NaN for what is not a number."""
    if not _is_text(column):
        try:
            return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        except pa.ArrowException:
            raise InputError(f"{title} holds values of type {column.type}. Store numbers, or lists of them.") from None
    if not is_flag and (mark == "." or not pc.any(pc.match_substring(column, ".")).as_py()):
        plain = column if mark == "." else pc.replace_substring(column, ",", ".")
        with suppress(pa.ArrowInvalid):
            return plain.cast(pa.float64()).to_numpy(zero_copy_only=False)
        with suppress(pa.ArrowInvalid):
            return pc.ascii_trim_whitespace(plain).cast(pa.float64()).to_numpy(zero_copy_only=False)
    distinct = pc.unique(column)
    parsed = np.array([_parse(cell or "", mark, is_flag) for cell in distinct.to_pylist()])
    return parsed[pc.index_in(column, distinct).to_numpy()]


def decimal_mark(columns: list[Any], delimiter: str) -> str:
    """The mark of the first number that can be read in one way only, or else the one usual with this delimiter."""
    texts, seen = list(filter(_is_text, columns)), set()
    rows = zip(*(column[: 200_000 // len(texts)].to_pylist() for column in texts), strict=True)
    for cell in (cell for row in rows for cell in row if cell):
        if (marks := re.findall("[.,]", cell)) and not _PRINTED_VECTOR.search(cell):
            if not re.fullmatch(r"\W*[1-9]\d{0,2}([.,]\d{3})+\s*", cell) or len(set(marks)) == 2:
                return marks[-1]
            seen.add(marks[-1])
    return "," if delimiter == ";" and "." not in seen else "."


def _parse(cell: str, mark: str, is_flag: bool) -> float:
    """A number as people and spreadsheets write one. NaN for anything else, and for one with the other mark."""
    text = cell.strip().strip('"').strip().replace("−", "-")
    if is_flag and text.lower() in _FLAG_WORDS:
        return _FLAG_WORDS[text.lower()]
    if accounting := re.fullmatch(r"\((\d.*)\)|(\d.*)-", text):
        text = f"-{accounting[1] or accounting[2]}"
    if _GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^\d+{mark}-]", "", text)
    with suppress(ValueError):
        return np.nan if mark == "," and "." in text else float(text.replace(mark, "."))
    return np.nan
