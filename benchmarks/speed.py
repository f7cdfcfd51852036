"""SAC updates beside SBX and Stable-Baselines3, and the ensemble as a share of the matmul peak, at Hopper's sizes.

python benchmarks/speed.py [--peers PYTHON] [--threads N] [--rounds N]
"""

from common import contest, matmul_flops, peak_job, report_peak, spread

UTD, BATCH, STEPS_PER_JOB = 20, 256, 3
ROLLOUTS = 100_000


def our_jobs(threads: int) -> dict:
    import itertools

    import numpy as np
    from threadpoolctl import threadpool_limits

    import mbpo_tf
    from mbpo_tf.dynamics.ensemble import STEPS_PER_CALL, Progress
    from mbpo_tf.envs.collector import collect
    from mbpo_tf.learner import Learner
    from mbpo_tf.wiring.plan import make_plan

    threadpool_limits(1, user_api="blas")
    config = mbpo_tf.load_config(env="Hopper-v4", preset="paper", threads=threads, overrides={"model.max_steps": 50})
    learner = Learner.from_plan(plan := make_plan(config))
    for transition in zip(*collect(plan.task, None, config.warmup_steps, seed=0), strict=True):
        learner.observe(*transition[:6])
    learner.learn()
    real, rng, clock = learner.replay_buffer, np.random.default_rng(0), itertools.count()

    def sac() -> None:
        for _ in range(STEPS_PER_JOB):
            learner.updates.after_step(next(clock), learner.imagination.real_ratio)

    def ensemble() -> None:
        batches = rng.integers(len(real), size=(STEPS_PER_CALL, config.model.num_networks, BATCH))
        learner.model.newest.model.predictor.own.descend(real, batches, Progress(np.zeros(0), {}))

    def rollouts() -> None:
        obs = real.layout.split(real.sample(rng, (ROLLOUTS,))).obs
        learner.rollouts.roll_out(learner.agent.sample_actions, obs, 1, rng)

    return {"peak": peak_job(), "ensemble": ensemble, "rollouts": rollouts, "mbpo-tf": sac}


def report(seconds: dict[str, list[float]]) -> None:
    from mbpo_tf.dynamics.ensemble import STEPS_PER_CALL

    peak = report_peak(seconds["peak"])
    actor, critic = matmul_flops(1, 11, 256, 256, 6), matmul_flops(1, 14, 256, 256, 1)
    member = matmul_flops(1, 14, 200, 200, 200, 200, 24)
    # A backward pass costs two forward ones, or one where only the input's gradient is needed.
    work = {
        "mbpo-tf": (UTD * STEPS_PER_JOB, BATCH * (4 * actor + 12 * critic)),
        "ensemble": (STEPS_PER_CALL, 3 * 7 * BATCH * member),
        "rollouts": (1, ROLLOUTS * (actor + member)),
    }
    for name, (count, flops) in work.items():
        shares = [100 * count * flops / each / peak for each in seconds[name]]
        print(f"{name}: {spread([1000 * each / count for each in seconds[name]])} ms, {spread(shares, 0)} % of peak")
    for name in sorted(seconds.keys() - work.keys() - {"peak"}):
        ratios = [theirs / ours for theirs, ours in zip(seconds[name], seconds["mbpo-tf"], strict=True)]
        each_update = [1000 * each / (UTD * STEPS_PER_JOB) for each in seconds[name]]
        print(f"{name}: {spread(each_update)} ms; mbpo-tf is {spread(ratios)} times as fast")


if __name__ == "__main__":
    contest(__doc__, our_jobs, [["peer.py", "sbx"], ["peer.py", "sb3"]], report)
