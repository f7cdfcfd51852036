"""Which field of a log a file's key or column stands for."""

import json
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from mbpo_tf.config.dataset_section import Columns
from mbpo_tf.core.errors import InputError, did_you_mean
from mbpo_tf.datasets.fields import VECTORS, listed

# Each field's titles, in the order of their numbers.
Titles = dict[str, list[str]]

# The keys of the published layouts. The first one present is used, ahead of any looser spelling.
KEYS = {
    "observations": ("observations", "obs"),
    "actions": ("actions",),
    "rewards": ("rewards",),
    "costs": ("costs", "cost", "infos/cost", "infos/costs"),
    "next_observations": ("next_observations", "next_obs"),
    "terminals": ("terminals", "terminations"),
    "timeouts": ("timeouts", "truncations"),
    "dones": ("dones",),
    "ends": ("episode_terminals", "episode_starts"),
    "action_log_probs": ("infos/action_log_probs", "action_log_probs", "log_probs"),
    **{name: (name, f"infos/{name}") for name in ("data_policy_mean", "data_policy_logvar", "q_target")},
}
PUBLISHED = {key: name for name, keys in KEYS.items() for key in keys}
_STATE = "(obs|observations?|states?)"
_NUMBER = "(ids?|idx|index|no|nr|num|number)?"
# Columns that tell which rows follow each other. A log may have several of each kind. A count may number the steps,
# or something else.
CLUES = ("episode", "stream", "step", "time", "count")
END_MARKS = {"terminals", "dones", "ends", "episode", "firsts", "lasts", "discounts"}
# Matched against a title in lower case, without its separators and its number.
_SPELLINGS = {
    "observations": f"{_STATE}t?",
    "actions": "(acts?|actions?)t?",
    "rewards": "(rews?|rewards?)t?",
    "costs": "(infos?)?costs?",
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
    "(s|ms|us|ns|secs?|seconds|utc)?|date|seconds|createdat|(epoch|unix)(s|ms|us|ns)",
    "count": f"(iter|iteration|seq|sequence|row|nsteps?){_NUMBER}|index|idx",
    "action_log_probs": "(infos)?(action)?logprobs?",
    "data_policy_mean": "datapolicymean",
    "data_policy_logvar": "datapolicylogvar",
    "q_target": "qtarget",
}


def _plain(title: str) -> str:
    # The ï is of a byte-order mark, in a file that has stray bytes and so is not UTF-8.
    return re.sub(r"[\W_ï]", "", unicodedata.normalize("NFKC", title).lower())


def part_of(title: str) -> str:
    """The key in a title such as observations/velocity, or else nothing."""
    match = re.fullmatch(rf"((next_?)?{_STATE}|actions?)[/.](?P<key>[^\W\d].*)", title, re.IGNORECASE)
    return match["key"] if match else ""


def meaning(title: str) -> tuple[str | None, int]:
    """The field that a title belongs to, and its number there."""
    if title in PUBLISHED:
        return PUBLISHED[title], 0
    if title == "Unnamed: 0":  # pandas' index
        return "count", 0
    if part_of(title):
        return {"n": "next_observations", "a": "actions"}.get(title[0].lower(), "observations"), -1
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


def count_known(titles: Sequence[str], columns: Columns) -> int:
    """How many fields a line names, if it is a header."""
    named = {_plain(title) for each in columns.given.values() for title in each}
    return len({meaning(title)[0] for title in titles} - {None, *CLUES[1:]} | named & set(map(_plain, titles)))


def titles_of_fields(titles: Sequence[str], columns: Columns, numeric: Sequence[str]) -> Titles:
    """By the user's mapping first, and then by their spelling. `numeric` are the titles to suggest."""
    named = {
        {"reward": "rewards", "cost": "costs"}.get(key, key): [_named(key, title, titles) for title in wanted]
        for key, wanted in columns.given.items()
    }
    ignored = {*named, *("next_observations", "discounts", "costs") * ("observations" in named)}
    taken = {title for each in named.values() for title in each}
    others = [title for title in titles if title not in taken and meaning(title)[0] not in ignored]
    is_plant = "observations" in named and ("time" in named or any(meaning(title)[0] == "time" for title in titles))
    if is_plant:
        others = list(filter(_counts_in_a_plant, others))
    if not {"observations", "actions"} <= {*named, *(meaning(title)[0] for title in others)}:
        raise InputError(_unknown_titles(titles, numeric))
    found = _recognised(others) | named
    counts = found.pop("step", []) if is_plant else []  # which may be a recipe's
    if titles[0] == "" and "" not in titles[1:]:  # as pandas writes its index
        counts.append("")
    if counts:
        found["count"] = [*found.get("count", []), *counts]
    if not (named or found.keys() & END_MARKS):
        raise InputError(
            f"There is no key terminals, terminated or done, only {listed(list(filter(None, titles)))}. Flag the "
            "episodes' ends. For a log of one long stretch, name its columns in dataset.columns."
        )
    return found


def _counts_in_a_plant(title: str) -> bool:
    """A plant's tags may look like anything: its Run is a pump's, and its Done a batch's. RL's are lower case."""
    name = meaning(title)[0]
    if name == "stream":
        return _plain(title).startswith("env")
    return name in ("time", "step", "count", "actions") or title.islower()


def _named(key: str, wanted: str, titles: Sequence[str]) -> str:
    found = [title for title in titles if title == wanted] or [
        each for each in titles if _plain(each) == _plain(wanted)
    ]
    if len(found) > 1:
        raise InputError(f"Several columns have the title {wanted}. Rename all but the one in dataset.columns.{key}.")
    if not found:
        raise InputError(
            f"It has no column {wanted}, only {listed(list(filter(None, titles)), 40)}. "
            f"{did_you_mean(wanted, titles, otherwise='')} Correct dataset.columns.{key}.".replace("  ", " ")
        )
    return found[0]


def _unknown_titles(titles: Sequence[str], numeric: Sequence[str]) -> str:
    values = [title for title in numeric if title and meaning(title)[0] not in CLUES][:8]
    example: dict[str, object] = {"observations": values[:-1] or ["A", "B"], "actions": values[1:][-1:] or ["C"]}
    if times := [title for title in titles if meaning(title)[0] == "time"]:
        example["time"] = times[0]
    keys = (f"dataset.columns.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in example.items())
    return (
        f"Its titles ({listed(list(filter(None, titles)), 40) or 'none'}) do not show which columns are observations "
        f"and which are actions. Name them, as in {shlex.join(keys)} (in load_dataset, columns=)."
    )


def _recognised(titles: Sequence[str]) -> Titles:
    meanings = _meanings(titles)
    found: dict[str, dict[int, str]] = defaultdict(dict)
    by_key = sorted(titles, key=lambda title: re.sub(r"\d+", lambda digits: digits[0].zfill(9), title))
    for title in by_key if any(number < 0 for _, number in meanings.values()) else titles:
        name, number = meanings[title]
        if name and (number < 0 or name in CLUES) and title not in found[name].values():
            number = len(found[name])
        if name and number in found[name]:
            raise InputError(f"{found[name][number]} and {title} mean the same. Rename or remove one.")
        if name:
            found[name][number] = title
    for numbered in found.values():
        for expected, number in enumerate(sorted(numbered), start=min(*numbered, 1)):
            if number != expected:
                raise InputError(
                    f"There is {numbered[number]} but no number {expected} before it. "
                    "Add that column, or renumber them."
                )
    return {name: [numbered[number] for number in sorted(numbered)] for name, numbered in found.items()}
