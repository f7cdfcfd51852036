"""A table's column as numbers, whether its cells hold numbers, vectors, or text as people and spreadsheets write it."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.log import Where

_WORDS = dict.fromkeys(("true", "t", "yes", "y", "on", "open", "wahr", "vrai", "verdadero", "vero"), 1.0)
_WORDS |= dict.fromkeys(("false", "f", "no", "n", "off", "closed", "falsch", "faux", "falso"), 0.0)
# A printed list, array, tensor or tuple, or two bare numbers; then what such a cell has beside its numbers.
_PRINTED_VECTOR = re.compile(r"^\s*(\[|\{|[\w.]+\(|\(.*,[ )]|.*\d\.\d*[\s,]+[-+]?\d+\.)")
_VECTOR_SYNTAX = r"""\w+=[^,)]+|[A-Za-z_][\w.]*\(|[\[\](){},;"]"""


def is_text(column: Any) -> bool:
    return column.type in (pa.string(), pa.large_string())


def matches(column: Any, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(column, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def read_clue(column: Any, mark: str) -> np.ndarray:
    """A label or a clock: numbers if most cells are, and else times or text."""
    if not (is_text(column) or pa.types.is_dictionary(column.type)):
        return column.to_numpy()
    column = pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
    return _numbers(column, mark) if np.isfinite(_numbers(column[:100], mark)).mean() > 0.5 else column.to_numpy()


def read_texts(title: str, texts: np.ndarray) -> np.ndarray:
    column = pa.chunked_array([texts.astype(str)])
    return read_column(title, column, decimal_mark([column], "."), "row {}".format)


def read_column(title: str, column: Any, mark: str, where: Where) -> np.ndarray:
    """[N, width], where the width is 1 unless each cell holds a vector. What is no number becomes NaN."""
    count, rows = len(column), np.arange(len(column))
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.combine_chunks().storage
    if is_text(column) and matches(column[:5], _PRINTED_VECTOR.pattern).mean() >= 0.5:
        column, mark = _split_vectors(title, column, mark), "."
    while hasattr(column.type, "value_field"):  # a list of any kind
        rows, column = rows.repeat(pc.list_value_length(column).fill_null(0).to_numpy()), pc.list_flatten(column)
    try:
        values = _numbers(column, mark)
    except pa.ArrowException:
        raise InputError(f"{title} holds values of type {column.type}. Store numbers, or lists of them.") from None
    sizes = np.bincount(rows, minlength=count)
    if sizes.min() == sizes.max():
        return values.reshape(count, sizes[0])
    has_numbers = np.bincount(rows, np.isfinite(values), count) > 0
    is_whole = sizes == (width := sizes[has_numbers.argmax()])
    if (uneven := has_numbers & ~is_whole).any():
        raise InputError(
            f"{title} has {sizes[uneven][0]} values in {where(int(uneven.argmax()))}, and the first row has {width}. "
            "Store a whole vector of one length in every row."
        )
    vectors = np.full((count, width), np.nan)
    vectors[is_whole] = values[is_whole[rows]].reshape(-1, width)
    return vectors


def _split_vectors(title: str, column: Any, mark: str) -> Any:
    if mark == "," and re.fullmatch(r"[^.]*\d,\d[^.]*", column[0].as_py()):
        raise InputError(f"{title} may hold decimal commas. Write vectors with points: [0.5, 1.5].")
    if "..." in (column[0].as_py() or ""):
        raise InputError(f"NumPy left values out when it printed {title}. Save lists, or Parquet.")
    numbers = pc.ascii_trim(pc.replace_substring(column, ",", " "), "[] ")
    if matches(numbers, r'[\[({;"]').any():  # plain lists are spared this slow pass
        numbers = pc.replace_substring_regex(column, _VECTOR_SYNTAX, " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(numbers))


def _numbers(column: Any, mark: str) -> np.ndarray:
    """[N], with NaN for what is no number, and for one with the other decimal mark."""
    if not is_text(column):
        is_whole = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
        return column.cast(pa.int64() if is_whole else pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if mark == ",":  # the marks change places
        for old, new in (".", "\0"), (",", "."), ("\0", ","):
            column = pc.replace_substring(column, old, new)
    with suppress(pa.ArrowInvalid):
        return column.cast(pa.float64()).to_numpy(zero_copy_only=False)

    distinct = pc.unique(column)
    text = pc.utf8_lower(pc.utf8_trim(pc.utf8_normalize(distinct, "NFKC"), ' \t"'))
    text = pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), r"^\((\d.*)\)$|^(\d.*)-$", r"-\1\2")
    # A comma separates thousands only beside a decimal part; alone, 1,234 could be either.
    is_grouped = matches(text, r"^[-+]?\d{1,3}((,\d{3})+\.\d*|([ '’]\d{3})+(\.\d*)?)$")
    text = pc.if_else(is_grouped, pc.replace_substring_regex(text, "[, '’]", ""), text)
    values = pc.if_else(matches(text, r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)$"), text, None).cast(pa.float64())
    if set(values.drop_null()[:100].to_pylist()) <= {0, 1}:  # among other readings, Off is a fault and not a 0
        values = pc.coalesce(values, pc.take(list(_WORDS.values()), pc.index_in(text, pa.array(_WORDS))))
    return values.to_numpy(zero_copy_only=False)[pc.index_in(column, distinct).to_numpy()]


def decimal_mark(columns: list[Any], otherwise: str) -> str:
    """The mark of the first number that can be read in one way only."""
    seen = set()
    for cell in (cell for column in filter(is_text, columns) for cell in column[:2000].to_pylist() if cell):
        if (marks := re.findall(r"[.,](?=\d)", cell)) and not _PRINTED_VECTOR.match(cell):
            if not re.fullmatch(r"\W*[1-9]\d{0,2}([.,]\d{3})+\s*", cell) or len(set(marks)) == 2:
                return marks[-1]
            seen.add(marks[-1])
    # One column of 1.234 may be thousands, but a whole table without a decimal comma has decimal points.
    return "." if "." in seen and len(columns) > 1 else otherwise
