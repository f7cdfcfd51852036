"""A plan into the parts of a learner: the only module that knows them all. Importing this loads TensorFlow."""

import logging
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mbpo_tf.agents.agent import Agent
from mbpo_tf.agents.checks import check_acting, check_saving
from mbpo_tf.agents.interface import check_agent, is_method
from mbpo_tf.agents.loading import start_from
from mbpo_tf.agents.setup import AgentSetup
from mbpo_tf.agents.update_loop import UpdateLoop
from mbpo_tf.buffers import FACTS, ExtrasTable, Priorities, ReplayBuffer
from mbpo_tf.config.algorithms import ALGORITHMS, is_read
from mbpo_tf.config.keys import SECTIONS
from mbpo_tf.config.schedule import largest_model_pool, model_pool_capacity
from mbpo_tf.config.schema import Config
from mbpo_tf.config.values import real_rows_per_batch
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.parts import has_method, make_part, name_of
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.dynamics.making import make_model
from mbpo_tf.dynamics.refits import LearnedModel
from mbpo_tf.dynamics.ruled_model import RuledModel
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.exploration import Exploration
from mbpo_tf.hindsight import Hindsight
from mbpo_tf.imagination import Imagination
from mbpo_tf.nn.backend import compiling, use_device, use_threads
from mbpo_tf.rollouts import Rollouts
from mbpo_tf.runs.resources import real_pool_rows
from mbpo_tf.updates import AgentUpdates, BatchMix
from mbpo_tf.wiring.checks import no_choices
from mbpo_tf.wiring.plan import Plan

logger = logging.getLogger(__name__)


class Built(NamedTuple):
    device: str
    agent: Agent
    replay_buffer: ReplayBuffer
    model: LearnedModel | None
    rollouts: Rollouts | None
    imagination: Imagination | None
    updates: AgentUpdates
    exploration: Exploration


def build(plan: Plan) -> Built:
    config, data = plan.config, plan.data
    device = start_tensorflow(config)
    given = len(data.rows) if data else 0
    room = given + config.real_pool_size if plan.is_open_ended else real_pool_rows(config, given)
    replay_buffer = ReplayBuffer(plan.layout, room, plan.spaces)
    if data:
        replay_buffer.preload(data.rows, data.lacking_next)

    has_goals = plan.spaces.goal and plan.rules.reward and ALGORITHMS[config.algo].relabels_goals
    hindsight = Hindsight(plan.spaces, plan.rules, config.env.audit) if has_goals else None

    with compiling(config.jit):
        model = _build_model(plan, hindsight) if config.uses_model else None
        rollouts = _build_rollouts(plan, model, hindsight) if model else None
        returns = data.discounted_returns(config.algorithm_section.needs().returns_per_row) if data else None
        agent = build_agent(config, plan.spaces, returns, plan.own.agent, model and model.differentiable)
    if model:
        agent.masks.load(model.env.model.masks())
        model.env.model.masks = lambda: agent.masks.arrays
    if plan.earlier_agent:  # a cosine schedule would find its steps used up
        start_from(plan.earlier_agent, agent, with_optimizers=config.optimizer.schedule != "cosine")
    if config.learning == "background":
        agent.check_can_be_copied()
    may_be_a_machine = plan.is_open_ended or config.env.is_single or config.learning != "inline"
    exploration = Exploration(config, plan.spaces, rule := _own_rule(plan, "exploration"), not may_be_a_machine)
    if has_method(rule, "curiosity") and not (model and config.looks_ahead and len(model.env.model.elites) > 1):
        raise InputError(
            "An exploration rule's curiosity needs an ensemble to look ahead in. Use the default preset and model."
        )
    imagination = (
        Imagination(config, model, rollouts, agent, replay_buffer, exploration) if model and rollouts else None
    )
    mix = _build_mix(plan, replay_buffer, imagination.pool if imagination else None)
    mix.hindsight = hindsight
    return Built(
        device, agent, replay_buffer, model, rollouts, imagination, AgentUpdates(agent, mix, config), exploration
    )


def start_tensorflow(config: Config) -> str:
    """Ask for the config's threads and device, which a process can choose only once. Returns the device in force."""
    # The model's thread has a core to itself. The matrices of such a run are too small to split.
    wanted = config.threads and config.threads - config.fits_on_a_thread
    threads, device = use_threads(wanted) if wanted else None, use_device(config.device)
    if threads != wanted:
        _warn_too_late(f"{threads} threads", f"threads={config.threads}")
    if config.device not in ("auto", device, device.partition(":")[0]):
        _warn_too_late(device, f"device={config.device}")
    return device


def _warn_too_late(in_force: str, setting: str) -> None:
    logger.warning(
        f"TensorFlow is already running on {in_force} in this process, so {setting} has no effect. "
        "Start a new process to change it."
    )


def build_agent(
    config: Config, spaces: Spaces, returns: np.ndarray | None = None, given: Any = None, dynamics: Any = None
) -> Agent:
    """`returns` are the dataset's discounted returns. `given` is a user's agent or its class, and beats `agent.cls`."""
    section, ratio = config.agent, config.rollout.real_ratio
    source = section.cls if given is None else given
    if source is None and section.kwargs:
        raise InputError(f"agent.kwargs are for an agent of your own, not for {config.algo}. Name it in agent.cls.")
    if source is None and not is_read("agent.priority", config.algo):
        section = section.model_copy(update={"priority": False})
    built_in = "lookahead:Lookahead" if config.has_lookahead_agent else ALGORITHMS[config.algo].cls
    maker = f"mbpo_tf.agents.{built_in}" if source is None else source
    setup = AgentSetup(
        section,
        config.optimizer,
        spaces,
        config.seed,
        offline_updates=config.offline_updates,
        real_per_batch=None if ratio == "auto" else real_rows_per_batch(section.batch_size, ratio),
        returns=returns,
        dynamics=dynamics,
        starts_as_copy=config.starts_as_copy,
        action_change_cost=config.env.action_change_cost,
    )
    # An agent gets the config sections that its constructor names.
    offered = {name: getattr(config, name) for name in SECTIONS}
    algorithm = make_part(maker, section.kwargs, "agent", setup=setup, **offered)
    check_agent(algorithm)
    if spaces.choices and not getattr(algorithm, "takes_choices", False):
        raise no_choices(name_of(algorithm), spaces)
    loop = UpdateLoop(algorithm, setup, is_read("agent.critic_groups", config.algo), config.log.gradient_norms)
    agent = Agent(algorithm, setup, loop)
    check_acting(agent, spaces.layout, section.action_noise == "pink")
    check_saving(agent)
    if source is not None and config.looks_ahead and config.preset == "lookahead":
        logger.warning(
            f"The lookahead preset is for agents that step setup.dynamics inside their update. If {name_of(algorithm)} "
            "does not, use --preset fast, or --algo sac for no model."
        )
    if source is not None and config.explore != type(config.explore)() and not is_method(algorithm, "explorer"):
        logger.warning(f"The agent {name_of(algorithm)} has no method explorer, so the explore keys have no effect.")
    return agent


def _build_model(plan: Plan, hindsight: Hindsight | None) -> LearnedModel:
    config, norms = plan.config, plan.config.log.gradient_norms

    def make() -> RuledModel:
        model = make_model(
            plan.spaces, config.model, config.seed, plan.own_model, plan.pretrained, gradient_norms=norms
        )
        return RuledModel(model, plan.rules, config.seed, config.looks_ahead, config.cost_limit is not None)

    newest = make()
    predictor, penalty = newest.model.predictor, config.rollout.penalty
    if config.looks_ahead and not predictor.has_gradients:
        raise InputError(
            f"The dynamics model {predictor.name} has no method tf_predict, which agent.lookahead="
            f"{config.agent.lookahead} needs. Add tf_predict(self, obs, act), or use --preset fast."
        )
    if penalty and penalty != "auto":
        predictor.require("uncertainty", "rollout.penalty")
        if config.looks_ahead and predictor.has("uncertainty"):
            raise InputError(
                f"{predictor.name}.uncertainty cannot reach the model steps inside an update. Use --preset fast."
            )
    # A second one can be made only from a class, and kept up to date only through its state.
    is_copied = (
        config.model.overlap
        and not config.model.freeze
        and predictor.can_save
        and newest.model.maker is not predictor.own
    )
    model = LearnedModel(newest, make() if is_copied else newest, config, plan.pretrained, hindsight)
    if model.differentiable:
        model.differentiable.is_mature.assign(bool(plan.pretrained and config.offline_updates))
    return model


def _own_rule(plan: Plan, key: str) -> Any:
    section, given = getattr(plan.config, key), getattr(plan.own, key)
    source, offered = section.cls if given is None else given, plan.spaces.as_gymnasium()
    if key == "exploration":
        offered["action_space"] = plan.spaces.action_space
    if source is None:
        return None
    return make_part(source, section.kwargs, key, config=section, seed=plan.config.seed, **offered)


def _build_rollouts(plan: Plan, model: LearnedModel, hindsight: Hindsight | None) -> Rollouts:
    config, spaces, rule = plan.config, plan.spaces, _own_rule(plan, "rollout")
    pool, capacity = ReplayBuffer(plan.layout, largest_model_pool(config), spaces), partial(model_pool_capacity, config)
    rollouts = Rollouts(
        model.newest,
        pool,
        config.rollout,
        config.model.train_freq,
        capacity,
        config.seed,
        rule,
        hindsight,
        seeks_rare_rewards=config.looks_ahead,
        varies_starts=config.explores_freely and not has_method(rule, "starts"),
    )
    if config.looks_ahead and has_method(rule, "penalty"):
        raise InputError(
            "A rollout rule's penalty cannot reach the model steps inside an update. "
            "Use rollout.penalty, or --preset fast, which has agent.lookahead=0."
        )
    if config.rollout.max_disagreement or getattr(rule, "needs_disagreement", False):
        needed_by = "rollout.max_disagreement" if config.rollout.max_disagreement else "the rollout rule"
        model.newest.model.predictor.require("disagreement", needed_by)
    return rollouts


def _build_mix(plan: Plan, real: ReplayBuffer, model_pool: ReplayBuffer | None) -> BatchMix:
    config, agent = plan.config, plan.config.agent
    mix = BatchMix(real, model_pool, agent.batch_size)
    if agent.priority and is_read("agent.priority", config.algo):
        mix.priorities = Priorities(real, agent.priority_exponent, agent.importance_exponent)
    needs = config.algorithm_section.needs()
    if needs.facts or needs.bootstrap_masks or agent.importance_exponent or config.has_lookahead_agent:
        facts = plan.data.facts if plan.data else np.empty((0, len(FACTS)))
        masked_critics = agent.num_critics if needs.bootstrap_masks else 0
        mix.extras = ExtrasTable(facts, real.capacity, masked_critics, generator(config.seed, Stream.BOOTSTRAP))
    return mix
