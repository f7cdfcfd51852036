"""From a crane's log, through an estimate and a guarded trial, to a policy and a plot. It takes about six minutes.

python improve.py [key=value ...]
"""

import sys

import crane
from matplotlib.figure import Figure

import mbpo_tf


def config(overrides, **flags):
    """The log's columns, the goal and the limit are in `crane.yaml`."""
    return mbpo_tf.load_config("crane.yaml", [*overrides, *sys.argv[1:]], **flags)


def plot(controllers, path):
    figure = Figure(figsize=(8, 6), layout="constrained")
    position, sway, drive = figure.subplots(3, sharex=True)
    for name, controller in controllers.items():
        obs, drives, _, _ = crane.episode(controller, seed=1001)
        seconds = [crane.PERIOD * step for step in range(len(obs))]
        position.plot(seconds, obs[:, 0], label=name)
        sway.plot(seconds, obs[:, 2])
        drive.plot(seconds, drives)
    position.plot(seconds, obs[:, 4], "k:", drawstyle="steps-post", label="target")
    for limit in (-crane.SWAY_LIMIT, crane.SWAY_LIMIT):
        sway.axhline(limit, color="tab:red", linestyle="--")
    position.set_ylabel("trolley, m")
    sway.set_ylabel("sway and its limit, °")
    drive.set(ylabel="drive, %", xlabel="seconds")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    crane.write_log("crane.csv")
    from_log = mbpo_tf.train(config([], dataset="crane.csv", out="runs/log"))

    log = mbpo_tf.load_dataset("crane.csv", columns=crane.COLUMNS)
    rules = {"objective": crane.delivery, "cost": crane.swaying, "cost_limit": 1, "horizon": crane.EPISODE_STEPS}
    for result in mbpo_tf.estimate([from_log, crane.Positioner(ramp=3, gain=45)], log, "crane:Crane-v0", **rules):
        print(f"{result.name}: {result.gain} over the log, so {result.verdict}: {result.reason}")

    trial = mbpo_tf.train(
        config(["warmup_policy=crane:Positioner"], env="crane:Crane-v0", steps=6000, out="runs/trial")
    )
    controllers = {"controller": crane.Positioner(), "policy": mbpo_tf.load_policy(trial)}
    for name, controller in (controllers | {"policy from the log": mbpo_tf.load_policy(from_log)}).items():
        print("{}: return {:.1f}, cost {:.2f}, drive travel {:.2f}".format(name, *crane.judge(controller)))
    plot(controllers, "responses.png")
