import pydantic
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT
from mbpo_tf import InputError, load_config
from mbpo_tf.config.keys import KEYS
from mbpo_tf.config.loading import config_text
from mbpo_tf.config.reference import reference_page
from mbpo_tf.config.yaml_text import MAX_FILE_BYTES, dump_yaml, parse_yaml

# steps, epoch, warm-up, UTD, schedule, target entropy, train freq, retain, model width
PAPER = {
    "InvertedPendulum": (20_000, 250, 500, 10, (1, 15, 1, 1), -0.05, 250, 1, 200),
    "InvertedDoublePendulum": (20_000, 250, 500, 20, (1, 15, 1, 1), -0.5, 250, 1, 200),
    "Hopper": (125_000, 1000, 5000, 20, (20, 150, 1, 15), -1, 250, 1, 200),
    "Walker2d": (300_000, 1000, 5000, 20, (20, 150, 1, 1), -3, 250, 1, 200),
    "HalfCheetah": (400_000, 1000, 5000, 40, (20, 150, 1, 1), -3, 250, 1, 200),
    "Ant": (300_000, 1000, 5000, 20, (20, 100, 1, 25), -4, 250, 1, 200),
    "Humanoid": (300_000, 1000, 5000, 20, (20, 300, 1, 25), -2, 1000, 5, 400),
    "HumanoidStandup": (125_000, 1000, 5000, 20, (20, 150, 1, 1), "auto", 250, 1, 200),
}


@pytest.mark.parametrize("version", ["v4", "v5"])
@pytest.mark.parametrize("task", PAPER)
def test_paper_preset_has_the_papers_numbers(task, version):
    c = load_config(env=f"{task}-{version}", preset="paper")
    assert PAPER[task] == (
        *(c.steps, c.epoch_length, c.warmup_steps, c.agent.critic_utd, c.rollout.schedule, c.agent.target_entropy),
        *(c.model.train_freq, c.rollout.retain_epochs, c.model.hidden_dim),
    )
    assert (c.rollout.batch_size, c.real_pool_size, c.model.num_networks, c.model.num_elites) == (1e5, 1e6, 7, 5)
    assert (c.env.observations == "positions_velocities") == (task in ("Ant", "Humanoid"))


@pytest.mark.parametrize(
    ("algo", "expected"),
    [("sac", (2, 2, 1, "tied", 1)), ("redq", (10, 2, 20, 1, 1)), ("mbpo", (2, 2, 40, "tied", 0.05))],
)
def test_algorithm_rows(algo, expected):
    config = load_config(env="HalfCheetah-v4", algo=algo, preset="paper")
    a = config.agent
    assert (a.num_critics, a.target_subset, a.critic_utd, a.actor_utd, config.rollout.real_ratio) == expected


def test_later_wins(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text("env: Hopper-v4\npreset: debug\nseed: 1\nepoch_length: 7\nagent:\n  critic_utd: 2\n  tau: 0.5\n")
    config = load_config(file, ["agent.critic_utd=4", "agent.critic_utd=5"], utd=3, seed=9)
    assert (config.agent.target_entropy, config.warmup_steps) == (-1, 200)  # the preset
    assert (config.epoch_length, config.agent.tau) == (7, 0.5)  # the file
    assert (config.seed, config.agent.critic_utd) == (9, 5)


def test_an_override_can_choose_the_task_and_so_its_preset():
    assert load_config(None, ["env.id=Ant-v4", "preset=paper"], env="Hopper-v4").agent.target_entropy == -4


CLEAN = "# Größe\nenv:\n  id: Hopper-v4\nsteps: 100000\nagent:\n  hidden: [64, 64]\n  actor_lr: 0.001\n"


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("100000", "1e5").replace("0.001", "1e-3").encode(),
        CLEAN.replace("100000", "1.0E+5").encode(),
        CLEAN.replace("100000", "100_000").encode(),
        CLEAN.replace("100000", "0100000").encode(),
        CLEAN.replace("100000", '"1e5"').encode(),
        CLEAN.replace("[64, 64]", "64, 64").encode(),
        CLEAN.replace(" ", "\u00a0").encode(),
        f"---\n{CLEAN}model:\n---\n".encode(),
        b"env: Hopper-v4\nsteps: 100000\nagent.hidden: [64, 64]\nagent.actor_lr: 0.001",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, raw):
    (tmp_path / "c.yaml").write_bytes(raw)
    expected = load_config(None, {"agent.hidden": (64, 64), "agent.actor_lr": 0.001}, env="Hopper-v4", steps=100_000)
    assert load_config(tmp_path / "c.yaml") == expected


def test_kwargs_merge_by_key_and_keep_their_types():
    overrides = ["env.kwargs={a: 1, b: [0.5, .inf]}", "env.kwargs.max_episode_steps=1e3", "env.kwargs.c=1e-3"]
    kwargs = load_config(None, overrides).env.kwargs
    assert kwargs == {"a": 1, "b": [0.5, float("inf")], "max_episode_steps": 1000, "c": 0.001}
    assert isinstance(kwargs["max_episode_steps"], int)


def test_words_and_dates_in_kwargs_mean_what_people_expect():
    kwargs = load_config(None, ["env.kwargs={a: no, b: On, y: n, c: 2024-01-31, d: 10:00:00, e: -inf}"]).env.kwargs
    assert kwargs == {"a": False, "b": True, "y": "n", "c": "2024-01-31", "d": "10:00:00", "e": -float("inf")}


def test_pyyaml_reads_a_saved_config_alike():
    text = config_text(load_config(None, {"agent.actor_lr": 1e-5, "env.kwargs": {"a": "no", "b": 1e20}}))
    assert yaml.safe_load(text) == parse_yaml(text, "text")


@pytest.mark.parametrize("task", ["Ant-v4", "Humanoid-v4", "Pendulum-v1"])
def test_fast_is_small_on_every_task(task):
    assert load_config(env=task, preset="fast").agent.hidden == (128, 128)


def test_the_saved_config_feeds_back_without_its_folder(tmp_path):
    overrides = {"env.kwargs": {"name": "1e5", "range": (0.5, float("inf"))}, "agent.actor_lr": 1e-5}
    config = load_config(None, overrides, env="Ant-v5", algo="redq", preset="debug", out="somewhere")
    (tmp_path / "c.yaml").write_text(config_text(config))
    assert load_config(tmp_path / "c.yaml", out="somewhere") == config
    assert load_config(tmp_path / "c.yaml").out is None


def test_a_saved_config_that_masks_another_algorithm_gives_a_warning(tmp_path, caplog):
    (tmp_path / "c.yaml").write_text(config_text(load_config(env="Hopper-v4", algo="sac", preset="paper")))
    load_config(tmp_path / "c.yaml", seed=1, env="Hopper-v5")
    assert not caplog.records
    load_config(tmp_path / "c.yaml", algo="mbpo", utd=5)
    assert "still win for rollout.real_ratio." in caplog.text


def test_a_config_is_frozen():
    with pytest.raises(pydantic.ValidationError):
        load_config().agent.tau = 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent.num_critcs=3", "Did you mean agent.num_critics"),
        ("real_ratio=1", "Did you mean rollout.real_ratio"),
        ("agent.real_ratio=1", "Did you mean rollout.real_ratio"),
        ("rolout={real_ratio: 1}", "Did you mean rollout.real_ratio"),
        ("algo=mbop", "Did you mean mbpo"),
        ("preset=papr", "Did you mean paper"),
        ("model.num_elites=8", "num_elites=8 is more than model.num_networks=7"),
        ("agent.target_subset=3", "target_subset=3 is more than agent.num_critics=2"),
        ("agent.critic_groups=3", "does not split"),
        ("rollout.real_ratio=1.5", "rollout.real_ratio=1.5: should be less than or equal to 1"),
        ("rollout.real_ratio=-0.1", "greater than or equal to 0"),
        ("rollout.real_ratio=nan", "rollout.real_ratio"),
        ("agent.critic_utd=0", "greater than 0"),
        ("agent.actor_utd=often", "valid number.*or should be 'tied'"),
        ("steps=1.5", "valid integer"),
        ("steps=true", "should be a number"),
        ("steps=", "steps=None"),
        ("rollout.schedule=[5,1,1,1]", "e0 <= e1"),
        ("rollout.schedule=[1,5,0,1]", "at least 1"),
        ("rollout.schedule=[1,5", "Cannot read the value of rollout.schedule"),
        ("warmup_steps=0", "Make it at least 2"),
        ("agent=3", "group of keys"),
        ("steps", "key.path=value"),
        ("format_version=2", "Bad value format_version"),
    ],
)
def test_mistakes_name_the_cause_and_the_remedy(override, message):
    with pytest.raises(InputError, match=message):
        load_config(None, [override], preset="paper")


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{new}: &{new} [{','.join([f'*{old}'] * 9)}]\n" for old, new in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", 'line 2: found duplicate key "seed"'),
        ("seed: 1\nagent:\n  tua: 1\n", "c.yaml, line 3: Unknown config key agent.tua. Did you mean agent.tau"),
        ("seed: 1\n\nagent.tau: 7\n", "c.yaml, line 3: Bad value agent.tau=7"),
        ("format_version: 4\nnew_key: 1\n", "line 1: format_version is 4.*upgrade"),
        ("agent:\n\ttau: 1\n", "line 2.*spaces in place of tabs"),
        ("- 1\n- 2\n", "holds no config keys"),
        ("seed: 1\n---\nseed: 2\n", "2 YAML documents"),
        ("seed: !!python/object/apply:os.getpid []\n", "Cannot read"),
        ("\x00\x01\x02", "not YAML text"),
        pytest.param("- " * 5000, "Cannot read", id="deep"),
        ("agent: &loop {tau: *loop}\n", "more than the limit"),
        pytest.param(BOMB, "more than the limit", id="aliases"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "over the limit", id="large"),
    ],
)
def test_bad_files_are_refused(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "c.yaml")


@given(st.sampled_from(KEYS), st.text(max_size=12) | st.from_regex(r"[-+0-9eE._,\[\]{}: ]{0,10}", fullmatch=True))
def test_any_override_gives_a_config_or_an_input_error(key, text):
    try:
        config = load_config(None, [f"{key}={text}"], preset="debug")
    except InputError:
        return
    assert load_config(None, parse_yaml(config_text(config), "the saved config"), out=config.out) == config


@given(st.integers() | st.floats(allow_nan=False) | st.text() | st.from_regex(r"[0-9e._+-]{1,6}", fullmatch=True))
def test_values_survive_being_written_and_read(value):
    assert parse_yaml(dump_yaml({"key": value}), "text") == {"key": value}


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference_page(), "run python -m mbpo_tf.config.reference"
