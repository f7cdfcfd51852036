"""`mbpo fit-model`."""

from pathlib import Path

from typer import Argument

from mbpo_tf.cli.arguments import THREADS, given, text, whole
from mbpo_tf.cli.output import say
from mbpo_tf.core.errors import InputError


def main(
    data: str = Argument(metavar="RUN|DATASET", help="a run folder of any algorithm, or a dataset of any layout"),
    overrides: list[str] = Argument([], metavar="key.path=value", help="model keys", show_default=False),
    env: str | None = text("ID", "a dataset's task, which gives the action bounds"),
    out: Path = text("FILE", "a new file", "model.npz"),
    seed: int | None = whole("(default: the run's, else 0)", least=0),
    threads: int | None = THREADS,
) -> None:
    """Fit a dynamics model to a dataset or a run's data.

    The recipe is the run's, or for a dataset that of the lookahead preset.

    \b
    mbpo fit-model logged.h5 --env Hopper-v4 --out hopper.npz
    mbpo fit-model runs/Hopper-v4_mbpo_seed0 --out hopper.npz model.num_networks=5 model.hidden_dim=128
    """
    from mbpo_tf.core.storage import make_folder
    from mbpo_tf.dynamics.pretraining import fit_model
    from mbpo_tf.runs.folder import RunFolder

    if RunFolder(out).path.exists():
        raise InputError(f"{out} exists already. Delete it, or choose another --out.")
    flags = [f"{key}={value}" for key, value in given(seed=seed, threads=threads).items()]
    make_folder(next(folder for folder in out.parents if folder.exists()))  # fail now, not after the fit
    model, fit, _ = fit_model(data, env, [*flags, *overrides])
    make_folder(out.parent)
    model.write(out)
    how = "fitted" if model.own else f"holdout MSE {fit['holdout_mse']:.3g} after {fit['fit_steps']:,} gradient steps"
    say(f"Wrote {out}: {how} on {fit['transitions']:,} real steps")
