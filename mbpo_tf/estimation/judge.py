"""A model of a log, fitted for no other purpose, and the trial of a policy in it."""

from collections.abc import Callable, Sequence

import numpy as np

from mbpo_tf.config.loading import load_config
from mbpo_tf.config.model_sections import ModelConfig
from mbpo_tf.config.schedule import refits_worth
from mbpo_tf.config.schema import Config
from mbpo_tf.core.choices import is_choice
from mbpo_tf.core.seeding import Stream, generator, integer_seed
from mbpo_tf.core.transitions import Batch
from mbpo_tf.datasets.linear import unexplained
from mbpo_tf.dynamics.counterfactual import Steps, World, follow, residuals
from mbpo_tf.dynamics.making import make_model
from mbpo_tf.dynamics.ruled_model import RuledModel
from mbpo_tf.estimation.coverage import Coverage
from mbpo_tf.estimation.evidence import Evidence
from mbpo_tf.estimation.players import Player
from mbpo_tf.estimation.verdicts import Sums, Trial
from mbpo_tf.nn.backend import compiling

PROBES = 300
# Of what a policy earns after the logged episode has ended. All members smooth over the rare step that begins a fall.
SURVIVAL_DOUBT = 2 / 3
# Of the disagreement that 95% of the held-out transitions stay under.
MOST_NOVELTY = 2
# A sound model may leave this much more of a target's variance than a straight line: of what that explains, or of all.
SHORTFALL, LEAST_SHORTFALL = 0.2, 0.05


def recipe(config: Config, members: int, rows: int) -> ModelConfig:
    """The default preset's, or `debug`'s, for one whole fit with each transition held out of one member."""
    preset = "debug" if config.preset == "debug" else "lookahead"
    usual = load_config(preset=preset).model
    model = config.model if (config.algo, config.preset) == ("mbpo", preset) else usual
    steps = (model.max_steps or usual.max_steps or 1) * (refits_worth(model, rows) if model.anneal_lr else 1)
    folds = {"num_networks": members, "num_elites": members, "holdout_ratio": 1 / members, "max_holdout": rows}
    return model.model_copy(update=folds | {"max_steps": steps, "recent_share": 0, "cls": None, "kwargs": {}})


class Judge:
    """Making one fits it. `check` is called every second or so, and may raise to stop the work."""

    def __init__(self, evidence: Evidence, config: Config, members: int, check: Callable[[], object]) -> None:
        self._evidence, self._check, buffer, spaces = evidence, check, evidence.buffer, evidence.spaces
        self._seed = integer_seed(config.seed, Stream.ESTIMATE)
        with compiling(config.jit):
            model = make_model(spaces, recipe(config, members, len(buffer)), self._seed, is_fitted_once=True)
            self._ruled = RuledModel(model, evidence.rules, self._seed, has_costs=evidence.has_costs)
        while model.advance(buffer) is None:
            check()
        self._ruled.audit(buffer.layout.split(buffer.complete_rows()))
        self._ruled.fit_rules(buffer, 0)
        self._coverage = Coverage(buffer.layout.split(buffer.rows()), spaces.frame_dim)
        self._is_known = model.outcomes.exogenous
        is_open = ~(self._is_known | is_choice(spaces.observed_choices, spaces.frame_dim))
        self._is_doubtful = is_open & ~evidence.is_steered & evidence.is_steered.any()
        used, where = np.unique(evidence.positions, return_inverse=True)
        luck, has_next = self._unseen_residuals(used), ~buffer.lacks_next()[used]
        luck[~has_next, 1:] = 0
        self._luck = luck[where]
        self.is_sound = self._beats_a_line(self._logged(used[has_next]), luck[has_next])

    def _unseen_residuals(self, positions: np.ndarray) -> np.ndarray:
        """Each from a member that never trained on it. The others have learned part of that step's luck by heart."""
        model, buffer = self._ruled.model, self._evidence.buffer
        members, luck = np.zeros(len(positions), int), np.empty((len(positions), model.target_count), np.float32)
        for member, held_out in enumerate(model.predictor.holdouts(buffer) or ()):
            members[np.isin(positions, held_out)] = member
        for member in np.unique(members):
            luck[members == member] = residuals(model, member, self._logged(positions[members == member]))
        return luck

    def _beats_a_line(self, real: Batch, luck: np.ndarray) -> bool:
        size, inputs = self._evidence.spaces.frame_dim, np.hstack([real.obs, real.action])
        targets = np.column_stack([real.reward, (real.next_obs - real.obs)[:, :size]])
        variance, line = real.target_variances()[: 1 + size], np.square(unexplained(inputs, targets)).mean(0)
        matters = np.append(not self._ruled.reward, ~(self._is_known | self._is_doubtful)) & (variance > 0)
        allowed = line + np.maximum(SHORTFALL * (variance - line), LEAST_SHORTFALL * variance)
        return bool((np.square(luck).mean(axis=0) <= allowed)[matters].all())

    def trial(self, player: Player, members: Sequence[int], stretches: np.ndarray) -> Trial:
        """The first of the `members` also shows what the assumptions are worth, by doing without each."""
        evidence, luck, replayed = self._evidence, self._luck, self._is_known | self._is_doubtful
        worlds = [*(World(member, luck, replayed) for member in members), World(members[0], 0 * luck, replayed)]
        worlds += [World(members[0], luck, self._is_known)] * bool(self._is_doubtful.any())
        played = [self._play(player, world, stretches) for world in worlds]
        log, is_logged = self._logged(evidence.positions[:, stretches]), evidence.is_logged[:, stretches]
        scale = np.where(log.terminal[-1] > 0, 1, 1 / is_logged.mean(axis=0))

        def sums(name: str, start: int = 0) -> Sums:
            values = np.array([getattr(steps, name)[start:] for steps in played])
            own, unlogged = scale * values.sum(axis=1), (values[: len(members)] * ~is_logged[start:]).sum(axis=1)
            shifts = (own[len(members) :] - own[0]).mean(axis=1).tolist()
            theirs = scale * (getattr(log, name) * is_logged)[start:].sum(axis=0, dtype=np.float64)
            return Sums(theirs, own[: len(members)], [-SURVIVAL_DOUBT * float(unlogged.mean()), *shifts])

        return Trial(
            sums("reward"),
            sums("reward", evidence.horizon // 2) if evidence.goes_on else None,
            sums("cost") if evidence.has_costs else None,
            float(max(log.cost.max(), *(steps.cost.max() for steps in played))),
            *self._odd_shares(played[: len(members)]),
            [evidence.spaces.names[column] for column in np.flatnonzero(self._is_doubtful)],
            self.is_sound,
        )

    def _logged(self, positions: np.ndarray) -> Batch:
        return self._evidence.buffer.layout.split(self._evidence.buffer.take(positions))

    def _play(self, player: Player, world: World, stretches: np.ndarray) -> Steps:
        """Padded to the horizon. Every policy meets the same noise."""
        evidence, rng, parts = self._evidence, generator(self._seed, Stream.ESTIMATE), []

        def checked(obs: np.ndarray) -> np.ndarray:
            self._check()
            return act(obs)

        for group in stretches[:, None] if player.is_single else [stretches]:
            act, own = player.start(len(group)), world._replace(luck=world.luck[:, group])
            log = self._logged(evidence.positions[:, group])
            steps = follow(self._ruled, own, log, evidence.is_logged[:, group], checked, rng)
            missing = (0, evidence.horizon - len(steps.obs))
            parts.append([np.pad(each, [missing, *[(0, 0)] * (each.ndim - 1)]) for each in steps])
        return Steps(*(np.concatenate(each, axis=1) for each in zip(*parts, strict=True)))

    def _odd_shares(self, played: list[Steps]) -> tuple[float, float]:
        """Each stretch counts the same, so that long, familiar ones do not hide those that soon end far away."""
        model, rng, probes = self._ruled.model, generator(self._seed, Stream.ESTIMATE), []
        for steps in played:
            chances = (steps.alive / steps.alive.sum(axis=0)).ravel()
            drawn = rng.choice(len(chances), PROBES // len(played), p=chances / chances.sum())
            probes.append([np.concatenate(each)[drawn] for each in (steps.obs, steps.action)])
        obs, action = map(np.concatenate, zip(*probes, strict=True))
        is_far, is_odd = self._coverage.gaps(obs, action)
        is_far |= ~is_odd & (model.novelty(model.spread(obs, action)) > MOST_NOVELTY)
        return float(is_far.mean()), float((is_odd & ~is_far).mean())
