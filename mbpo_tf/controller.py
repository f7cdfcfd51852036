"""A user's controller, named by `warmup_policy`. It acts until the model vouches for the policy, and again for the rest
of any episode that has used up its `cost_limit` or strayed from the data (after SOOPER, Wendl et al. 2026)."""

import inspect
from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np

from mbpo_tf.core.errors import InputError
from mbpo_tf.core.parts import has_method, make_part, resolve
from mbpo_tf.core.storage import State
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.policies.actors import Actor, actor_from_state

# A log with no variation in its actions says nothing of other ones. This is a std, in actions of [−1, 1].
DITHER = 0.04
# Of the discrete choices, this share is random.
RANDOM_SHARE = 0.1
# A change of hands is a jolt, so the last policy that was vouched for ends its episode, in at most so many steps.
LONGEST_TURN = 1000


def as_controller(source: Any, key: str = "warmup_policy") -> Any:
    """A function or an object that takes one observation, from either, from a class, or from `my_module:name`."""
    found = resolve(source, key) if isinstance(source, str) else source
    controller = make_part(found, {}, key) if inspect.isclass(found) else found
    if not callable(controller):
        raise InputError(f"{key}={source} cannot be called with an observation. Give it __call__(self, obs).")
    return controller


def _owner(controller: Any) -> Any:
    """A bound method's memory is its object's."""
    return getattr(controller, "__self__", controller)


def reset(controller: Any) -> None:
    getattr(_owner(controller), "reset", lambda: None)()


def controlled(controller: Any, obs: np.ndarray, spaces: Spaces, name: str) -> np.ndarray:
    """Its action in [−1, 1], for a flat observation."""
    given = controller(obs[: spaces.frame_dim].copy())
    if given is not None and not spaces.action_structure and np.size(given) == spaces.act_dim:
        given = np.reshape(given, spaces.action_low.shape)
    try:
        action = spaces.from_env_action(given)
    except InputError:
        action = np.array(np.nan)
    if action.ndim != 1 or not np.isfinite(action).all():
        raise InputError(f"{name} gave {given!r:.60}. Give a finite action of the space {spaces.action_space}.")
    return action.clip(-1, 1)


class Controller:
    def __init__(self, source: str, spaces: Spaces) -> None:
        self._name, self._spaces = f"warmup_policy={source}", spaces
        self._instances: dict[int, Any] = defaultdict(lambda: as_controller(source))
        self._seen: dict[int, list[np.ndarray]] = {}  # what each copy's controller was given since its reset
        self.is_relieved = False
        """Whether the policy may act."""
        self.vouched: Actor | None = None
        """The best policy that has passed its trial. Newer weights have had none."""
        self.acted_until: int | None = None
        """The number of the first real transition that may be the policy's."""
        self._rescued_at: dict[int, float] = {}  # the episode's cost when the controller took it back
        self._rescue_costs: list[float] = []

    @property
    def in_office(self) -> Actor | None:
        return self.vouched if self.is_relieved else None

    def has_turn(
        self, copy: int, episode_steps: int, episode_cost: float, limit: float | None, is_astray: bool
    ) -> bool:
        """A rescue can itself be costly, as when a brake sets a load swinging. So it waits until the episode has cost
        as much as the earlier rescues did."""
        was_acting = copy in self._seen
        is_spent = limit is not None and episode_cost > max(limit, fmean(self._rescue_costs or [0]))
        if (is_spent or is_astray) and not was_acting:
            self._rescued_at[copy] = episode_cost
        is_on_trial = not self.is_relieved and (was_acting or episode_steps % LONGEST_TURN == 0)
        if not (has_turn := is_on_trial or copy in self._rescued_at):
            self._seen.pop(copy, None)
        return has_turn

    def act(self, obs: np.ndarray, copy: int, rng: np.random.Generator | None, allowed: Any = None) -> np.ndarray:
        """With `rng` it is dithered. A controller that takes over, in an episode or at its start, is reset first."""
        spaces, controller = self._spaces, self._instances[copy]
        if copy not in self._seen:
            if copy and any(controller is other for number, other in self._instances.items() if number != copy):
                self._refuse_shared_memory(controller)
            reset(controller)
        self._seen.setdefault(copy, []).append(obs.copy())
        action = controlled(controller, obs, spaces, self._name)
        if rng is None:
            return action
        dithered = (action + DITHER * rng.standard_normal(action.shape, np.float32)).clip(-1, 1)
        for start, stop in spaces.choices:
            is_random = rng.random() < RANDOM_SHARE
            dithered[start:stop] = (spaces.random_action(rng, allowed) if is_random else action)[start:stop]
        return dithered

    def _refuse_shared_memory(self, controller: Any) -> None:
        if has_method(_owner(controller), "reset"):
            raise InputError(f"{self._name} is one object, and each environment needs its own. Name its class.")

    def end_episode(self, copy: int, cost: float) -> None:
        self._seen.pop(copy, None)
        self.end_rescue(copy, cost)

    def end_rescue(self, copy: int, cost: float) -> None:
        if copy in self._rescued_at:
            self._rescue_costs.append(cost - self._rescued_at.pop(copy))

    def state(self) -> State:
        rescues = {"rescued_at": self._rescued_at.get(0), "rescue_costs": list(self._rescue_costs)}
        seen = np.array(self._seen.get(0, ()), np.float32)
        trial = {"is_relieved": self.is_relieved, "vouched": self.vouched and self.vouched.state()}
        return trial | rescues | {"acted_until": self.acted_until, "seen": seen}

    def restore(self, state: State) -> None:
        """A controller's memory, such as an integral, comes back from being shown the same observations."""
        self.is_relieved, self.acted_until = state["is_relieved"], state["acted_until"]
        self.vouched = state["vouched"] and actor_from_state(state["vouched"])
        self._rescued_at = {} if state["rescued_at"] is None else {0: state["rescued_at"]}
        self._rescue_costs = list(state["rescue_costs"])
        self._seen.clear()
        for obs in state["seen"]:
            self.act(obs, 0, None)
