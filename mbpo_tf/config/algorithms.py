"""The registry of algorithms. An algorithm's numbers, if it has any, are in `configs/algos/` or `configs/offline/`."""

from functools import partial
from typing import NamedTuple


class Algorithm(NamedTuple):
    cls: str
    """Inside `mbpo_tf.agents`. It is only named, so that a config is checked before TensorFlow loads."""
    reads: tuple[str, ...]
    """The sections and keys that only some algorithms read."""
    needs_data: bool = True
    takes_choices: bool = False
    """Discrete actions."""
    relabels_goals: bool = False
    """Not for one that holds to the data's actions, which were meant for the data's goals."""
    ties_actor: bool = False
    """Whether it trains its actor at every update, with no other choice."""


def _agent(keys: str) -> tuple[str, ...]:
    return tuple(f"agent.{key}" for key in keys.split())


_MODEL = ("model", "rollout")
_CRITICS = (
    "optimizer",
    *_agent("hidden num_critics critic_lr tau target_update_interval reward_scale ignore_terminals priority"),
    *_agent("critic_layer_norm critic_dropout critic_head_scale"),
)
_ACTOR = (*_CRITICS, *_agent("actor_lr actor_head_scale"))
_SOFT = (
    *_ACTOR,
    "explore",
    *_agent("target_subset actor_q alpha alpha_lr learn_alpha max_alpha target_entropy backup"),
)
_SAC = (*_SOFT, *_agent("action_prior critic_rows critic_groups group_batches"))
_MBPO = (*_SAC, *_MODEL, *_agent("lookahead discount_ramp"))

_sac = partial(Algorithm, "sac:SAC", takes_choices=True, relabels_goals=True)
_cql = partial(Algorithm, "offline.cql:CQL", takes_choices=True, ties_actor=True)

ALGORITHMS = {
    "mbpo": _sac(_MBPO, needs_data=False),
    "sac": _sac(_SAC, needs_data=False),
    "redq": _sac(_SAC, needs_data=False),
    "mopo": _sac(_MBPO),
    "cql": _cql((*_SOFT, "cql")),
    "adaptive-cql": _cql((*_SOFT, "cql")),
    "combo": _cql((*_SOFT, "cql", *_MODEL)),
    "bear": Algorithm("offline.bear:BEAR", (*_ACTOR, "vae", "bear")),
    "bear-is": Algorithm("offline.bear:BEAR", (*_ACTOR, "vae", "bear")),
    "bcq": Algorithm("offline.bcq:BCQ", (*_ACTOR, "vae", "bcq")),
    "bc": Algorithm("offline.bc:BC", ("vae",), takes_choices=True, ties_actor=True),
    "dqfd": Algorithm("offline.dqfd:DQfD", (*_ACTOR, "vae", "dqfd")),
    "kl-control": Algorithm("offline.kl_control:KLControl", (*_ACTOR, "kl_control")),
    "ql-cvae": Algorithm("offline.ql_cvae:QLCVAE", (*_CRITICS, "agent.backup", "vae", "ql_cvae")),
}
READERS = {"rollout.real_ratio": tuple(ALGORITHMS)} | {
    name: tuple(algo for algo, other in ALGORITHMS.items() if name in other.reads)
    for each in ALGORITHMS.values()
    for name in each.reads
}


def is_read(name: str, algo: str) -> bool:
    """For a section or a dotted key. All algorithms read what none of them lists."""
    return algo in (READERS.get(name) or READERS.get(name.partition(".")[0], (algo,)))
