"""A peer's SAC as a worker for speed.py. Runs in the peers' environment."""

import os
import sys
import warnings

from common import serve
from speed import BATCH, STEPS_PER_JOB, UTD


def main(name: str) -> None:
    warnings.simplefilter("ignore")
    import torch

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    if name == "sbx":
        from sbx import SAC
    else:
        from stable_baselines3 import SAC

    model = SAC("MlpPolicy", "Hopper-v4", learning_starts=5000, policy_kwargs={"net_arch": [256, 256]}, device="cpu")
    model.learn(5000)

    def sac() -> None:
        for _ in range(STEPS_PER_JOB):
            model.train(gradient_steps=UTD, batch_size=BATCH)

    serve({name: sac})


if __name__ == "__main__":
    main(sys.argv[1])
