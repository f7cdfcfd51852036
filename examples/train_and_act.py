"""Train from Python, watch each epoch, and then drive the task with the saved policy.

`debug` finishes in seconds and learns little. Leave the preset out for a real run.
"""

import gymnasium as gym

import mbpo_tf


def report(metrics: dict[str, float]) -> None:
    print(f"step {metrics['env_steps']}: return {metrics['eval/return_mean']:.1f}")


config = mbpo_tf.load_config(env="InvertedPendulum-v5", preset="debug", overrides={"agent.num_critics": 4})
run = mbpo_tf.train(config, callbacks=[report])

policy = mbpo_tf.load_policy(run)
env = gym.make("InvertedPendulum-v5")
obs, _ = env.reset(seed=0)
steps, done = 0, False
while not done:
    obs, _, terminated, truncated, _ = env.step(policy.act(obs))
    steps, done = steps + 1, terminated or truncated
print(f"balanced for {steps} steps")
