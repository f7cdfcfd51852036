"""A plan into the objects of the loop. Importing this loads TensorFlow."""

import logging

from mbpo_tf.agents.interface import Agent
from mbpo_tf.config.schema import Config
from mbpo_tf.data.mixing import BatchMix
from mbpo_tf.data.pool import Pool
from mbpo_tf.data.rows import RowLayout
from mbpo_tf.dynamics.ensemble import Ensemble
from mbpo_tf.dynamics.files import EnsembleShape, SavedModel
from mbpo_tf.dynamics.fitting import Fitter
from mbpo_tf.experiment.algorithms import ALGORITHMS
from mbpo_tf.experiment.plan import Plan
from mbpo_tf.experiment.resources import real_pool_rows
from mbpo_tf.networks.backend import use_threads
from mbpo_tf.training.collection import Collector
from mbpo_tf.training.imagination import Imagination
from mbpo_tf.training.learning import Learner
from mbpo_tf.training.loop import Loop
from mbpo_tf.training.schedule import largest_model_pool

logger = logging.getLogger(__name__)


def build_loop(plan: Plan) -> Loop:
    config = plan.config
    if config.threads and (threads := use_threads(config.threads)) != config.threads:
        logger.warning(
            f"TensorFlow is already running on {threads} threads in this process, so threads={config.threads} "
            "has no effect. Start a new process to change it."
        )
    agent = ALGORITHMS[config.algo].make_agent(config, plan.layout)
    real = Pool(plan.layout, real_pool_rows(config))
    imagination = _build_imagination(plan, agent, real) if config.uses_model else None
    mix = BatchMix(real, imagination.pool if imagination else None, config.agent.batch_size)
    return Loop(
        config, Collector(plan.task, real, config.seed), Learner(config, agent, mix), imagination, plan.eval_task
    )


def build_fitter(config: Config, layout: RowLayout, pretrained: SavedModel | None) -> Fitter:
    model = config.model
    if pretrained:
        ensemble = Ensemble.from_state(pretrained.ensemble)
    else:
        sizes = (layout.obs_dim, layout.act_dim, model.num_networks, model.hidden_dim, model.hidden_layers)
        ensemble = Ensemble(EnsembleShape(*sizes, predict_delta=model.predict_delta), config.seed)
    return Fitter(ensemble, model, config.seed, config.log.gradient_norms, is_pretrained=pretrained is not None)


def _build_imagination(plan: Plan, agent: Agent, real: Pool) -> Imagination:
    config, fitter = plan.config, build_fitter(plan.config, plan.layout, plan.pretrained)
    imagination = Imagination(config, plan.rules, fitter, agent, real, Pool(plan.layout, largest_model_pool(config)))
    if imagination.terminal_model and plan.pretrained and plan.pretrained.termination:
        imagination.terminal_model.restore(plan.pretrained.termination)
        imagination.terminal_model.is_frozen = config.model.freeze and plan.pretrained.termination["is_trained"]
    return imagination
