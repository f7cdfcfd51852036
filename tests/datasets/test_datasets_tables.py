"""CSV, TSV and Parquet logs, clean and as spreadsheets save them."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from mbpo_tf import InputError, load_dataset
from mbpo_tf.config.yaml_text import decode_text
from mbpo_tf.datasets import fields

CLEAN = """obs_0,obs_1,action_0,reward,terminated,truncated
0.5,1234.5,-0.25,1.5,False,False
1.5,1e-3,0.25,2.5,True,False
2.5,3.0,0.75,-1.0,False,False
3.5,4.0,0.5,2.0,False,True
"""
HEADER, BODY = CLEAN.split("\n", 1)
VECTORS = "obs,action,reward,terminated\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def load(text, **options):
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_dataset("log.csv", **options)


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return file.getvalue()


FORMS = {
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(EUROPEAN.encode("utf-16")),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(log=CLEAN),
    "UTF-32": CLEAN.encode("utf-32"),
    "BOM and a stray byte": CLEAN.encode("utf-8-sig") + b"# caf\xe9\n",
    "title in Shift JIS": f"実験、ログ\n{CLEAN}".encode("shift_jis"),
    "no last line end": CLEAN.rstrip(),
    "some rows end in a comma": CLEAN.replace("True,False", "True,False,,"),
    "only the header ends in a comma": f"{HEADER},\n{BODY}",
    "quotes after spaces": re.sub(r"[^;\n]+", r'"\g<0>"', EUROPEAN).replace(";", ", "),
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', EUROPEAN).replace(";", ","),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "title in a code page": f"Café log, reward and state\n\n{CLEAN}".encode("cp1252"),
    "separator line": f"sep=;\n{EUROPEAN}",
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    **{f"a first title {title}": f"{title}," + CLEAN.strip().replace("\n", "\n7,") for title in ("PK", "PAR1")},
    "upper case and spaces": CLEAN.upper().replace(",", " , ").replace("_", " "),
    "numbered from one": CLEAN.replace("obs_1", "state[2]").replace("obs_0", "state[1]"),
    "numeric flags": CLEAN.replace("False", "0.0").replace("True", "1"),
    "German flags": EUROPEAN.replace("False", "FALSCH").replace("True", "WAHR"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "European thousands": EUROPEAN.replace("1234,5", "1.234,5"),
    "typeset numbers": CLEAN.replace("1234.5", "1\u202f234.5").replace(",-", ",−"),
    "accounting negatives": CLEAN.replace("-0.25", "(0.25)").replace("-1.0", "1.0-"),
    "comment that lists the fields": f"# obs, action, reward, done\n{CLEAN}",
    "comment with commas and a quote": f'# seed 1, lr 3e-4,"first try\n{CLEAN}',
    "title that lists the fields": f"Logged, state, action, reward\nby rig 2\n{CLEAN}",
    "NumPy's header, twice": "# obs, action, reward\n# " + CLEAN.replace("\n2.5", f"\n# {HEADER}\n2.5"),
    "comments among the rows": f'{HEADER}\n# m, m, N, -, -, -\n#a b,c,d,e,f,g,h\n# x,"y\n{BODY}',
    "units and totals": "".join(
        f"{first},{line}\n"
        for first, line in zip(
            ("n", "", *"1234", "Total"), [HEADER, "m,m3/h,N,-,,", *BODY.split(), "8,9,1,5,,"], strict=True
        )
    ),
    "code fence": f"```csv\n{CLEAN}```\n",
    "full-width digits": CLEAN.replace("0.75", "０.７５"),
    "comment and second header": CLEAN.replace("\n2.5", f"\n# restarted\n{HEADER}\n2.5"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_clean_one(form):
    data = load(FORMS[form])
    assert data.observations.ravel().tolist() == pytest.approx([0.5, 1234.5, 1.5, 1e-3, 2.5, 3])
    assert data.actions.tolist() == [[-0.25], [0.25], [0.75]]
    assert (data.terminals.tolist(), data.timeouts.tolist()) == ([False, True, False], [False, False, True])
    assert data.episode_returns.tolist() == [4, 1]


def test_columns_are_ordered_by_number_and_others_are_named(caplog):
    values = {f"{name}_{i}": start + i for name, start in (("obs", 0), ("next_obs", 20)) for i in range(12)}
    values = dict(sorted((values | {"action": 1, "reward": 2, "terminated": 0, "log_prob": -3, "note": "a"}).items()))
    data = load(f"{','.join(values)}\n{','.join(map(str, values.values()))}\n")
    assert (data.observations.tolist(), data.next_observations.tolist()) == ([[*range(12)]], [[*range(20, 32)]])
    assert data.action_log_probs.tolist() == [-3]
    assert "not used: note" in caplog.text


def episodes(labels):
    return "episode,obs,action,reward,terminated\n" + "".join(f"{label},{i},0,1,0\n" for i, label in enumerate(labels))


def test_an_episode_column_parts_episodes():
    data = load(episodes("aaabb"))
    assert data.episode_lengths.tolist() == [3, 2]
    assert data.next_observations[:, 0].tolist() == [1, 2, 4]


def test_done_is_not_taken_to_mean_terminal():
    with pytest.raises(InputError, match="does not tell terminals from time-outs"):
        load("obs,action,reward,done\n0,0,1,0\n1,0,1,1\n")
    data = load(CLEAN.replace("terminated", "done").replace("False,True", "True,True"))
    assert data.terminals.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.75", "NaN"), "action_0 is 'NaN' in line 4"),
        ("Title\n\n" + CLEAN.replace("0.75", ""), "action_0 is empty in line 6"),
        (CLEAN.replace("0.75", "1e39"), "action_0 is '1e39' in line 4"),
        (CLEAN.replace("0.75", '"1,234"'), "action_0 is '1,234' in line 4"),
        (EUROPEAN.replace("0,75", "1.234"), "action_0 is '1.234' in line 4"),
        (CLEAN.replace("True,False", "maybe,False"), "terminated is 'maybe' in line 3"),
        (CLEAN.replace("True,False", "True"), "line 3 ends before truncated"),
        (CLEAN.replace("0.75", "0,75"), "line 4 runs past truncated"),
        (CLEAN.replace("obs_1", "obs_2"), "obs_2 but no number 1"),
        (CLEAN.replace("obs_1", "OBS_0"), "obs_0 and OBS_0 mean the same"),
        (CLEAN.replace("terminated", "finished"), "no key terminals, terminated or done"),
        (CLEAN + HEADER.replace("obs_0,obs_1", "obs_1,obs_0") + "\n" + BODY, "header in line 6 differs"),
        (episodes("abab"), "episode a goes on in line 4"),
        (episodes(["a", "", "b"]), "episode is empty in line 3"),
        (CLEAN.replace("\n2.5", "\n#N/A"), "obs_0 is '#N/A' in line 4"),
        (CLEAN.replace("\n", "\n\n# a\n").replace(",-1.0", ","), "reward is empty in line 10"),
        (CLEAN.replace("\n", ",\n").replace("True,False,", "True,False,1"), "line 3 runs past truncated"),
        (f'{VECTORS}"[1.\n 2.]",0,1,0\n[1.],0,1,1\n', "obs has 1 values in line 4, and the first row has 2"),
        (f"{VECTORS}[1. 2.],0,1,0\n[1. nan],0,1,1\n", "obs is '[1. nan]' in line 3"),
        (f"{VECTORS}[1. ... 2.],0,1,1\n", "NumPy left values out"),
        (f"{VECTORS}[1. 2.],0,[1. 2.],1\n", "reward has shape (1, 2)"),
        (VECTORS.replace(",", ";") + "[1,5 2,5];0,5;1;1\n", "may hold decimal commas"),
        (f"# {CLEAN}# {HEADER.replace('obs_0,obs_1', 'obs_1,obs_0')}\n{BODY}", "in line 6"),
        (HEADER, "No rows"),
        (BODY, "header"),
        ("", "header"),
    ],
)
def test_a_bad_table_exits_2_naming_the_column_and_line(mbpo, text, message):
    Path("log.csv").write_text(text)
    status, _, stderr = mbpo("dataset-info log.csv")
    assert (status, stderr.count("\n")) == (2, 1)
    assert message in stderr


@pytest.mark.parametrize(
    "printed",
    [
        str,
        repr,
        lambda row: row.tolist(),
        lambda row: list(row),
        lambda row: tuple(row.tolist()),
        lambda row: row[None],
        lambda row: f"tensor({row.tolist()}, device='cuda:0')",
        lambda row: str(row.tolist()).replace(" ", ""),
    ],
)
def test_a_cell_may_hold_a_printed_vector(printed):
    obs = np.float32(np.arange(60).reshape(2, 30) / 4 - 3)  # long enough for NumPy to break the line
    rows = (f'"{printed(obs[i])}","{printed(obs[i, :1])}","{printed(obs[i, 1:2])}",[{i == 1}]\n' for i in (0, 1))
    data = load(VECTORS + "".join(rows))
    assert_array_equal(data.observations, obs)
    assert_array_equal(np.column_stack([data.actions, data.rewards]), obs[:, :2])
    assert data.terminals.tolist() == [False, True]


def parquet(**changes):
    columns = {"obs": [[0.5, 1], [1.5, 2], [2.5, 3]], "action_0": [1, 0, -1], "reward": [1.0, 2, 3], "note": [b"a"] * 3}
    pyarrow.parquet.write_table(pa.table(columns | {"terminated": [False, False, True], **changes}), "log", 2)
    return load_dataset("log")


@pytest.mark.parametrize(
    "obs",
    [
        [[0.5, 1], [1.5, 2], [2.5, 3]],
        [[[0.5], [1]], [[1.5], [2]], [[2.5], [3]]],
        ["[0.5 1. ]", "[1.5 2. ]", "[2.5 3. ]"],
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.float32([[0.5, 1], [1.5, 2], [2.5, 3]])),
    ],
)
def test_parquet_reads_like_csv(obs):
    data = parquet(obs=obs, episode=pa.array(["a"] * 3).dictionary_encode())
    assert data.observations.tolist() == [[0.5, 1], [1.5, 2], [2.5, 3]]
    assert (data.actions[:, 0].tolist(), data.terminals.tolist()) == ([1, 0, -1], [False, False, True])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": [1.0, None, 3]}, "reward is empty in row 1"),
        ({"terminated": [False, False, None]}, "terminated is empty in row 2"),
        ({"obs": [[1.0], None, [2.0]]}, "obs is empty in row 1"),
        ({"obs": [{"x": 1.0}] * 3}, "obs holds values of type struct"),
    ],
)
def test_bad_parquet_is_refused_by_column_and_row(changes, message):
    with pytest.raises(InputError, match=message):
        parquet(**changes)


def test_a_gap_in_an_optional_column_does_not_cost_the_log(caplog):
    data = load("obs,action,reward,terminated,log_prob\n0,0,1,0,-inf\n1,1,2,0,\n2,0,3,1,-2\n")
    assert_array_equal(data.action_log_probs, [-np.inf, np.nan, -2])
    assert "action_log_probs is -inf in row 0" in caplog.text


def test_a_bad_archive_is_refused(monkeypatch):
    with pytest.raises(InputError, match="damaged"):
        load(gzip.compress(CLEAN.encode())[:-20])
    with pytest.raises(InputError, match="several files"):
        load(zipped(one=CLEAN, two=CLEAN))
    monkeypatch.setattr(fields, "available_memory", lambda: 100_000)
    with pytest.raises(InputError, match="GB of memory"):
        load(gzip.compress((CLEAN * 1000).encode()))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(arrays(np.float32, (3, 3), elements=st.floats(-(2.0**99), 2.0**99, width=32)), st.sampled_from(",;\t|"))
def test_any_float32_survives_a_table(values, delimiter):
    text = VECTORS + "".join(",".join([*map(repr, row), "1\n"]) for row in values.tolist())
    data = load(text.replace(",", delimiter).replace(".", "," if delimiter == ";" else "."))
    assert_array_equal(np.column_stack([data.observations, data.actions, data.rewards]), values)


@given(st.text("aé×µ°−日я😀\u200b\xa0 \n#:", max_size=12), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_unicode_text_is_never_taken_for_a_code_page(text, encoding):
    assert decode_text(text.encode(encoding)) == text
