"""Where a log's episodes end, and whether on a terminal or a time-out."""

from typing import NamedTuple

import numpy as np

from mbpo_tf.config.dataset_section import Ending
from mbpo_tf.core.errors import InputError
from mbpo_tf.datasets.fields import say_option
from mbpo_tf.datasets.log import Log
from mbpo_tf.datasets.steps.motion import Surprise, distances, gaps
from mbpo_tf.datasets.steps.ordering import TRUST_ROWS
from mbpo_tf.envs.rules import Rule, built_in_termination
from mbpo_tf.envs.task import Task


class EndRules(NamedTuple):
    """What is known about how episodes end, for a log that does not say."""

    chosen: Ending | None = None
    time_limit: int | None = None
    termination: Rule | None = None
    can_terminate: bool = True


def end_rules(log: Log, task: Task | None, chosen: Ending | None) -> EndRules:
    rule = built_in_termination(task)
    if log.origin.is_continuous and not (rule and "episode" in log.marks):
        return EndRules(chosen or "timeout")
    if not (task and rule):
        return EndRules(chosen, task.time_limit if task else None)
    # Every built-in rule that can end an episode does so on some of these wild states.
    wild = np.random.default_rng(0).normal(0, 1000, (64, task.spaces.full_obs_dim))
    can_terminate = bool(rule(wild, np.zeros((len(wild), task.spaces.act_dim)), wild).any())
    return EndRules(chosen, task.time_limit, rule, can_terminate)


def find_ends(log: Log, rules: EndRules) -> tuple[np.ndarray, np.ndarray]:
    """The last rows of episodes, and those of them that are terminal."""
    fields, limit, marked = log.fields, rules.time_limit, log.flagged()
    ends = marked.copy()
    stores_next = "next_observations" in fields and not ("final" in log.marks and "next_is_real" in fields)
    if stores_next and "timeouts" not in fields:
        ends |= gaps(fields["observations"], fields["next_observations"]) & ~fields["cuts"]
    elif not (log.origin.is_continuous or fields.keys() & {"timeouts", "ends", "dones"}):
        ends |= _unmarked_time_outs(log, marked, limit)
    terminals = fields["terminals"] if "terminals" in fields else _tell_terminals(log, marked, ends, rules)
    if limit and ("timeouts" not in fields or not ends[-1]):
        # First-row flags and episode numbers cannot mark the end of a recording's last episode.
        ends |= np.append(fields["cuts"][:-1], True) & (ages_of(log, ends, limit)[0] == limit - 1)
    return ends, terminals


def ages_of(log: Log, ends: np.ndarray, time_limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """How many steps of its episode came before each row, lost ones too; and whether there may have been more."""
    steps, limit, same_stream = log.marks.get("step"), time_limit or np.inf, ~log.changes("stream")
    if steps is not None:
        onward = np.diff(steps)[(ends & same_stream)[:-1]] > 0
        if onward.sum() <= len(onward) / 2 and (steps.max() <= limit or (np.diff(steps)[same_stream[:-1]] < 0).any()):
            # The count starts again with each episode, from 0 or from 1.
            from_one = steps.min() == 1 and steps.max() != limit - 1
            return steps - from_one, np.zeros_like(ends)
    lost = log.mark("lost").astype(float)
    goes_on = ~ends & (~log.fields["cuts"] | ((lost > 0) & (lost < limit) & same_stream))
    rows = np.arange(len(log))
    first = np.maximum.accumulate(rows * np.append(True, ~goes_on[:-1]))
    places = rows + np.append(0, np.cumsum(lost * goes_on)[:-1])
    is_known = np.append(False, (ends & same_stream)[:-1])
    if steps is None:
        # A hole in time after an end may hide first steps, unless every reset takes its time.
        paused = is_known & np.roll(log.fields["cuts"], 1)
        is_known &= ~paused | (paused.sum() > max(4, 0.8 * is_known.sum()))
        return places - places[first], ~is_known[first] | (places - places[first] > rows - first)
    # A running total tells the age in a recording's first episode, and shows rows that were lost after an end.
    is_known &= np.diff(steps, prepend=np.nan) > 0
    missed = np.where(is_known, np.roll(lost, 1), np.where(steps > 1, steps, 0))
    is_known = missed < limit
    return places - places[first] + np.where(is_known, missed, 0)[first], ~is_known[first]


def _unmarked_time_outs(log: Log, marked: np.ndarray, limit: int | None) -> np.ndarray:
    lacking, steps = "It stores neither time-outs nor next observations", log.marks.get("step")
    if steps is not None and (restarts := np.diff(steps, append=np.inf) < 0).any():
        return restarts & (steps == steps.max()) & (limit is None)
    if limit:
        log.origin.notes.append(f"{lacking}, so episodes were ended at the task's time limit of {limit:,} steps.")
        ends = ages_of(log, marked, limit)[0] % limit == limit - 1
        if not log.is_trusted:
            _check_resets_follow(log, np.flatnonzero((ends & ~marked & ~log.fields["cuts"])[:-1]), marked, limit)
        return ends
    ages, is_first = ages_of(log, marked, None)[0].astype(int) + 1, np.cumsum(marked) == 0
    if found := _period_of_resets(log, ages, is_first, ~(marked | log.fields["cuts"])):
        period, phase = found
        log.origin.notes.append(f"{lacking}. Episodes were ended every {period:,} steps, where they leap to a reset.")
        return ages % period == phase * is_first
    log.origin.notes.append(
        f"{lacking}, so any episode that timed out is joined to the next. Name a task with a time limit."
    )
    return np.zeros_like(marked)


def _period_of_resets(log: Log, ages: np.ndarray, is_first: np.ndarray, goes_on: np.ndarray) -> tuple[int, int] | None:
    """Without a task, the limit shows as a leap at a fixed age. The first episode's ages may be off by a phase."""
    motion, rows, evidence = Surprise(log), np.flatnonzero(goes_on[: min(len(log) - 1, 50_000)]), {}
    obs, starts = log.fields["observations"], np.flatnonzero(log.flagged()[:-1])[:200] + 1
    may_reset = np.ones(len(rows), bool)
    if len(starts) >= 10:  # a sudden contact leaps too, but not to where episodes start
        centre = obs[starts].mean(axis=0)
        may_reset = distances(obs, obs[rows + 1], centre) <= 2 * distances(obs, obs[starts], centre).max()
    leaps = rows[np.argsort(-motion.of_rows(rows) * may_reset)[:20]]
    spans = {*ages[leaps], *abs(leaps - leaps[:1])}
    for period in sorted({period for span in spans for period in range(2, span + 1) if span % period == 0}):
        for phase in (0, *ages[leaps[is_first[leaps]][:1]] % period):
            at_limit = rows[is_due := ages[rows] % period == phase * is_first[rows]]
            if may_reset[is_due].all() and (not phase or len(at_limit) > 1) and motion.leaps(at_limit, at_limit - 1):
                evidence[period, phase] = len(at_limit) - 1.5 * bool(phase)  # a phase was picked to fit a leap
    return max(evidence, key=evidence.__getitem__, default=None)


def _check_resets_follow(log: Log, counted: np.ndarray, marked: np.ndarray, limit: int) -> None:
    """One missing row shifts every later end that is found by counting, and each reset then comes equally early."""
    motion, stops = Surprise(log), marked | log.fields["cuts"]
    counted = counted[:: 1 + len(counted) // 100]
    windows = (np.arange(last, max(last - limit, -1), -1) for last in counted)
    early_by = np.array([(motion.of_rows(rows) * ~stops[rows]).argmax() for rows in windows], int)
    if not early_by.any():
        return
    offset = np.bincount(early_by[early_by > 0]).argmax()
    rows = counted[early_by == offset]
    if 10 * len(rows) >= len(counted) and motion.leaps(rows - offset, rows) and not motion.leaps(rows, rows - 1):
        raise InputError(
            f"It marks no time-outs, and its observations leap to a reset after {log.place(rows[0] - offset)}, short "
            f"of the time limit, as if rows were missing. Store a timeouts flag or a step column. {TRUST_ROWS}"
        )


def _tell_terminals(log: Log, marked: np.ndarray, ends: np.ndarray, rules: EndRules) -> np.ndarray:
    """For a log that marks ends without their cause. A gap is no mark: the rows may be shuffled or rounded."""
    fields = log.fields
    timeouts = fields.get("timeouts", np.False_)
    terminals = fields.get("dones", fields.get("ends", marked)) & ~timeouts
    # A `done` that is no time-out is a terminal. A new episode number only shows that the recording moved on.
    if ("dones" in fields and timeouts.any()) or not terminals.any():
        return terminals
    if rules.chosen:
        return terminals & (rules.chosen == "terminal")
    if not rules.can_terminate:
        return np.zeros_like(ends)
    if "dones" in fields and "timeouts" in fields:
        return terminals

    is_loose = 2 * (ends & ~marked).sum() > (~marked).sum()
    if rules.termination and "next_observations" in fields and fields.get("next_is_real", ends)[terminals].all():
        asked = terminals.copy() if "dones" in fields else ends
        last_steps = (fields[name][asked] for name in ("observations", "actions", "next_observations"))
        terminals[asked] = rules.termination(*last_steps)
        how = "the task's termination rule decided"
    elif rules.time_limit:
        terminals &= ~_reached_limit(log, marked, ends, rules.time_limit, is_loose)
        how = f"marked ends before the task's time limit of {rules.time_limit:,} steps were taken to be terminal"
    elif "dones" in fields and is_loose:
        # Loose transitions have no episode lengths to go by, and their flag is commonly the critic's mask.
        how = f"each {log.key('dones')} was taken to be terminal. If they are time-outs, say ends=timeout"
    else:
        raise InputError(
            "It does not tell terminals from time-outs. Name a task with a time limit (--env, env=), or store a "
            f"terminals flag. If all ends are terminal or all are timeout, {say_option('ends', 'timeout')}."
        )
    log.origin.notes.append(f"It does not tell terminals from time-outs, so {how}.")
    return terminals


def _reached_limit(log: Log, marked: np.ndarray, ends: np.ndarray, limit: int, is_loose: bool) -> np.ndarray:
    """bool [N]: an episode that ends here has run out of time, although the log may lack some of its rows."""
    ages, may_be_older = ages_of(log, marked, limit)
    if ages.max() >= limit and (ends & ~marked).any():  # then the file leaves time-outs unmarked, and gaps show them
        ages, may_be_older = ages_of(log, ends, limit)
    reached, obs = ages >= limit - 1, log.fields["observations"]
    if is_loose:
        return reached
    early, is_whole = np.flatnonzero(marked & ~reached), ends & (ages == limit - 1)
    if is_whole.any() and not log.clocks and (ages[early] >= 0.9 * limit - 1).all():
        return ends  # where no episode ends clearly early, a few lost rows are likelier than a terminal

    # The same goes for an episode of unknown age that ends near the limit, in a log that is known to lose rows.
    has_holes = (log.fields["cuts"] & ~ends).any()
    reached |= may_be_older & (ages >= 0.8 * limit - 1) & (has_holes or log.mark("lost").any())
    early = early[~reached[early]]
    # Where first steps may be missing, the age of the likest row of another episode tells how many.
    episodes = np.append(0, np.cumsum(ends[:-1] | (np.diff(ages) <= 0)))
    is_sure = np.isin(episodes, episodes[is_whole]) if is_whole.any() else ~may_be_older
    if not ages[is_sure].any():  # then any row may bear witness, unless holes inside episodes make ages doubtful too
        is_sure = np.full(len(log), not has_holes)
    witnesses = np.flatnonzero(is_sure)[:20_000]
    stops = np.append(-1, np.flatnonzero(ends | log.fields["cuts"]))
    # Where every other episode runs out of time, a first row must look much like a reset's for an end to be early.
    recorded = np.cumsum(marked) - marked
    enough = 0.05 if is_whole.any() and may_be_older[np.searchsorted(recorded, recorded[early])].all() else 0.5
    for last in early[may_be_older[early]]:
        others = witnesses[episodes[witnesses] != episodes[last]]
        if not len(others):
            raise InputError(
                f"The episode that ends in {log.place(last)} is under the time limit, so it either terminated or was "
                f"logged from midway. Add a step column, or choose terminal or timeout and "
                f"{say_option('ends', 'terminal')}."
            )
        for first in (np.searchsorted(episodes, episodes[last]), stops[np.searchsorted(stops, last) - 1] + 1):
            older_by = ages[others[distances(obs, obs[others], obs[first]).argmin()]] - ages[first]
            reached[last] |= older_by > enough * min(limit - 1 - ages[last], ages[others].max() - ages[first]) > 0
    return reached
