"""What a run needs from the machine, and what the machine has."""

import math
import os
import platform
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from mbpo_tf.config.algorithms import is_read
from mbpo_tf.config.schedule import UpdateSchedule, largest_model_pool, offline_block
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.transitions import Layout
from mbpo_tf.core.version import __version__

# The most that has been measured to help; see docs/benchmarks.md.
MOST_DEFAULT_THREADS = 2
USUAL_SAMPLES = 10  # of a VAE, at each state
LIBRARY_BYTES = 1.2e9  # TensorFlow, MuJoCo and the compiled code
LIBRARY_ADDRESS_BYTES = 3.4e9  # what they reserve, with two threads; `ulimit -v` limits this and not what is used
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


class MemoryNeed(NamedTuple):
    real_pool: float
    model_pool: float
    networks: float

    @property
    def total(self) -> float:
        return LIBRARY_BYTES + sum(self)


def real_pool_rows(config: Config, dataset_rows: int) -> int:
    return dataset_rows + min(config.real_pool_size, config.steps)


def memory_need(config: Config, layout: Layout, fits_model: bool, dataset_rows: int = 0) -> MemoryNeed:
    """Bytes, with the pools at their largest."""
    agent, model, inputs = config.agent, config.model, layout.obs_dim + layout.act_dim
    floats = _training_floats(agent.num_critics + 1, (inputs, *agent.hidden), agent.batch_size)
    real_rows, slots = real_pool_rows(config, dataset_rows), max(UpdateSchedule(agent).slots, offline_block(config))
    sampled = config.algorithm_section.needs().sampled_actions * agent.batch_size
    floats += _training_floats(agent.num_critics, agent.hidden, sampled) if sampled else 0
    if is_read("vae", config.algo):
        floats += _training_floats(2, (inputs, *config.vae.hidden), max(sampled, USUAL_SAMPLES * agent.batch_size))
    floats += 3 * slots * agent.critic_groups * agent.batch_size * layout.width
    if fits_model:
        sizes = (inputs, *[model.hidden_dim] * model.hidden_layers)
        floats += _training_floats(model.num_networks, sizes, model.batch_size)
        floats += real_rows * (3 * layout.width + 6 * model.num_networks)  # a refit's copies and orders
    row = 4 * layout.width
    model_rows = largest_model_pool(config) * (2 if model.overlap else 1)
    return MemoryNeed(row * (real_rows + 2 * dataset_rows), row * model_rows, 4 * floats)


def _training_floats(members: int, sizes: tuple[int, ...], batch_size: int) -> int:
    """Roughly: weights with their gradients, Adam slots, targets and saved copies, and a batch's activations."""
    return members * (10 * sum(a * b for a, b in pairwise(sizes)) + 6 * batch_size * sum(sizes))


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def check_memory(need: MemoryNeed) -> None:
    held = psutil.Process().memory_info()
    addresses, limit = max(held.vms, LIBRARY_ADDRESS_BYTES) + sum(need), _address_limit()
    if addresses > limit:
        raise InputError(
            f"This run reserves at least {gigabytes(addresses)} of address space, far more than it uses, "
            f"and ulimit -v allows {gigabytes(limit)}. Raise that limit, or lift it."
        )
    # What this process already holds of the libraries is not needed twice.
    available = _free_memory() + min(held.rss, LIBRARY_BYTES)
    if need.total <= available:
        return
    part, remedy = {
        need.networks: ("the networks and batches", "agent.hidden, model.hidden_dim or the batch sizes"),
        need.real_pool: ("the real pool", "real_pool_size, or the dataset's size"),
        need.model_pool: ("the model pool", "rollout.batch_size, rollout.retain_epochs or rollout.schedule's lengths"),
    }[max(need)]
    raise InputError(
        f"This run needs about {gigabytes(need.total)} of memory, {gigabytes(max(need))} of it for {part}, "
        f"and {gigabytes(available)} is available. Lower {remedy}."
    )


def available_memory() -> float:
    """What this process can still allocate, within any limit that a container, a scheduler or `ulimit -v` has set."""
    return max(min(_free_memory(), _address_limit() - psutil.Process().memory_info().vms), 0)


def _address_limit() -> float:
    if not psutil.LINUX:
        return math.inf
    limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
    return math.inf if limit == psutil.RLIM_INFINITY else limit


def _free_memory() -> float:
    """For all processes together: a control group's limit is shared, unlike that of `ulimit -v`."""
    free: list[float] = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        stat = dict(pairwise(_words(group, "memory.stat")))
        limits = [*_words(group, "memory.max"), stat.get("hierarchical_memory_limit", "")]
        # Not the group's whole usage, since cached files are dropped as soon as the memory is needed.
        used = sum(int(stat.get(kind, 0)) for kind in ("anon", "total_rss"))
        free += [int(limit) - used for limit in limits if limit.isdigit()]
    return max(min(free), 0)


def usable_cores() -> int:
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        words = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        cores += [math.ceil(int(words[0]) / int(words[1]))] if words and words[0].isdigit() else []
    return min(cores)


def default_threads() -> int:
    return min(usable_cores(), MOST_DEFAULT_THREADS)


def divide_machine(runs: int, memory_each: float, workers: int | None, threads: int | None) -> tuple[int, int]:
    """Runs at a time and threads for each, where not given. Many thin runs do more work than a few wide ones."""
    cores = usable_cores()
    workers = max(min(runs, workers or int(min(cores // (threads or 1), _free_memory() // memory_each))), 1)
    return workers, threads or min(max(cores // workers, 1), MOST_DEFAULT_THREADS)


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's control groups and of all above them. In version 2 they name no controller."""
    folders = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            folders += [_CGROUPS / controllers / folder for folder in (own, *own.parents)]
    return folders


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names if os.access(folder / name, os.R_OK) for word in (folder / name).read_text().split()]


def describe_machine() -> dict[str, Any]:
    """The versions and hardware that `run.json` records."""
    versions = {"mbpo-tf": __version__, "python": platform.python_version()}
    for package in ("tensorflow", "keras", "tensorflow-probability", "numpy", "gymnasium", "mujoco"):
        versions[package] = next((found.version for found in metadata.distributions(name=package)), "unknown")
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    hardware = {
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "platform": platform.platform(),
    }
    return {"versions": versions, "hardware": hardware}
