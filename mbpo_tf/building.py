"""A plan into the parts of a learner. Importing this loads TensorFlow."""

import logging
from functools import partial
from typing import NamedTuple

import numpy as np

from mbpo_tf.agents.agent import Agent
from mbpo_tf.agents.building import build_agent
from mbpo_tf.agents.loading import start_from
from mbpo_tf.buffers import FACTS, BatchMix, ExtrasTable, Priorities, ReplayBuffer
from mbpo_tf.config.readers import is_read
from mbpo_tf.config.schedule import largest_model_pool, model_pool_capacity
from mbpo_tf.config.schema import Config
from mbpo_tf.core.errors import InputError
from mbpo_tf.core.parts import has_method, make_part
from mbpo_tf.core.seeding import Stream, generator
from mbpo_tf.dynamics.fitting import EnsembleTrainer
from mbpo_tf.dynamics.own_model import OwnModel
from mbpo_tf.dynamics.refits import LearnedModel
from mbpo_tf.head_start import Handover
from mbpo_tf.imagination import Imagination
from mbpo_tf.nn.backend import compiling, use_device, use_threads
from mbpo_tf.plan import Plan
from mbpo_tf.rollouts import Rollouts
from mbpo_tf.runs.resources import real_pool_rows
from mbpo_tf.updates import AgentUpdates

logger = logging.getLogger(__name__)


class Built(NamedTuple):
    device: str
    agent: Agent
    replay_buffer: ReplayBuffer
    model: LearnedModel | None
    rollouts: Rollouts | None
    imagination: Imagination | None
    updates: AgentUpdates


def build(plan: Plan) -> Built:
    config, data = plan.config, plan.data
    device = start_tensorflow(config)
    given = len(data.rows) if data else 0
    room = given + config.real_pool_size if plan.is_open_ended else real_pool_rows(config, given)
    replay_buffer = ReplayBuffer(plan.layout, room, plan.spaces)
    if data:
        replay_buffer.preload(data.rows, data.lacking_next)

    with compiling(config.jit):
        model = _build_model(plan, replay_buffer) if config.uses_model else None
        rollouts = _build_rollouts(plan, model) if model else None
        returns = data.discounted_returns(config.cql.returns == "rows") if data else None
        agent = build_agent(config, plan.layout, returns, given=plan.own.agent, dynamics=model and model.differentiable)
    if plan.earlier_agent:  # a cosine schedule would find its steps used up
        start_from(plan.earlier_agent, agent, with_optimizers=config.optimizer.schedule != "cosine")
    if model and isinstance(model.trainer, EnsembleTrainer) and config.starts_in_model and not config.model.freeze:
        model.handover = Handover(agent, model, replay_buffer, not config.agent.load)
    if config.learning == "background":
        agent.check_can_be_copied()
    imagination = Imagination(model, rollouts, agent, replay_buffer, config) if model and rollouts else None
    mix = _build_mix(plan, replay_buffer, imagination.pool if imagination else None)
    return Built(device, agent, replay_buffer, model, rollouts, imagination, AgentUpdates(agent, mix, config))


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


def _build_model(plan: Plan, replay_buffer: ReplayBuffer) -> LearnedModel:
    config, spaces = plan.config, plan.spaces
    trainer: EnsembleTrainer | OwnModel
    if plan.own_model is None:
        trainer = EnsembleTrainer.start(
            plan.layout, config.model, config.seed, plan.pretrained, config.log.gradient_norms, spaces.history
        )
    else:
        offered = {"config": config.model, "seed": config.seed, **spaces.as_gymnasium()}
        own = make_part(plan.own_model, config.model.kwargs, "model", **offered)
        trainer = OwnModel(own, spaces, replay_buffer, config.seed)
        trainer.check_abilities(config)
    return LearnedModel(trainer, plan.rules, spaces, config, plan.pretrained)


def _build_rollouts(plan: Plan, model: LearnedModel) -> Rollouts:
    config, spaces = plan.config, plan.spaces
    rule = config.rollout.cls if plan.own.rollout is None else plan.own.rollout
    if rule is not None:
        offered = {"config": config.rollout, "seed": config.seed, **spaces.as_gymnasium()}
        rule = make_part(rule, config.rollout.kwargs, "rollout", **offered)
    pool, capacity = ReplayBuffer(plan.layout, largest_model_pool(config), spaces), partial(model_pool_capacity, config)
    rollouts = Rollouts(model.newest, pool, config.rollout, config.model.train_freq, capacity, config.seed, rule)
    if config.looks_ahead and has_method(rule, "penalty"):
        raise InputError(
            "A rollout rule's penalty cannot reach the model steps inside an update. "
            "Use rollout.penalty, or --preset fast, which has agent.lookahead=0."
        )
    if rollouts.needs_disagreement and isinstance(model.trainer, OwnModel):
        model.trainer.require("disagreement", "rollout.max_disagreement" if rule is None else "the rollout rule")
    return rollouts


def _build_mix(plan: Plan, real: ReplayBuffer, model_pool: ReplayBuffer | None) -> BatchMix:
    config, agent = plan.config, plan.config.agent
    mix = BatchMix(real, model_pool, agent.batch_size)
    if agent.priority and is_read("agent.priority", config.algo):
        mix.priorities = Priorities(real, agent.priority_exponent, agent.importance_exponent)
    is_bear = is_read("bear", config.algo)
    if is_bear or agent.importance_exponent or config.cql.needs_returns or config.has_lookahead_agent:
        facts = plan.data.facts if plan.data else np.empty((0, len(FACTS)))
        masked_critics = agent.num_critics if is_bear and config.bear.bootstrap else 0
        mix.extras = ExtrasTable(facts, real.capacity, masked_critics, generator(config.seed, Stream.BOOTSTRAP))
    return mix
