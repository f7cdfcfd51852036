import io
import zipfile

import numpy as np
import pytest

from mbpo_tf import InputError
from mbpo_tf.core.storage import ArchiveFormat, atomic_write

FORMAT = ArchiveFormat("policy", version=1)


def test_an_archive_keeps_arrays_and_json_and_is_a_plain_npz(tmp_path):
    FORMAT.write(tmp_path / "a.npz", {"n": 0.1, "part": {"w": np.arange(3.0), "none": None, "scalar": np.array(2)}})
    state = FORMAT.read(tmp_path / "a.npz")
    assert (state["n"], state["part"]["none"], state["part"]["scalar"].shape) == (0.1, None, ())
    assert state["part"]["w"].tolist() == np.load(tmp_path / "a.npz")["part/w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("written_as", "message"),
    [(ArchiveFormat("policy", 2), "format version 2.*Upgrade"), (ArchiveFormat("checkpoint", 1), "holds a checkpoint")],
)
def test_another_kind_or_a_newer_version_is_named(tmp_path, written_as, message):
    written_as.write(tmp_path / "a.npz", {})
    with pytest.raises(InputError, match=message):
        FORMAT.read(tmp_path / "a.npz")


def test_a_pickle_is_never_loaded(tmp_path):
    FORMAT.write(tmp_path / "a.npz", {})
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}], dtype=object))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("w.npy", pickled.getvalue())
    with pytest.raises(InputError, match="allow_pickle"):
        FORMAT.read(tmp_path / "a.npz")


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    (tmp_path / "file").write_text("old")

    def write_half():
        with atomic_write(tmp_path / "file") as file:
            file.write(b"ne")
            raise OSError("full")

    with pytest.raises(OSError, match="full"):
        write_half()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
