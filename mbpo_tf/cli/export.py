"""`mbpo export`."""

from pathlib import Path
from typing import Literal

from typer import Argument, Option

from mbpo_tf.cli.arguments import switch, text
from mbpo_tf.cli.output import say
from mbpo_tf.core.errors import InputError, require_extra

_NAMES = {"savedmodel": "saved_model", "onnx": "policy.onnx"}


def main(
    policy: str = Argument(metavar="RUN_OR_FILE", help="a run folder, or a policy.npz"),
    format: Literal["savedmodel", "onnx"] | None = Option(
        None, case_sensitive=False, help="(default: both, or ONNX if --out ends in .onnx)"
    ),
    out: Path | None = text("PATH", "the export itself, or the folder for both (default: export)"),
    mask: bool = switch("--mask", "also take action_mask, with 1 or 0 for each option of the discrete actions"),
) -> None:
    """Write a policy as SavedModel and ONNX.

    \b
    mbpo export RUN
    mbpo export RUN --out hopper.onnx
    mbpo export RUN --format savedmodel --out hopper
    """
    only = format or ("onnx" if out and out.suffix == ".onnx" else None)
    targets = {name: (out or Path("export")) / file for name, file in _NAMES.items() if only in (name, None)}
    if only and out:
        targets = {only: out}

    from mbpo_tf.core.storage import make_folder
    from mbpo_tf.envs.spaces import Spaces
    from mbpo_tf.policies.exporting import history_size, trace_policy, write_onnx, write_saved_model
    from mbpo_tf.policies.policy import read_policy

    actor, task, _ = read_policy(policy)
    if "onnx" in targets:
        try:
            require_extra("onnx", "onnx", "ONNX")
        except InputError as missing:
            if only:
                raise
            say(f"warning: {targets.pop('onnx')} is not written. {missing}", to_stderr=True)
    for name, path in targets.items():
        if path.exists() and not _is_replaceable(name, path):
            raise InputError(f"{path} exists, and is not an earlier export. Choose another --out.")
    spaces = Spaces.from_state(task["spaces"])
    if mask and not spaces.choices:
        raise InputError("--mask is for discrete actions, and this policy has none. Leave it out.")
    for name, path in targets.items():
        make_folder(path.parent)
        (write_onnx if name == "onnx" else write_saved_model)(path, trace_policy(actor, spaces, mask), spaces)
        say(f"Wrote {path}")
    for doubt in _doubts(policy):
        say(f"warning: {doubt} Do not deploy it untested.", to_stderr=True)
    if spaces.has_names:
        say(f"obs is {', '.join(spaces.names)}.")
    if actor.state()["masks"] and not mask:
        say("The task has action masks, which this export only predicts. With --mask, it takes the real one.")
    if spaces.history > 1:
        say(f"Give history as {history_size(spaces)} zeros when an episode begins, and then the last next_history.")
    if spaces.action_repeat > 1:
        say(f"Hold each action for {spaces.action_repeat} steps.")


def _doubts(policy: str) -> list[str]:
    """What the run found against its last policy."""
    from mbpo_tf.callbacks.verdict import read_verdict
    from mbpo_tf.runs.folder import RunFolder

    folder = RunFolder(policy)
    if not folder.holds_run():
        return []
    record = folder.read_record()
    estimate = read_verdict(folder.estimate).estimate if folder.estimate.exists() else None
    doubts = {
        "The model did not vouch for this policy over the controller.": record.get("replaces_controller") is False,
        "This policy broke its cost limit when it was last measured.": record.get("within_cost_limit") is False,
        "This policy was not shown to be better than its log.": estimate and estimate.verdict != "better",
    }
    return [doubt for doubt, holds in doubts.items() if holds]


def _is_replaceable(name: str, path: Path) -> bool:
    if name == "onnx":
        return path.is_file() and path.suffix == ".onnx"
    ours = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
    return path.is_dir() and {entry.name for entry in path.iterdir()} <= ours
