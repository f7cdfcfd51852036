"""The lookahead preset's update and its ensemble's fitting step, as shares of the matmul peak, at Walker2d's sizes.

python benchmarks/lookahead.py [--threads N] [--rounds N]
"""

from common import contest, matmul_flops, peak_job, report_peak, spread

import mbpo_tf
from mbpo_tf.core.transitions import SMALL_HIDDEN

OBSERVATIONS, ACTIONS, STEPS_PER_JOB = 17, 6, 20
CONFIG = {"env": "Walker2d-v4", "preset": "lookahead"}


def our_jobs(threads: int) -> dict:
    import numpy as np
    from threadpoolctl import threadpool_limits

    from mbpo_tf.dynamics.ensemble import STEPS_PER_CALL, Progress
    from mbpo_tf.envs.collector import collect
    from mbpo_tf.wiring.plan import make_plan

    threadpool_limits(1, user_api="blas")
    config = mbpo_tf.load_config(threads=threads, **CONFIG)
    learner = mbpo_tf.Learner.from_plan(plan := make_plan(config))
    for transition in zip(*collect(plan.task, None, config.warmup_steps, seed=0), strict=True):
        learner.observe(*transition[:6])
    learner.learn()
    real, rng = learner.replay_buffer, np.random.default_rng(0)

    def updates() -> None:
        for t in range(STEPS_PER_JOB):
            learner.updates.after_step(t, learner.imagination.real_ratio)

    def ensemble() -> None:
        batches = rng.integers(len(real), size=(STEPS_PER_CALL, config.model.num_networks, config.model.batch_size))
        learner.model.newest.model.predictor.own.descend(real, batches, Progress(np.zeros(0), {}))

    return {"peak": peak_job(), "update": updates, "ensemble": ensemble}


def report(seconds: dict[str, list[float]]) -> None:
    from mbpo_tf.dynamics.ensemble import STEPS_PER_CALL

    peak, config = report_peak(seconds["peak"]), mbpo_tf.load_config(**CONFIG)
    agent, model, inputs = config.agent, config.model, OBSERVATIONS + ACTIONS
    actor = matmul_flops(1, OBSERVATIONS, *agent.hidden, 2 * ACTIONS)
    critics = agent.num_critics * matmul_flops(1, inputs, *agent.hidden, 1)
    member = matmul_flops(1, inputs, *[model.hidden_dim] * model.hidden_layers, 1 + OBSERVATIONS)
    # The calibration and the correction.
    beside = matmul_flops(1, inputs, *SMALL_HIDDEN, 3 * (1 + OBSERVATIONS)) + matmul_flops(1, inputs, *SMALL_HIDDEN, 1)
    # A backward pass costs two forward ones, or one where only the input's gradient is needed.
    update = 3 * (agent.lookahead + 1) * actor + 2 * agent.lookahead * (member + beside) + (3 + 2 + 1) * critics
    update += actor + critics + (member + beside) / 2  # δ, from two values of half a batch
    work = {
        "update": (STEPS_PER_JOB, agent.batch_size * update),
        "ensemble": (STEPS_PER_CALL, 3 * model.num_networks * model.batch_size * member),
    }
    for name, (count, flops) in work.items():
        shares = [100 * count * flops / each / peak for each in seconds[name]]
        print(f"{name}: {spread([1000 * each / count for each in seconds[name]])} ms, {spread(shares, 0)} % of peak")


if __name__ == "__main__":
    contest(__doc__, our_jobs, [], report)
