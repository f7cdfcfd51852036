"""A model that knows the pendulum's equations, has gravity and the motor wrong, and learns the rest with Keras.

python physics_residual.py [key=value ...]
mbpo-train --env Pendulum-v1 --steps 3000 model.cls=physics_residual:PhysicsWithResidual --out run
mbpo eval-model run --trust physics_residual
"""

import sys

import keras
import numpy as np
import tensorflow as tf

import mbpo_tf

DT, MAX_SPEED = 0.05, 8.0
BATCH_SIZE = 128


def known_acceleration(obs, act):
    """The task's is 15 sin θ + 3 u."""
    return 10 * obs[:, 1] + 2 * act[:, 0]


def features(obs, act):
    return tf.concat([obs[:, :2], obs[:, 2:] / MAX_SPEED, act / 2], axis=1)


class PhysicsWithResidual:
    """Observations are cos θ, sin θ and the angular speed. The run adds the noise, and all else that a model needs."""

    def __init__(self, seed: int, hidden: int = 32, steps: int = 200):
        self.seed, self.steps = seed, steps
        first = keras.layers.Dense(hidden, "tanh", kernel_initializer=keras.initializers.GlorotUniform(seed))
        self.network = keras.Sequential([keras.Input((4,)), first, keras.layers.Dense(1, kernel_initializer="zeros")])
        self.network.compile(keras.optimizers.Adam(2e-2), "mse")
        self.network.optimizer.build(self.network.trainable_variables)

    def fit(self, data: mbpo_tf.Transitions) -> dict[str, float]:
        obs, act, next_speed = data.observations, data.actions, data.next_observations[:, 2]
        inputs = features(obs, act).numpy()
        residuals = (next_speed - obs[:, 2]) / DT - known_acceleration(obs, act)
        is_held = np.arange(len(data)) % 5 == 0
        self.holdouts = [np.flatnonzero(is_held)]  # the noise is calibrated on these
        usable = np.flatnonzero(~is_held & (abs(next_speed) < MAX_SPEED))  # a clipped speed hides the acceleration
        for rows in np.random.default_rng([self.seed, len(data)]).choice(usable, (self.steps, BATCH_SIZE)):
            self.network.reset_metrics()
            loss = self.network.train_on_batch(inputs[rows], residuals[rows])
        return {"residual_loss": loss}  # logged as model/residual_loss

    def tf_predict(self, obs: tf.Tensor, act: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        angle, speed = tf.atan2(obs[:, 1], obs[:, 0]), obs[:, 2]
        reward = -(angle**2 + 0.1 * speed**2 + 0.001 * act[:, 0] ** 2)
        acceleration = known_acceleration(obs, act) + self.network(features(obs, act))[:, 0]
        speed = tf.clip_by_value(speed + acceleration * DT, -MAX_SPEED, MAX_SPEED)
        angle += speed * DT
        return tf.stack([tf.cos(angle), tf.sin(angle), speed], axis=1), reward

    def saved(self) -> dict[str, object]:
        return {"network": self.network, "optimizer": self.network.optimizer}


if __name__ == "__main__":
    config = mbpo_tf.load_config(env="Pendulum-v1", overrides=["steps=3000", *sys.argv[1:]])
    run = mbpo_tf.train(config, dynamics=PhysicsWithResidual)
    level, _ = mbpo_tf.load_dynamics(run, model=PhysicsWithResidual).predict([0, 1, 0], [0])
    print(f"gravity {level[2] / DT:.0f}")
    print(f"return {run.metrics[-1]['eval/return_mean']:.0f}")
