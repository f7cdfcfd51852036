"""d3rlpy's CQL, BCQ and BEAR as a worker for offline.py, at the same sizes. Runs in the peer's environment."""

import os
import sys
from contextlib import redirect_stdout
from functools import partial

from common import serve
from offline import UPDATES_PER_JOB, random_data


def jobs() -> dict:
    import d3rlpy
    import torch
    from d3rlpy.algos import BCQConfig, BEARConfig, CQLConfig
    from d3rlpy.models import VectorEncoderFactory as Layers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    dataset = d3rlpy.dataset.MDPDataset(**random_data())
    constrained = {
        "batch_size": 100,
        "actor_encoder_factory": Layers([400, 300]),
        "critic_encoder_factory": Layers([400, 300]),
        "imitator_encoder_factory": Layers([750, 750]),
    }
    deep = {"actor_encoder_factory": Layers([256] * 3), "critic_encoder_factory": Layers([256] * 3)}
    configs = {
        "cql": CQLConfig(batch_size=256, n_action_samples=10, alpha_learning_rate=0, **deep),
        "bcq": BCQConfig(n_action_samples=10, **constrained),
        "bear": BEARConfig(n_target_samples=10, n_mmd_action_samples=5, warmup_steps=0, **constrained),
    }

    def update(algo) -> None:
        for _ in range(UPDATES_PER_JOB):
            algo.update(dataset.sample_transition_batch(algo.batch_size))

    algos = {name: config.create(device="cpu:0") for name, config in configs.items()}
    for algo in algos.values():
        algo.build_with_dataset(dataset)
    return {f"d3rlpy {name}": partial(update, algo) for name, algo in algos.items()}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # d3rlpy logs to the pipe that the timings go through
        built = jobs()
    serve(built)
