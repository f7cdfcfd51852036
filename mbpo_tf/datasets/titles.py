"""Which field of a log a file's key or column stands for."""

import re
from collections import defaultdict
from collections.abc import Sequence

from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import KEYS, VECTORS

# Each field's titles, in the order of their numbers.
Titles = dict[str, list[str]]

PUBLISHED = {key: name for name, keys in KEYS.items() for key in keys}
_STATE = "(obs|observations?|states?)"
_NUMBER = "(ids?|idx|index|no|nr|num|number)?"
# Columns that tell which rows follow each other. A log may have several of each kind.
CLUES = ("episode", "stream", "step", "time")
# Matched against a title in lower case, without its separators and its number.
_SPELLINGS = {
    "observations": f"{_STATE}t?",
    "actions": "(acts?|actions?)t?",
    "rewards": "(rews?|rewards?)t?",
    "next_observations": f"(next|new){_STATE}|{_STATE}(next|new|prime)",
    "terminals": "(is)?(terminateds?|terminals?|terminations?)",
    "timeouts": "(is)?(truncateds?|truncations?|timeouts?)",
    "dones": "(is)?dones?",
    "firsts": "isfirst",
    "lasts": "islast",
    "discounts": "discounts?",
    "episode": f"(episodes?|eps?|traj|trajectory|rollout){_NUMBER}",
    "stream": f"(env|environment|worker|run|trial){_NUMBER}",
    "step": f"(global|total|env|episode|ep|sim)?((time)?steps?|frame|tick|sample)(count|counter|inepisode|{_NUMBER})",
    "time": "(t|elapsed|(date|wall|sim|elapsed|unix|epoch|local|utc)?(time|timestamp|clock))"
    "(s|ms|us|ns|secs?|seconds|utc)?|date|seconds",
    "action_log_probs": "(infos)?(action)?logprobs?",
    "data_policy_mean": "datapolicymean",
    "data_policy_logvar": "datapolicylogvar",
    "q_target": "qtarget",
}


def _plain(title: str) -> str:
    # The ï is of a byte-order mark, in a file that has stray bytes and so is not UTF-8.
    return re.sub(r"[\W_ï]", "", title.lower())


def part_of(title: str) -> str:
    """The key in a title such as observations/velocity, or else nothing."""
    match = re.fullmatch(rf"(next_?)?{_STATE}[/.](?P<key>[^\W\d].*)", title, re.IGNORECASE)
    return match["key"] if match else ""


def meaning(title: str) -> tuple[str | None, int]:
    """The field that a title belongs to, and its number there."""
    if title in PUBLISHED:
        return PUBLISHED[title], 0
    if part_of(title):
        return "next_observations" if title.lower().startswith("next") else "observations", -1
    spelled = re.sub(rf"{_STATE}(2(?=[\W_]+\d)|_?t[p+]?1(?!\d))", r"\1next", title.lower())  # obs2_0, obs_tp1
    if match := re.fullmatch(r"([a-z]+)(\d{1,9})?", _plain(spelled)):
        for name, spellings in _SPELLINGS.items():
            if re.fullmatch(spellings, match[1]) and (name in VECTORS or match[2] is None):
                return name, int(match[2] or 0)
    return None, 0


def _meanings(titles: Sequence[str]) -> dict[str, tuple[str | None, int]]:
    """What each title means beside the others."""
    meanings, plain = {title: meaning(title) for title in titles}, set(map(_plain, titles))
    for title, found in meanings.items():
        stem = _plain(title).removesuffix("2")
        if found == ("observations", 2) and stem in plain and f"{stem}1" not in plain:
            meanings[title] = "next_observations", 0  # obs2 beside obs
    whole = {name for name, number in meanings.values() if number >= 0}
    # A discount beside a log's own flags is some learner's, and says nothing of the rows.
    aside = {"discounts"} if whole & {"terminals", "dones"} and not whole & {"firsts", "lasts"} else set()
    meanings |= {
        title: (None, 0) for title, (name, n) in meanings.items() if name in aside or (n < 0 and name in whole)
    }
    exact = {name: key for name, keys in KEYS.items() for key in reversed(keys) if key in meanings}
    if not exact.keys() >= {"observations", "actions", "rewards"}:
        return meanings

    # In a published layout, a looser spelling can only add what is missing.
    settled = {*exact, *["dones"] * ("terminals" in exact)}
    has_other_state = any(name == "observations" and "state" in _plain(title) for title, (name, _) in meanings.items())
    for title, (name, _) in meanings.items():
        if title not in exact.values() and (name in settled or (has_other_state and "state" in _plain(title))):
            meanings[title] = None, 0
    return meanings


def titles_of_fields(titles: Sequence[str], where: str = "") -> Titles:
    meanings = _meanings(titles)
    found: dict[str, dict[int, str]] = defaultdict(dict)
    by_key = sorted(titles, key=lambda title: re.sub(r"\d+", lambda digits: digits[0].zfill(9), title))
    for title in by_key if any(number < 0 for _, number in meanings.values()) else titles:
        name, number = meanings[title]
        if name and (number < 0 or name in CLUES) and title not in found[name].values():
            number = len(found[name])
        if name and number in found[name]:
            raise InputError(f"{found[name][number]} and {title}{where} mean the same. Rename or remove one.")
        if name:
            found[name][number] = title
    for numbered in found.values():
        for expected, number in enumerate(sorted(numbered), start=min(*numbered, 1)):
            if number != expected:
                raise InputError(
                    f"There is {numbered[number]} but no number {expected} before it{where}. "
                    "Add that column, or renumber them."
                )
    return {name: [numbered[number] for number in sorted(numbered)] for name, numbered in found.items()}
