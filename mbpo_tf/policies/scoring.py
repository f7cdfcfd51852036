"""Evaluating a saved policy, and recording an episode without a display."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from ctypes.util import find_library
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.wrappers import ClipAction

from mbpo_tf.core.errors import InputError, one_line, require_extra
from mbpo_tf.core.storage import State, atomic_write, make_folder
from mbpo_tf.envs.making import make_task
from mbpo_tf.envs.rules import choose_cost, choose_objective
from mbpo_tf.envs.spaces import Spaces
from mbpo_tf.envs.task import Task
from mbpo_tf.policies.evaluation import Starts, evaluate
from mbpo_tf.policies.policy import choose_env, policy_spaces, read_policy

logger = logging.getLogger(__name__)

MOST_FRAMES_PER_SECOND = 30
_INSTALL_RENDERER = (
    "Install EGL, or OSMesa, the software renderer: apt-get install libosmesa6 (Fedora: mesa-libOSMesa)."
)


def score_policy(
    run_or_file: str | os.PathLike[str],
    env_id: str | None,
    episodes: int,
    seed: int,
    max_steps: int | None,
    video: Path | None = None,
    policy: tuple[Any, State, State] | None = None,
    trust: Iterable[str] = (),
) -> dict[str, Any]:
    """Deterministic episodes on the policy's own task, or on `env_id`. `policy` stands in for `read_policy`."""
    actor, trained_on, clock = policy or read_policy(run_or_file)
    env = choose_env(trained_on, env_id, run_or_file, trust, keep=[] if env_id else ["objective", "cost"])
    if env.id is None:
        raise InputError(
            "This policy was trained on a dataset alone, or on an environment from Python. Name a task with --env."
        )

    if not env.objective and (goal := (trained_on["env"] or {}).get("objective")):
        logger.warning(f"The policy was trained for {goal}. With --env, the return is the task's own.")
    if video:
        prepare_rendering(video)
        env = env.model_copy(update={"kwargs": env.kwargs | {"render_mode": "rgb_array"}})

    with closing(make_task(env)) as task:
        own = policy_spaces(trained_on, task)
        _clip_wider_actions(own, task)
        task.spaces = own
        starts = Starts.SPARE if clock.get("chosen_under_seed") == seed else Starts.USUAL
        play = partial(evaluate, task, actor, seed=seed, starts=starts, max_steps=max_steps)
        if video:
            _record(video, task, play)
        scores = play(episodes, objective=choose_objective(env.objective, own), cost=choose_cost(env.cost, own))
        return {"env": task.name, **clock, "episodes": episodes, **(scores or {})}


def _clip_wider_actions(own: Spaces, task: Task) -> None:
    """Narrower bounds are normal: a policy trained on a dataset alone takes its bounds from the data."""
    given = task.spaces
    if own.action_structure:
        return
    if any((own.action_low.ravel() < given.action_low.ravel()) | (own.action_high.ravel() > given.action_high.ravel())):
        task.env = ClipAction(task.env)
        logger.warning(
            f"The policy's actions run from {own.action_low} to {own.action_high}, but {task.name} takes only "
            f"{given.action_low} to {given.action_high}. They are clipped, not rescaled; "
            "use a task with the policy's bounds."
        )


def prepare_rendering(path: Path) -> None:
    """Call this before MuJoCo is imported, since that is when it chooses how to render."""
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise InputError(f"Cannot record to {path}. Give a file that ends in .gif or .mp4.")
    if path.suffix.lower() == ".mp4":
        require_extra("video", "imageio_ffmpeg", "An .mp4, unlike a .gif,")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        if _egl_works():
            os.environ["MUJOCO_GL"] = "egl"
        elif find_library("OSMesa"):
            os.environ["MUJOCO_GL"] = "osmesa"


def _egl_works() -> bool:
    """Tried in another process: the library may be there without a driver, and a process gets only one choice."""
    trial = [sys.executable, "-P", "-c", "import mujoco; mujoco.GLContext(8, 8).make_current()"]
    try:
        subprocess.run(trial, env={**os.environ, "MUJOCO_GL": "egl"}, capture_output=True, timeout=60, check=True)
    except subprocess.SubprocessError:
        return False
    return True


def _record(path: Path, task: Task, play: Callable[[int, Callable[[], bool]], object]) -> None:
    import imageio.v3 as iio

    # Without a renderer, MuJoCo's fall-back on a window can abort the whole process.
    needs_gl = hasattr(task.env.unwrapped, "mujoco_renderer") and sys.platform == "linux"
    if needs_gl and not (os.environ.get("MUJOCO_GL") or os.environ.get("DISPLAY")):
        raise InputError(f"There is no display to render {task.name} on. {_INSTALL_RENDERER}")
    rate = task.env.metadata.get("render_fps", MOST_FRAMES_PER_SECOND) / task.spaces.action_repeat
    stride = max(-(-int(rate) // MOST_FRAMES_PER_SECOND), 1)
    frames, steps = [], count()

    def before_step() -> bool:
        if next(steps) % stride == 0:
            frames.append(_frame(task, needs_gl))
        return False

    play(1, before_step)
    suffix, fps = path.suffix.lower(), rate / stride
    pace = {"duration": 1000 / fps, "loop": 0} if suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
    make_folder(path.parent)
    with atomic_write(path) as file:
        file.write(iio.imwrite("<bytes>", np.stack(frames), extension=suffix, **pace))


def _frame(task: Task, needs_gl: bool) -> np.ndarray:
    try:
        return np.array(task.env.render(), dtype=np.uint8)
    except Exception as error:
        remedy = (
            _INSTALL_RENDERER if needs_gl else "It needs an rgb_array render mode, and classic control needs pygame."
        )
        raise InputError(f"Cannot render {task.name} ({one_line(error)}). {remedy}") from error
