"""Which algorithms read which sections and keys. Whatever is not listed here, all of them read."""

_SAC = ("mbpo", "sac", "redq", "mopo")
_CQL = ("cql", "adaptive-cql", "combo")
_BEAR = ("bear", "bear-is")
_SOFT = (*_SAC, *_CQL)
_WITH_ACTOR = (*_SOFT, *_BEAR, "bcq", "dqfd", "kl-control")
_WITH_CRITICS = (*_WITH_ACTOR, "ql-cvae")


def _agent(algos: tuple[str, ...], *keys: str) -> dict[str, tuple[str, ...]]:
    return {f"agent.{key}": algos for key in keys}


_WITH_MODEL = ("mbpo", "mopo", "combo")

READERS = {
    "model": _WITH_MODEL,
    "rollout": _WITH_MODEL,
    "rollout.real_ratio": (*_WITH_CRITICS, "bc"),
    "agent.lookahead": ("mbpo", "mopo"),
    "agent.discount_ramp": ("mbpo", "mopo"),
    "explore": _SOFT,
    "cql": _CQL,
    "vae": (*_BEAR, "bcq", "bc", "dqfd", "ql-cvae"),
    "bear": _BEAR,
    "bcq": ("bcq",),
    "dqfd": ("dqfd",),
    "kl_control": ("kl-control",),
    "ql_cvae": ("ql-cvae",),
    "optimizer": _WITH_CRITICS,
    **_agent(_SAC, "action_prior", "critic_rows", "critic_groups", "group_batches"),
    **_agent(_SOFT, "target_subset", "actor_q", "alpha", "alpha_lr", "learn_alpha", "max_alpha", "target_entropy"),
    **_agent((*_SOFT, "ql-cvae"), "backup"),
    **_agent(_WITH_ACTOR, "actor_lr", "actor_head_scale"),
    **_agent(_WITH_CRITICS, "hidden", "num_critics", "critic_lr", "tau", "target_update_interval", "reward_scale"),
    **_agent(_WITH_CRITICS, "critic_layer_norm", "critic_dropout", "critic_head_scale", "ignore_terminals", "priority"),
}


def is_read(name: str, algo: str) -> bool:
    """For a section or a dotted key."""
    return algo in (READERS.get(name) or READERS.get(name.partition(".")[0], (algo,)))
