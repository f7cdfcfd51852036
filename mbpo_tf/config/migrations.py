"""Configs of older formats, brought up to today's so that they mean what they did.

A step gets dotted keys before they are checked, so it may rename or drop one. If a preset sets a new key, the step
gives that key its earlier behaviour.
"""

from collections.abc import Mapping
from typing import Any

from mbpo_tf.config.keys import BadKey, flattened, merged, validated
from mbpo_tf.config.schema import CONFIG_VERSION

Values = dict[str, Any]


def upgraded(stored: Mapping[str, Any]) -> Values:
    """The dotted keys of a config of any format."""
    values = dict(flattened(stored))
    version = values.pop("format_version", CONFIG_VERSION)
    versions = [str(number) for number in range(1, CONFIG_VERSION + 1)]
    if (text := str(version).removesuffix(".0")) not in versions:
        message = f"format_version is {version}, and this mbpo-tf reads versions up to {CONFIG_VERSION}; upgrade it."
        raise BadKey("format_version", message)
    for step in _STEPS[versions.index(text) :]:
        values = step(values)
    return merged(values)


def _to_format_2(values: Values) -> Values:
    return {"preset": "fast"} | values


def _to_format_3(values: Values) -> Values:
    values = {key: value for key, value in values.items() if key not in ("episode_patience", "rollout.lookahead_noise")}
    if values.get("rollout.real_ratio") == 1 and values.get("agent.lookahead"):  # that was plain SAC
        values["agent.lookahead"] = 0
    return values | _schedules_in_steps(values) if "agent.critic_utd" in values else values


def _schedules_in_steps(values: Values) -> Values:
    """They counted updates."""
    keys = {"offline_updates", "agent.critic_utd", "agent.discount_ramp", "optimizer.milestones"}
    then = validated({key: values[key] for key in values.keys() & keys})

    def in_steps(updates: int) -> int:
        offline = min(updates, then.offline_updates)
        return max(offline + round((updates - offline) / then.agent.critic_utd), 1)

    schedules: Values = {}
    if then.optimizer.milestones:
        schedules["optimizer.milestones"] = list(map(in_steps, then.optimizer.milestones))
    if then.agent.discount_ramp:
        schedules["agent.discount_ramp"] = in_steps(then.agent.discount_ramp)
    return schedules


_STEPS = (_to_format_2, _to_format_3)
