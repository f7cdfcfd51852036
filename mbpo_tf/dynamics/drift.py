"""How the observations of `env.exogenous` move: by their own values and past, and by nothing else.

A model that sees everything learns the weather from the heating that answers it, and then lets the heating make it.
"""

from typing import Any

import numpy as np

from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.transitions import Batch
from mbpo_tf.dynamics.calibration import Calibration, fit_target_scale
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.nn.layers import new_weight


class Drift(Calibration):
    """A straight line, calibrated like any model. Until fitted, it changes nothing."""

    def __init__(self, spaces: Spaces) -> None:
        inputs, targets = spaces.obs_dim + spaces.act_dim, 1 + spaces.frame_dim
        super().__init__(inputs, targets)
        self._spaces = spaces
        self.head.first_fits *= 4  # it learns all that a line misses, such as where a clock wraps round
        self.bounds = new_weight(self, "bounds", np.zeros((2, inputs)), trainable=False)
        """The inputs are clipped to the range of the real ones, or to 0 if they are not to be seen."""
        self.own = new_weight(self, "own", np.zeros(targets), trainable=False)
        """1 for each target that it predicts."""
        self.slope = new_weight(self, "slope", np.zeros((inputs, targets)), trainable=False)

    def named_parts(self) -> dict[str, object]:
        return {f"drift_{name}": part for name, part in self.parts().items()}

    def overrule(self, xp: Any, values: Any, inputs: Any, now: Any, mean: Any, std: Any) -> tuple[Any, Any]:
        """A model's mean and std of [r, s′] with its own columns replaced. `now` is [0, s]."""
        values = {name: values[f"drift_{name}"] for name in self.parts()}
        own = values["noise"]
        inputs = xp.clip(inputs, own["bounds"][0], own["bounds"][1])
        line = values["targets"]["mean"] + xp.matmul(inputs - values["inputs"]["mean"], own["slope"])
        shift, own_std = self.shift_and_std(xp, values, inputs, line)
        return xp.where(own["own"] > 0, now + line + shift, mean), xp.where(own["own"] > 0, own_std, std)

    def fit_to(self, real: Batch, rng: np.random.Generator) -> None:
        spaces, size, scales = self._spaces, self._spaces.frame_dim, self.scales
        is_named, no_action = np.isin(np.arange(size), spaces.exogenous), np.zeros(spaces.act_dim, bool)
        is_seen = np.concatenate([is_named, *[is_named, no_action] * (spaces.history - 1), no_action])
        inputs = np.hstack([real.obs, real.action]) * is_seen
        self.bounds.assign(np.array([inputs.min(axis=0), inputs.max(axis=0)]))
        self.own.assign(np.append(0, is_named))
        outcomes = np.column_stack([real.reward, real.next_obs[:, :size]])
        changes = outcomes - np.pad(real.obs[:, :size], [(0, 0), (1, 0)])
        scales.inputs.fit(inputs)
        fit_target_scale(scales.targets, changes, outcomes)
        standardised, centre = scales.inputs(inputs).numpy(), scales.targets.mean.numpy()
        slope = np.linalg.lstsq(standardised, changes - centre, rcond=1e-4)[0]
        self.slope.assign(slope / scales.inputs.std.numpy()[:, None])
        is_calibrated = np.append(False, is_named & ~is_choice(spaces.observed_choices, size))
        self.fit(inputs, centre + standardised @ slope, np.where(is_calibrated, changes, np.float32(np.nan)), rng)
