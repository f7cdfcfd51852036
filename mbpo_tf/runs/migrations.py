"""What older releases stored, brought up to today's formats."""

from pathlib import Path

import numpy as np

from mbpo_tf.config.keys import validated
from mbpo_tf.config.migrations import upgraded
from mbpo_tf.core.storage import State

# Makes a step of a sigmoid.
_STEEP = 1e6
# The multiple of the calibration's `error` that its head gives until it is fitted.
_UNFITTED_STD = 1.0024155


def with_costs(rows: np.ndarray) -> np.ndarray:
    """Packed transitions of releases 1 and 2 lack the last column."""
    return np.pad(rows, [(0, 0), (0, 1)])


def upgrade_training_data(state: State, version: int) -> State:
    return state | {name: with_costs(state[name]) for name in ("rows", "holdout")}


def upgrade_model(state: State, version: int) -> State:
    if state.get("sample") is not None:
        state["sample"] = with_costs(state["sample"])
    _upgrade_terminal_model(state.get("termination"), state["ensemble"]["shape"]["act_dim"])
    fitted = _as_fitted(state.pop("ensemble"))
    if state.get("task"):
        state["task"]["spaces"]["goal"] = []
    return state | fitted


def upgrade_checkpoint(state: State, version: int) -> State:
    state["task"]["spaces"]["goal"] = []
    if version < 2:
        _split_refits_from_rollouts(state)
    if state.get("imagination"):
        state["imagination"] = _as_rounds(state["imagination"], state.pop("rollouts"), state["task"]["spaces"])
    config = validated(upgraded(state["config"] | {"format_version": version}))
    if config.starts_as_copy and config.looks_ahead and config.agent.cls is None and "agent" not in state["parts"]:
        state["agent"]["teacher"] = state["agent"]["actor"]
    controller: State = {"is_relieved": True, "vouched": None, "acted_until": 0, "seen": []}
    controller |= {"rescued_at": None, "rescue_costs": []}
    added: State = {"dropped_updates": [0, 0], "total_cost": None}
    added["exploration"] = {"is_sated": False, "is_probing": False, "controller": controller, "rule": None}
    return added | state | {"config": config.model_dump(), "written_as": version}


def upgrade_best_policy(best: Path, candidate: Path) -> None:
    """Release 2's had not been tried on fresh episodes, so it is only a candidate."""
    if best.exists() and not candidate.exists():
        best.replace(candidate)


def _as_fitted(ensemble: State) -> State:
    """Version 2 kept its measurements inside the ensemble. It had one variance for all states, as today's calibration
    has before its head is fitted."""
    ensemble["shape"] = {"constant_noise": False, "residual": False, "history": 1, "choices": []} | ensemble["shape"]
    calibration = {name: dict(ensemble[name]) for name in ("inputs", "targets")}
    if old := ensemble.pop("calibration", None):
        error = np.minimum(np.sqrt(old.pop("variance")) / ensemble["targets"]["std"], 1)
        calibration["noise"] = {"error": error / _UNFITTED_STD}
        calibration["outcomes"] = old
    return {"weights": ensemble, "calibration": calibration | {"held_out": ensemble.pop("held_out", {})}}


def _upgrade_terminal_model(model: State | None, act_dim: int) -> None:
    """Before version 3, it saw only the next observation, and gave a flag in place of a chance."""
    if not model:
        return
    inputs, network = model["inputs"], model["network"]
    unseen = len(inputs["mean"]) + act_dim
    inputs |= {
        "mean": np.pad(inputs["mean"], (unseen, 0)),
        "std": np.pad(inputs["std"], (unseen, 0), constant_values=1),
    }
    network["kernel_0"] = np.pad(network["kernel_0"], [(unseen, 0), (0, 0)])
    network |= {name: _STEEP * network[name] for name in ("kernel_2", "bias_2")}


def _split_refits_from_rollouts(state: State) -> None:
    """Version 1 had one stage for refits and rollouts together, and kept the learner's counters elsewhere."""
    collector = state.setdefault("collector", {"episode": None})
    episode = collector["episode"]
    so_far = [episode.pop("return"), len(episode["actions"])] if episode else [0.0, 0]
    state |= {"episodes": collector.pop("episodes", 0), "largest_reward": collector.pop("largest_reward", 0.0)}
    state |= {"learned_steps": state["env_steps"], "episode_so_far": so_far, "parts": {}, "dropped_updates": [0, 0]}
    state["callbacks"] = {"PhaseTimer": state.pop("timer")}
    if model := state.get("imagination"):
        names = ("rollout_length", "mean_rollout_length", "non_finite_rows", "penalty", "disputed_share")
        metrics = {name: model["metrics"].pop(name) for name in names if name in model["metrics"]}
        rounds, phase = model["points_done"], model.pop("phase")
        state["rollouts"] = {"rounds": rounds, "counts": model.pop("rollouts"), "metrics": metrics, "rule": None}
        state["rollouts"]["skips_given"] = False
        model |= {"points_done": rounds + (phase == "roll_out"), "is_fitting": phase == "fit", "distilled_rules": None}
        model["fitter"]["is_pretrained"] = state["config"]["model"]["load"] is not None


def _as_rounds(old: State, rollouts: State, spaces: State) -> State:
    """Before version 3, only the ensemble reached the agent late, and no rule was ever overruled."""
    trainer, distilled, copy = old["fitter"], old["distilled_rules"] or {}, old["fitter"].pop("copy", None)
    copy = copy if copy and (copy["fits"] or trainer["is_pretrained"]) else None  # until then, it is of no model
    model = {"fits": trainer["fits"], "data_end": trainer.get("data_end", 0), "optimizer": None}
    model |= {"is_fitting": old["is_fitting"], "is_loaded": trainer.get("is_pretrained", False)}
    if old["ensemble"]:
        model |= _as_fitted(old["ensemble"])
        model["weights"]["training"] = trainer | {"progress": None}  # a refit under way begins again
    else:
        model |= {"weights": trainer["model"], "calibration": None}
    _upgrade_terminal_model(old["terminal_model"], np.size(spaces["action_low"]))
    trust = {name: distilled.pop(name) for name in ("caution", "is_mature") if name in distilled}
    rules = {
        "overruled": [],
        "ending_rewards": None,
        "costs": None,
        "terminal_model": old["terminal_model"],
        "distilled_rules": distilled,
    }
    weights = model["weights"] if model["fits"] or model["is_loaded"] else None
    newest = {"weights": weights, "calibration": model["calibration"]}
    model = {
        "model": model,
        "rules": rules,
        "copy": {"fitted": _as_fitted(copy["ensemble"]) if copy else newest, "rules": rules},
        "differentiable": trust | {"correction": None, "curiosity": 0, "step_limit": 0},
        "metrics": old["metrics"] | ((copy or {}).get("undelivered") or {}),
        "refits": old["points_done"],
        "delivered_fits": (copy or trainer)["fits"],
    }
    progress = {"rounds": rollouts["rounds"], "undelivered": None}
    progress["is_behind"] = bool(copy and copy["undelivered"] and rollouts["rounds"] == old["points_done"])
    return {"model": model, "rollouts": rollouts, "metrics": old["metrics"] | rollouts["metrics"], **progress}
