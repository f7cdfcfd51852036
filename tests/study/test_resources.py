"""What the machine has, under the limits of containers and schedulers."""

import resource
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from helpers import ENVIRONMENT
from mbpo_tf import InputError
from mbpo_tf.runs import resources
from mbpo_tf.runs.resources import MemoryNeed

GB = 10**9
NO_LIMIT = 9223372036854771712  # as version 1 writes it


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")

    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(64), raising=False)
    return make


@pytest.mark.parametrize(
    ("membership", "files", "memory", "cores"),
    [
        pytest.param("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, 100, 64, id="v2-unlimited"),
        pytest.param(
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": 8 * GB,
                "job/memory.current": 7 * GB,
                "job/memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {4 * GB}",
                "job/cpu.max": "250000 100000",
            },
            6,
            3,
            id="v2-limit-above",
        ),
        pytest.param(
            "5:memory:/slurm/job\n3:cpu,cpuacct:/slurm/job\n0::/",
            {
                "memory/slurm/job/memory.stat": f"hierarchical_memory_limit {8 * GB}\ntotal_cache {2 * GB}\n"
                f"total_rss {3 * GB}",
                "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": 400000,
                "cpu,cpuacct/slurm/job/cpu.cfs_period_us": 100000,
            },
            5,
            4,
            id="v1-slurm",
        ),
        pytest.param(
            "5:memory:/pod/container\n3:cpu:/pod/container",
            {
                "memory/memory.limit_in_bytes": NO_LIMIT,
                "memory/memory.stat": f"hierarchical_memory_limit {3 * GB}",
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
            },
            3,
            64,
            id="v1-container-with-a-hidden-parent",
        ),
    ],
)
def test_control_groups_limit_memory_and_cores(cgroups, membership, files, memory, cores):
    cgroups(membership, files)
    assert (resources.available_memory(), resources.usable_cores()) == (memory * GB, cores)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces it")
def test_ulimit_v_limits_each_processs_addresses_and_not_the_number_of_runs(cgroups, monkeypatch):
    cgroups("0::/", {})
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(vms=GB, rss=0.1 * GB))
    limits = {resource.RLIMIT_AS: (4 * GB, -1)}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: limits[kind])
    assert resources.available_memory() == 3 * GB
    assert resources.divide_machine(20, 2 * GB, None, None)[0] == 20
    resources.check_memory(MemoryNeed(0.5 * GB, 0, 0))
    with pytest.raises(InputError, match=r"4\.4 GB of address space.*ulimit -v allows 4\.0 GB"):
        resources.check_memory(MemoryNeed(GB, 0, 0))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces it")
def test_a_real_ulimit_that_tensorflow_would_crash_under_is_refused():
    script = 'ulimit -v 2600000 && exec "$0" -m mbpo_tf train --env Pendulum-v1 --preset debug'
    result = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True, env=ENVIRONMENT)
    assert result.returncode == 2
    assert "ulimit -v allows 2.7 GB" in result.stderr


def test_windows_gets_a_message_and_not_an_import_error(mbpo, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    status, _, stderr = mbpo("train --env Pendulum-v1")
    assert (status, "WSL" in stderr) == (2, True)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ((20, 1, None, None), (8, 1)),
        ((3, 1, None, None), (3, 2)),
        ((20, 1, None, 4), (2, 4)),
        ((20, 1, 5, None), (5, 1)),
        ((20, 30, None, None), (3, 2)),
    ],
)
def test_cores_and_memory_are_divided(monkeypatch, asked, expected):
    monkeypatch.setattr(resources, "usable_cores", lambda: 8)
    monkeypatch.setattr(resources, "_free_memory", lambda: 100)
    assert resources.divide_machine(*asked) == expected
