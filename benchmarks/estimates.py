"""How near `estimate` comes to the truth, on policies from poor to good.

python benchmarks/estimates.py tank|crane [--seeds 0 1 2]
python benchmarks/estimates.py pendulum|hopper DATASET_OR_RUN [--seeds 0 1 2]
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tank
from scipy.stats import spearmanr

import mbpo_tf
from mbpo_tf.policies.policy import Policy

sys.path.append(str(Path(__file__).parents[1] / "examples" / "plant"))
import crane


class Case(NamedTuple):
    data: Any
    policies: dict[str, Any]
    """The first of a plant's is its own controller."""
    truths: dict[str, np.ndarray]
    """For each way of starting, each policy's real return and cost."""
    options: dict[str, Any]


def played(env, policy, seeds, steps, place=lambda env, seed: None):
    """The mean return and cost. `place` may put the plant in another state, and return its observation."""
    totals, act = np.zeros(2), getattr(policy, "act", policy)
    for seed in seeds:
        obs, _ = env.reset(seed=seed)
        obs = obs if (placed := place(env, seed)) is None else placed
        getattr(policy, "reset", lambda: None)()
        for _ in range(steps):
            obs, reward, terminated, _, info = env.step(act(obs))
            totals += reward, info.get("cost", 0)
            if terminated:
                break
    return totals / len(seeds)


def plant_case(module, env, policies, set_state, objective, cost):
    with tempfile.TemporaryDirectory() as folder:
        module.write_log(path := Path(folder, "log.csv"))
        data = mbpo_tf.load_dataset(path, columns=module.COLUMNS)
    starts = data.observations[::200]

    def place(env, seed):
        set_state(env, *starts[seed % len(starts)].tolist())
        return env.observe()

    truths = {
        "the log's states": [played(env, each, range(4 * len(starts)), 200, place) for each in policies.values()],
        "30 resets": [played(env, each, range(1000, 1030), 200) for each in policies.values()],
    }
    bounds = {"dataset.action_low": float(env.action_space.low[0]), "dataset.action_high": 100}
    return Case(data, policies, truths, {"objective": objective, "cost": cost, "overrides": bounds})


def tank_case(_):
    def set_state(env, *state):
        env.water, env.jacket, env.inlet, env.setpoint = state

    settings = [(3, 0.15), (0.5, 0.02), (1.5, 0.05), (3, 0), (1, 0.3), (2, 0.15), (6, 0.3), (10, 0.3), (3, 0.15, 68)]
    settings += [(5, 0.05, 73, 1), (8, 0.05, 75, 1), (6, 0.2, 80)]
    policies = {f"PI{each}": tank.PI(*each) for each in settings}
    policies |= {"valve at 40": lambda obs: [40], "on and off": lambda obs: [100 * (obs[0] < min(obs[3], 73))]}
    return plant_case(tank, tank.Tank(), policies, set_state, tank.tracking, tank.too_hot)


def crane_case(_):
    def set_state(env, position, speed, sway, sway_rate, target):
        env.position, env.speed, env.target = position, speed, target
        env.sway, env.sway_rate = np.radians([sway, sway_rate])

    settings = [(0.9, 45), (0.2, 45), (0.4, 45), (0.6, 45), (0.9, 10), (0.9, 25), (0.9, 70), (1.2, 45), (1.6, 45)]
    policies = {f"Positioner{each}": crane.Positioner(*each) for each in [*settings, (3, 30), (10, 45)]}
    policies["drive at 0"] = lambda obs: [0]
    return plant_case(crane, crane.Crane(), policies, set_state, crane.delivery, crane.swaying)


def swing_up(torque, gain=10.0, aim=0.0):
    """Pumps energy in, and balances near the top."""

    def act(obs):
        cos, sin, speed = obs.tolist()
        push = (
            -gain * (np.arctan2(sin, cos) - aim) - 2 * speed if cos > 0.85 else speed * (15 - 15 * cos - speed**2 / 2)
        )
        return np.float32([min(max(push, -torque), torque)])

    return act


def pendulum_case(path):
    settings = [(2,), (1.5,), (1,), (0.7,), (0.5,), (0.3,), (2, 3), (2, 10, 0.15)]
    policies = {f"swing_up{each}": swing_up(*each) for each in settings} | {
        "no torque": lambda obs: np.float32([0]),
        "brake": lambda obs: np.clip(-obs[2:], -2, 2),
        "full torque": lambda obs: np.float32([2]),
        "spin": lambda obs: np.float32([2 if obs[2] > 0 else -2]),
    }
    env = gym.make("Pendulum-v1").unwrapped
    truths = {"100 resets": [played(env, each, range(100), 200) for each in policies.values()]}
    return Case(path, policies, truths, {"env": "Pendulum-v1"})


def hopper_case(run):
    """The run's policy with its output layer scaled, or with noise on all weights in shares of their spread."""
    rng, trained = np.random.default_rng(0), mbpo_tf.load_policy(run)
    weights = trained.actor.network
    networks = {
        f"scale {scale}": weights | {name: scale * weights[name] for name in ("kernel_2", "bias_2")}
        for scale in (1, 0.8, 0.7, 0.6, 0.5, 0.4, 0.2, 0, -1)
    }
    for share in (0.5, 2):
        networks[f"noise {share}"] = {name: np.float32(rng.normal(w, share * w.std())) for name, w in weights.items()}
    policies = {name: Policy(replace(trained.actor, network=each), trained.spaces) for name, each in networks.items()}
    env = gym.make("Hopper-v4")
    return Case(run, policies, {"20 resets": [played(env, each, range(20), 1000) for each in policies.values()]}, {})


CASES = {"tank": tank_case, "crane": crane_case, "pendulum": pendulum_case, "hopper": hopper_case}


def report(case, results):
    first = next(iter(case.truths.values()))
    for name, each, (value, cost) in zip(case.policies, results, first, strict=True):
        costs = f"cost {cost:5.2f} in {each.cost}" if each.cost else ""
        print(
            f"  {name:22} {value:8.1f} in {each.value:8.1f} ({each.low:8.1f} to {each.high:8.1f})", costs, each.verdict
        )
    print(f"  the log: {results[0].log}; {dict(Counter(each.verdict for each in results))}")
    for starts, truths in case.truths.items():
        values, costs = np.transpose(truths)
        # A plant's own controller, without the log's dither, is the harder one to beat.
        usual = values[0] if "cost" in case.options else results[0].log.value
        held = sum(each.low <= value <= each.high for each, value in zip(results, values, strict=True))
        wrong = sum(each.verdict == "better" and value < usual for each, value in zip(results, values, strict=True))
        line = f"rank correlation {spearmanr([each.value for each in results], values)[0]:.2f}, "
        line += f"{held} of {len(results)} intervals hold, {wrong} wrongly called better"
        if results[0].cost:
            held = sum(each.cost.low <= cost <= each.cost.high for each, cost in zip(results, costs, strict=True))
            line += f", {held} of the costs' intervals hold"
        print(f"  from {starts}: {line}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    case = CASES[options.case](options.data)
    for seed in options.seeds:
        keys, started = case.options.get("overrides", {}) | {"seed": seed, "threads": 1}, time.process_time()
        results = mbpo_tf.estimate(case.policies.values(), case.data, **case.options | {"overrides": keys})
        print(f"seed {seed}: {time.process_time() - started:.0f} CPU seconds")
        report(case, results)


if __name__ == "__main__":
    main()
