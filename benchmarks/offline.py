"""CQL, BCQ and BEAR updates beside d3rlpy's, at the `paper` preset's sizes on Hopper, sampling included.

python benchmarks/offline.py [--peers PYTHON] [--threads N] [--rounds N]
"""

import tempfile
from functools import partial
from pathlib import Path

from common import contest, matmul_flops, peak_job, report_peak, spread

OBS, ACT, ROWS, UPDATES_PER_JOB = 11, 3, 100_000, 20
# Both libraries are timed after any warm-up phase.
SETTINGS = {"cql": ["cql.cloning_updates=0"], "bcq": [], "bear": ["bear.warmup_updates=0"]}


def random_data() -> dict:
    import numpy as np

    rng = np.random.default_rng(0)
    arrays = {"observations": (ROWS, OBS), "actions": (ROWS, ACT), "rewards": (ROWS,)}
    data = {key: rng.uniform(-1, 1, shape).astype(np.float32) for key, shape in arrays.items()}
    return data | {"terminals": (np.arange(ROWS) % 200 == 199).astype(np.float32)}


def our_jobs(threads: int) -> dict:
    import numpy as np
    from threadpoolctl import threadpool_limits

    import mbpo_tf
    from mbpo_tf.learner import Learner
    from mbpo_tf.wiring.plan import make_plan

    threadpool_limits(1, user_api="blas")
    jobs = {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "data.npz"), **random_data())
        for algo, settings in SETTINGS.items():
            flags = {"env": "Hopper-v4", "algo": algo, "preset": "paper", "threads": threads, "dataset": path}
            learner = Learner.from_plan(make_plan(mbpo_tf.load_config(None, settings, **flags)))
            starts = iter(range(0, 10**9, UPDATES_PER_JOB))
            jobs[algo] = partial(_next_block, learner, starts)
    return {"peak": peak_job(), **jobs}


def _next_block(learner, starts) -> None:
    start = next(starts)
    learner.updates.offline(start, start + UPDATES_PER_JOB, 1)


def flops() -> dict[str, int]:
    """A backward pass costs two forward ones, or one where only the input's gradient is needed."""
    actor, critic = matmul_flops(1, OBS, 256, 256, 256, 2 * ACT), matmul_flops(1, OBS + ACT, 256, 256, 256, 1)
    cql = 256 * (4 * actor + 2 * critic * (3 * 31 + 1 + 2))
    encoder, decoder = matmul_flops(1, OBS + ACT, 750, 750, 4 * ACT), matmul_flops(1, OBS + 2 * ACT, 750, 750, ACT)
    actor, critic = matmul_flops(1, OBS, 400, 300, 2 * ACT), matmul_flops(1, OBS + ACT, 400, 300, 1)
    shared = 3 * (encoder + decoder) + 2 * critic * (3 + 10)
    bcq = 100 * (shared + 11 * decoder + 13 * actor + 2 * critic)
    bear = 100 * (shared + 5 * decoder + 4 * actor + 2 * 5 * 2 * critic)
    return {"cql": cql, "bcq": bcq, "bear": bear}


def report(seconds: dict[str, list[float]]) -> None:
    peak = report_peak(seconds["peak"])
    for algo, work in flops().items():
        for name in (name for name in (algo, f"d3rlpy {algo}") if name in seconds):
            each = [job / UPDATES_PER_JOB for job in seconds[name]]
            shares = spread([100 * work / update / peak for update in each], 0)
            times = spread([1000 * update for update in each], 1)
            print(f"{name}: {times} ms; {work / 1e9:.2f} GFLOP, {shares} % of peak")
        if theirs := seconds.get(f"d3rlpy {algo}"):
            print(f"  mbpo-tf is {spread([a / b for a, b in zip(theirs, seconds[algo], strict=True)])} times as fast")


if __name__ == "__main__":
    contest(__doc__, our_jobs, [["offline_peer.py"]], report)
