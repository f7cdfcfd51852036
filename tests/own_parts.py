"""A user's parts for `toy_tasks:Line-v0`, some of them broken on purpose. Use them as `own_parts:Name`."""

import numpy as np


class LineModel:
    """Learns how far a unit of action moves the point, and keeps no state."""

    def __init__(self, noise=0.01):
        self.noise = noise

    def fit(self, data):
        push, change = data.actions - 1, data.next_observations - data.observations
        self.gain, self.seen = (push * change).sum() / np.square(push).sum(), len(data)
        return {"gain": self.gain, "seen": self.seen}

    def sample(self, obs, act, rng):
        next_obs = obs + self.gain * (act - 1) + rng.normal(0, self.noise / self.seen, obs.shape)
        return next_obs, -abs(next_obs[:, 0])


class CountingModel(LineModel):
    """Each fit builds on those before it."""

    fits = 0

    def fit(self, data):
        self.fits += 1
        return super().fit(data) | {"fits": self.fits}

    def disagreement(self, obs, act):
        return abs(obs[:, 0])

    def state(self):
        return {"fits": self.fits, "gain": self.gain, "seen": np.array(self.seen)}

    def restore(self, state):
        vars(self).update(state)


class Widening:
    """Each round of rollouts is a step longer than the last, starts from the newest states, and stays near 0."""

    def __init__(self, reach=0.8):
        self.reach, self.rounds = reach, 0

    def length(self, epoch):
        return 2 + self.rounds

    def starts(self, replay_buffer, rng):
        return len(replay_buffer) - 1 - rng.integers(20, size=500)

    def keep(self, step):
        return step.disagreement < self.reach

    def penalty(self, step):
        return step.actions[:, 0] * 0 + 10

    def metrics(self):
        self.rounds += 1
        return {"rounds": self.rounds}

    def state(self):
        return {"rounds": self.rounds}

    def restore(self, state):
        self.rounds = state["rounds"]


class Sticky:
    """Holds each action for some steps."""

    def __init__(self, hold=1):
        self.hold, self.action = hold, np.zeros(1)

    def act(self, step):
        if step.env_steps % self.hold == 0:
            self.action = (step.usual_action + step.rng.uniform(-1, 3)) / 2
        return self.action

    def state(self):
        return {"action": self.action}

    def restore(self, state):
        self.action = state["action"]


class StepCounter:
    def __init__(self, name="steps"):
        self.name, self.steps = name, 0

    def on_step(self, learner, transition):
        self.steps += 1

    def on_epoch_end(self, learner, metrics):
        metrics[f"counted/{self.name}"] = np.int64(self.steps)

    def state(self):
        return {"steps": self.steps}

    def restore(self, state):
        self.steps = state["steps"]


class Crashing(LineModel):
    def fit(self, data):
        return 1 / 0


def crashing_rule(obs, act, next_obs):
    return obs[0, 99]
