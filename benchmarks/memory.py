"""Memory and compilations over a long run, and the peak with Hopper's pools at their largest.

python benchmarks/memory.py refits|largest
"""

import os
import resource
import sys
import tempfile
from pathlib import Path

import psutil

import mbpo_tf


def refits(folder: Path) -> None:
    """100 refits at the paper's network sizes, while the data and the rollout length grow."""
    dumps = folder / "xla"
    os.environ["XLA_FLAGS"] = f"--xla_dump_to={dumps} --xla_dump_hlo_as_text"
    overrides = {
        "epoch_length": 250,
        "model.max_steps": 16,
        "rollout.batch_size": 2000,
        "rollout.schedule": [0, 100, 1, 15],
        "eval.episodes": 1,
    }
    config = mbpo_tf.load_config(
        None, overrides, env="Hopper-v4", preset="paper", steps=30_000, utd=0.1, out=folder / "run"
    )

    def report(row: dict) -> None:
        if (refit := row["epoch"] + 1) in (1, 5) or refit % 10 == 0:
            compilations = len(list(dumps.glob("*before_optimizations.txt")))
            print(
                f"refit {refit:3}: {psutil.Process().memory_info().rss / 1e6:.0f} MB, {row['pool/real_rows']} real "
                f"rows, rollouts of {row['model/rollout_length']}, {compilations} XLA compilations"
            )

    mbpo_tf.train(config, callbacks=[report])


def largest(folder: Path) -> None:
    """The paper's Hopper with full pools: 125,000 real rows, and 6 million from rollouts of length 15.

    To get there in minutes, the real rows are random steps, refits are cut short, and no rollout terminates.
    """
    overrides = {
        "warmup_steps": 123_750,
        "model.max_steps": 32,
        "rollout.schedule": [0, 0, 15, 15],
        "env.kwargs.terminate_when_unhealthy": False,
    }
    config = mbpo_tf.load_config(None, overrides, env="Hopper-v4", preset="paper", utd=1, out=folder / "run")
    row = mbpo_tf.train(config).metrics[-1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    disk = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"{row['pool/real_rows']} real and {row['pool/model_rows']} model rows")
    print(f"peak memory {peak / 1e9:.2f} GB, run folder {disk / 1e9:.2f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"refits": refits, "largest": largest}[sys.argv[1]](Path(scratch))
