"""Train on an environment built in Python, and extend the run afterwards."""

import gymnasium as gym

import mbpo_tf


def pendulum_on_mars() -> gym.Env:
    return gym.make("Pendulum-v1", g=3.7)


config = mbpo_tf.load_config(algo="redq", preset="debug", utd=2, steps=300)
run = mbpo_tf.train(config, env_factory=pendulum_on_mars)
run = mbpo_tf.resume(run, steps=400, env_factory=pendulum_on_mars)
print("logged at steps", [row["env_steps"] for row in run.metrics])
