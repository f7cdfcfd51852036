"""From a crane's log, through an estimate and a guarded trial, to an exported controller. It takes about six minutes.

python improve.py [key=value ...]
"""


import crane
from matplotlib.figure import Figure

import mbpo_tf

RULES = {"env.objective": "crane:delivery", "env.cost": "crane:swaying", "cost_limit": 1, "eval.max_steps": 200}


def learn_from_the_log(overrides):
    crane.write_log("crane.csv")
    settings = [f"{key}={value}" for key, value in (RULES | {"dataset.columns": crane.COLUMNS}).items()]
    bounds = ["dataset.action_low=-100", "dataset.action_high=100"]
    return mbpo_tf.train(mbpo_tf.load_config(None, settings + bounds + overrides, dataset="crane.csv", out="runs/log"))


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
