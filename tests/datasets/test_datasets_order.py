"""A transition is two steps that really followed each other, whatever order, holes and conventions a log has.

In these logs the first observation is 1000 times the episode plus the step, and the action is 1 + the step over 100.
"""

import csv
from datetime import datetime, timedelta
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mbpo_tf import InputError, Learner, load_config, load_dataset
from mbpo_tf.datasets.loading import optional_task
from mbpo_tf.datasets.preparation import prepare_data

LIMIT = 20
START = datetime(2024, 3, 12, 23, 57)


class Counter(gym.Env):
    action_space = gym.spaces.Box(-2, 2, (1,), np.float32)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)


gym.register("Counting-v0", Counter, max_episode_steps=LIMIT)
COUNTING = gym.make("Counting-v0", disable_env_checker=True)


def played(*lengths, first=0):
    """A row for each step. Episodes under the limit terminate, and each step earns 1 + its number."""
    rows = []
    for episode, length in enumerate(lengths, first):
        for step in range(length):
            last, total = step == length - 1, 100 * first + len(rows)
            rows.append(
                {
                    "obs": [1000.0 * episode + step, step / 10],
                    "next_obs": [1000.0 * episode + step + 1, (step + 1) / 10],
                }
                | {"action": [1 + step / 100], "reward": 1.0 + step, "done": last, "episode": episode, "env_id": first}
                | {"terminated": last and length < LIMIT, "truncated": last and length == LIMIT}
                | {"step": step, "timestep": step + 1, "global_step": total, "t": step / 20}
                | {
                    "time": 1.7e9 + total + 0.1 * np.sin(total**2),
                    "Timestamp": str(START + timedelta(seconds=10 * total)),
                }
            )
    return rows


def columns(rows, names):
    return {name: np.array([row[name] for row in rows]) for name in f"obs action reward {names}".split()}


def as_csv(arrays):
    with Path("log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([arrays, *zip(*(values.tolist() for values in arrays.values()), strict=True)])
    return "log.csv"


def as_npz(arrays):
    np.savez("log.npz", **arrays)
    return "log.npz"


def as_hdf5(arrays):
    with h5py.File("log.h5", "w") as file:
        file.update({key: values.astype("S") if values.dtype.kind == "U" else values for key, values in arrays.items()})
    return "log.h5"


def as_parquet(arrays):
    pyarrow.parquet.write_table(pyarrow.table({key: values.tolist() for key, values in arrays.items()}), "log.parquet")
    return "log.parquet"


CONTAINERS = [dict, as_csv, as_npz, as_hdf5, as_parquet]
FLAGS = "terminated truncated"
every_container = pytest.mark.parametrize("container", CONTAINERS)


def read(source, env=COUNTING, **options):
    """The number of transitions, each of which must have happened, and the terminal steps."""
    data = load_dataset(source, env, **options)
    steps, real = data.observations[:, 0] % 1000, data.next_is_real
    assert_array_equal(data.next_observations[real, 0], data.observations[real, 0] + 1)
    assert_allclose(data.actions[:, 0], 1 + steps / 100, atol=1e-6)
    assert_array_equal(data.rewards, 1 + steps)
    return real.sum(), sorted(data.observations[data.terminals, 0].tolist())


def without(rows, *places):
    return [row for place, row in enumerate(rows) if place not in places]


def in_turn(*streams):
    return [row for rows in zip(*streams, strict=True) for row in rows]


THREE = played(20, 8, 20)
FAULTS = {
    "clean": (THREE, 45, [1007]),
    "newest first": (THREE[::-1], 45, [1007]),
    "skipped steps": (without(THREE, 5, 6, 7), 41, [1007]),
    "skipped steps, newest first": (without(THREE, 5, 6, 7)[::-1], 41, [1007]),
    "a lost row in each episode": (without(THREE, 5, 23, 40), 39, [1007]),
    "starts midway": (THREE[7:], 38, [1007]),
    "restart": (THREE[:9] + played(20, 8, first=5), 34, [6007]),
    "rows written twice": (THREE[:5] + THREE[4:28] + THREE[27:], 45, [1007]),
    "one recording each way": (THREE[:20] + played(20, first=5)[::-1], 38, []),
}


@pytest.mark.parametrize("clock", ["step", "timestep", "global_step", "t", "time", "Timestamp", "step time episode"])
@pytest.mark.parametrize("flags", [FLAGS, "done"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_clock_is_evidence(fault, flags, clock):
    rows, *right = FAULTS[fault]
    container = CONTAINERS[list(FAULTS).index(fault) % len(CONTAINERS)]  # so each clock meets every container
    assert list(read(container(columns(rows, f"{flags} {clock}")))) == right


@pytest.mark.parametrize("fault", ["a lost row in each episode", "skipped steps", "starts midway"])
def test_stored_next_observations_are_evidence(fault):
    rows, _, terminals = FAULTS[fault]
    assert read(columns(rows, "done next_obs")) == (len(rows), terminals)
    assert read(columns(rows[::-1], "done next_obs")) == (len(rows), terminals)


def test_without_a_clock_a_short_time_out_is_not_a_terminal():
    assert read(columns(THREE[7:], "done")) == (38, [1007])
    assert read(columns(played(8, 20), "done")) == (26, [7])
    vague = columns(played(20, 20, 20)[10:], "done")
    vague["obs"][0, 1] = 0.2  # its first row is likest another episode's third
    assert read(vague) == (47, [])
    assert read(columns(without(played(20, 20), 20), "done next_obs")) == (39, [])
    assert not load_dataset(columns(without(played(20, 20), 25), "done"), "Counting-v0").terminals.any()
    assert read(columns(THREE[::-1], f"{FLAGS} episode")) == (45, [1007])


def test_an_end_of_unknown_age_with_nothing_to_compare_it_to_is_refused():
    arrays = columns(without(played(20, 8)[7:], 5, 14), "done time")
    with pytest.raises(InputError, match=r"terminated or was logged from midway.*dataset.ends"):
        read(arrays)
    assert read(arrays, ends="timeout") == (15, [])
    assert read(columns(without(played(20, 8, 8)[2:], 19), "done time")) == (29, [1007, 2007])


def test_without_a_clock_flags_and_episode_numbers_show_a_reversed_log():
    assert read(columns(THREE[:-3][::-1], f"{FLAGS} episode")) == (42, [1007])
    assert read(columns(THREE[28:] + THREE[20:28] + THREE[:20], f"{FLAGS} episode")) == (45, [1007])
    for rows, names in (THREE, FLAGS), (THREE[:20], FLAGS), (played(20, 20), "episode"):
        with pytest.raises(InputError, match=r"may run newest first.*dataset.rows=steps"):
            read(columns(rows[::-1], names))
    assert read(columns(THREE[19:-1], FLAGS)) == (25, [1007])  # it starts on an episode's last step


@pytest.mark.parametrize(("others", "direction"), [("episode", 1), ("step", 1), ("step", -1)])
def test_flags_of_first_rows_are_no_sign_of_a_reversed_log(others, direction):
    rows = [row | {"episode_starts": row["step"] == 0} for row in THREE[::direction]]
    assert read(columns(rows, f"episode_starts {others}")) == (45, [1007])


def test_unmarked_time_outs_are_not_counted_from_the_wrong_row():
    rows = played(20, 20, 20)
    assert read(columns(rows, "terminated")) == (57, [])
    assert read(columns(rows[7:], "terminated step")) == (50, [])
    for faulty in rows[7:], without(rows, 25):
        with pytest.raises(InputError, match=r"leap to a reset.*timeouts flag"):
            read(columns(faulty, "terminated"))


@pytest.mark.parametrize(
    "spelled",
    [
        lambda moment: moment.strftime("%d/%m/%Y %H:%M:%S"),
        lambda moment: moment.strftime("%m/%d/%Y %I:%M:%S %p"),
        lambda moment: moment.strftime("%d.%m.%Y %H:%M:%S"),
        lambda moment: moment.strftime("%d-%b-%y %H:%M:%S"),
        lambda moment: moment.isoformat() + "Z",
        lambda moment: np.datetime64(moment, "ns"),
        lambda moment: int(moment.timestamp() * 1000),
    ],
)
def test_times_are_read_however_they_are_written(spelled):
    rows = without(played(20, 20), 30)  # they pass midnight on the 12th
    arrays = columns(rows, FLAGS) | {"time": np.array([spelled(datetime.fromisoformat(r["Timestamp"])) for r in rows])}
    assert read(arrays) == (36, [])


@pytest.mark.parametrize("title", ["iteration", "index", "seq", "Unnamed: 0", ""])
def test_an_index_shows_lost_rows(title):
    arrays = columns(without(THREE, 5, 6, 7), "done global_step")
    assert read(as_csv({title: arrays.pop("global_step")} | arrays)) == (41, [1007])


@every_container
def test_a_count_of_something_else_costs_no_transitions(container):
    assert read(container(columns(THREE, FLAGS) | {"iteration": np.arange(48) // 16})) == (45, [1007])


def test_an_index_of_the_files_own_does_not_order_it():
    assert read({"index": np.arange(48)} | columns(THREE[::-1], f"{FLAGS} time")) == (45, [1007])


@pytest.mark.parametrize(("is_recipe", "transitions"), [(False, 38), (True, 19)])
def test_a_step_beside_a_plants_clock_counts_unless_it_is_a_recipes(is_recipe, transitions):
    arrays = columns(played(20) if is_recipe else played(20, 20), "step time")
    arrays["step"] //= 5 if is_recipe else 1
    assert read(as_csv(arrays), columns={"observations": ["obs"], "actions": ["action"]})[0] == transitions


@pytest.mark.parametrize("title", ["Cost", "cost", "EP", "Done", "Timeout", "Terminal", "Run"])
def test_a_plants_other_tags_are_ignored(title):
    path = as_csv(columns(played(20), "time") | {title: np.arange(20) % 2})
    data = load_dataset(path, columns={"observations": ["obs"], "actions": ["action"]})
    assert (len(data), data.costs, data.terminals.any()) == (19, None, False)


def test_a_coarse_time_shows_a_lost_row():
    arrays = columns(without(THREE, 9), f"{FLAGS} global_step")
    arrays["time"] = arrays.pop("global_step") // 4
    assert read(arrays) == (40, [1007])


def test_a_coarse_or_unsteady_time_costs_no_transitions():
    arrays, rng = columns(THREE, FLAGS), np.random.default_rng(0)
    assert read(arrays | {"time": np.arange(48) // 5}) == (45, [1007])
    assert read(arrays | {"time": np.arange(48) // 5 + 60 * (np.arange(48) > 9)}) == (44, [1007])
    assert read(columns(THREE, f"{FLAGS} step") | {"time": rng.uniform(0.5, 4, 48).cumsum()}) == (45, [1007])
    assert read(arrays | {"time": np.arange(48) + rng.uniform(-0.2, 0.2, 48)}) == (45, [1007])


@every_container
@pytest.mark.parametrize("clues", ["env_id", "env_id step", "episode", "episode step", "episode t", "env_id done"])
def test_environments_that_take_turns_are_parted(container, clues):
    rows = in_turn(played(20, 8), played(8, 20, first=3), played(20, 8, first=6))
    assert read(container(columns(rows, f"{FLAGS} {clues}"))) == (78, [1007, 3007, 7007])


@pytest.mark.parametrize("clock", ["step", "t"])
@pytest.mark.parametrize("lengths", [(20, 8), (8, 20)])
def test_environments_without_ids_are_refused_unless_next_observations_part_them(clock, lengths):
    rows = in_turn(played(20, 8), played(*lengths, first=3))
    with pytest.raises(InputError, match="env_id"):
        read(columns(rows, f"{FLAGS} {clock}"))
    assert load_dataset(columns(rows, f"{FLAGS} next_obs")).episode_lengths.tolist() == [20, 8, *lengths]


@pytest.mark.parametrize("clues", ["episode step", "global_step", "Timestamp", "step time"])
def test_shuffled_rows_are_sorted_if_a_clock_can_do_it(clues):
    rows = [THREE[place] for place in np.random.default_rng(0).permutation(48)]
    assert read(columns(rows, f"{FLAGS} {clues}")) == (45, [1007])
    with pytest.raises(InputError, match="out of order"):
        read(columns(rows, f"{FLAGS} step"))


def test_a_count_in_strides_needs_the_option():
    arrays = columns(THREE, FLAGS) | {"step": 4 * np.arange(48)}
    with pytest.raises(InputError, match=r"steps of 4.*dataset.rows=steps"):
        read(arrays)
    assert read(arrays, rows="steps") == (45, [1007])


@pytest.mark.parametrize("between", ["", ",,,,", "# restarted", "header"])
@pytest.mark.parametrize("clock", ["", "step"])
def test_a_line_between_recordings_parts_them_and_a_page_break_does_not(between, clock):
    def text(rows, blank=""):
        header, *lines = Path(as_csv(columns(rows, f"{FLAGS} {clock}"))).read_text().splitlines()
        lines.insert(9, header if between == "header" else between)
        Path("log.csv").write_text(f"\n{blank}".join([header, *lines]))
        return "log.csv"

    for blank in ("", "\n"):
        assert read(text(THREE[:9] + THREE[37:], blank)) == (18, [])  # the second goes on at step 9
        assert read(text(THREE, blank)) == (45 if clock else 44, [1007])


def with_reset_rows(rows, pay=0.0):
    """As a gymnasium 1.x vector environment logs them."""
    logged = []
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        logged.append(row)
        if row["done"] and following:
            reset = {"obs": row["next_obs"], "next_obs": following["obs"], "action": [0.3], "reward": pay}
            logged.append(following | reset)
    return [row | {"global_step": total} for total, row in enumerate(logged)]


@every_container
@pytest.mark.parametrize("flags", [FLAGS, "done"])
@pytest.mark.parametrize("others", ["", "next_obs", "global_step", "step", "episode"])
def test_reset_rows_are_no_transitions(container, flags, others, caplog):
    count, terminals = read(container(columns(with_reset_rows(THREE), f"{flags} {others}")))
    assert (count, terminals) == (48 if others == "next_obs" else 47, [1007])
    assert "2 rows after an episode's end are its reset" in caplog.text


@pytest.mark.parametrize("stores_next", [False, True])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("shape", ["by environment", "flat with ids"])
def test_a_real_vector_environments_log(stores_next, mode, shape):
    env = gym.make_vec("Pendulum-v1", 3, "sync", {"autoreset_mode": mode}, max_episode_steps=30)
    obs, rows = env.reset(seed=0)[0], []
    env.action_space.seed(0)
    for _ in range(150):
        next_obs, *outcome, _ = env.step(action := env.action_space.sample())
        rows.append((obs, action, *outcome, np.arange(3), next_obs))
        obs = next_obs
    names = ["observations", "actions", "rewards", "terminals", "timeouts", "env_id", "next_observations"]
    arrays = dict(zip(names[: 6 + stores_next], map(np.array, zip(*rows, strict=True)), strict=False))
    if shape == "flat with ids":
        arrays = {key: values.reshape(450, -1) for key, values in arrays.items()}
    else:
        del arrays["env_id"]
    data = load_dataset(arrays)
    speed = np.clip(data.observations[:, 2] + 0.05 * (15 * data.observations[:, 1] + 3 * data.actions[:, 0]), -8, 8)
    assert_allclose(data.next_observations[:, 2], speed, atol=1e-4)
    assert len(data) == 3 * (145 + (mode == "NextStep" and stores_next))


def test_a_jolt_before_the_last_step_does_not_hide_the_reset_rows():
    arrays = columns(with_reset_rows(played(20, 20, 20)), FLAGS)
    arrays["obs"][arrays["obs"][:, 0] % 1000 >= 19, 1] += 5
    assert read(arrays) == (59, [])


def test_a_first_step_that_earns_nothing_is_not_a_reset():
    for others in ("", "next_obs"):
        arrays = columns(played(8, 8, 8, 8), f"{FLAGS} {others}")
        assert len(load_dataset(arrays | {"reward": arrays["reward"] - 1})) == 32


def step_arrays(convention, lengths=(8, 20, 8), dummy=0.0):
    """A row for each observation, the last one of an episode too."""
    rows = []
    for number, length in enumerate(lengths):
        steps = played(length, first=number)
        for place, obs in enumerate([*(step["obs"] for step in steps), steps[-1]["next_obs"]]):
            after, before = (
                steps[at] if 0 <= at < length else {"action": [dummy], "reward": dummy} for at in (place, place - 1)
            )
            ends = place == length
            rows.append(
                {"obs": obs, "action": (before if convention == "dreamer" else after)["action"]}
                | {"reward": (after if convention == "rlds" else before)["reward"], "step": place, "episode": number}
                | {"is_first": place == 0, "is_last": ends, "is_terminal": ends and length < LIMIT}
                | {"terminated": ends and length < LIMIT, "truncated": ends and length == LIMIT}
                | {"discount": 1.0 - (length < LIMIT and place == length - (convention == "rlds"))}
            )
    return rows


@pytest.mark.parametrize("convention", ["rlds", "dreamer", "dreamer3"])
@pytest.mark.parametrize(
    ("container", "flags"),
    [
        *((container, "is_first is_last is_terminal") for container in CONTAINERS),
        *((dict, flags) for flags in ("is_first is_terminal", "is_last discount", "is_first is_last")),
    ],
)
def test_step_arrays_are_aligned_by_their_convention(container, convention, flags):
    source = container(columns(step_arrays(convention), flags))
    assert read(source) == read(source, rows=convention) == (36, [7, 2007])
    assert load_dataset(source, "Counting-v0").episode_lengths.tolist() == [8, 20, 8]


@pytest.mark.parametrize("convention", ["rlds", "dreamer", "dreamer3"])
def test_step_arrays_with_holes_and_in_reverse(convention):
    rows = without(step_arrays(convention), 4, 15)[::-1]
    assert read(columns(rows, "is_first is_last is_terminal step")) == (32, [7, 2007])


@every_container
@pytest.mark.parametrize("convention", ["rlds", "dreamer"])
@pytest.mark.parametrize("dummy", [0.0, np.nan])
def test_dummy_rows_are_found_under_plain_names(container, convention, dummy):
    assert read(container(columns(step_arrays(convention, dummy=dummy), FLAGS))) == (36, [7, 2007])


@every_container
def test_a_last_observation_may_have_a_row_after_the_flagged_step(container):
    final = {"action": [np.nan], "reward": np.nan, "terminated": False, "truncated": False}
    rows = [each for row in THREE for each in [row, *[row | final | {"obs": row["next_obs"]}] * row["done"]]]
    assert read(container(columns(rows, FLAGS))) == (48, [1007])
    with pytest.raises(InputError, match="inside an episode"):
        read(container(columns([*rows[:3], rows[3] | final, *rows[4:]], FLAGS)))


def test_step_arrays_that_could_be_either_name_the_option():
    for rows in (
        step_arrays("rlds", dummy=0.5),
        [row | {"reward": row["reward"] * (row["step"] == 3)} for row in step_arrays("rlds")],
    ):
        with pytest.raises(InputError, match=r"dataset\.rows=rlds"):
            read(columns(rows, "is_first is_last is_terminal"))
    assert read(columns(step_arrays("rlds", dummy=0.5), "is_first is_last is_terminal"), rows="rlds") == (36, [7, 2007])


@pytest.mark.parametrize("flags", ["discount", "is_first is_last is_terminal"])
def test_a_folder_of_dreamer_episodes(flags):
    Path("episodes").mkdir()
    for number in range(3):
        rows = [row for row in step_arrays("dreamer") if row["episode"] == number]
        np.savez(f"episodes/{number}.npz", **columns(rows, flags), image=np.zeros((len(rows), 4, 4, 3), np.uint8))
    assert read("episodes") == (36, [7, 2007])
    assert load_dataset("episodes").timeouts.sum() == 1


@pytest.mark.parametrize("others", ["", "step", "episode", "next_obs"])
@pytest.mark.parametrize(("late", "env"), [("truncated", "Counting-v0"), ("truncated", None), ("done", "Counting-v0")])
@pytest.mark.parametrize("lengths", [(20, 20), (20, 8, 20, 20)])
def test_flags_that_are_a_row_late_are_moved(others, late, env, lengths, caplog):
    arrays = columns(played(*lengths), f"{FLAGS if late == 'truncated' else late} {others}")
    arrays[late] = np.append(False, arrays[late][:-1])
    count = sum(lengths) - len(lengths) * (others != "next_obs")
    assert read(arrays, env) == (count, [1007] * (8 in lengths))
    assert "moved up a row" in caplog.text


@pytest.mark.parametrize("container", [dict, as_npz, as_hdf5])
def test_one_more_observation_than_actions_in_each_episode(container):
    obs = np.array([each for row in THREE for each in [row["obs"], *[row["next_obs"]] * row["done"]]])
    assert read(container(columns(THREE, FLAGS) | {"obs": obs})) == (48, [1007])
    with pytest.raises(InputError, match=r"3 more rows .* one more observation in each episode, but its flags mark 2"):
        read(container(columns(THREE, "terminated") | {"obs": obs}))
    by_episode = {
        key: values.reshape(3, 8, *values.shape[1:]) for key, values in columns(played(8, 8, 8), FLAGS).items()
    }
    assert read(container(by_episode)) == (21, [7, 1007, 2007])
    by_episode["obs"] = np.concatenate([by_episode["obs"], by_episode["obs"][:, -1:] + [1, 0.1]], axis=1)
    assert read(container(by_episode)) == (24, [7, 1007, 2007])


def test_unmarked_time_outs_are_found_without_a_task():
    assert read(columns(played(20, 8, 20, 20, 20), "terminated"), None) == (83, [1007])
    assert read(columns(played(8, 20, 8), "terminated"), None) == (33, [7, 2007])


@pytest.fixture(scope="module")
def random_cheetah():
    """Its random steps move as far as a reset does. Episodes time out after 100."""
    env, rows = gym.make("HalfCheetah-v5"), []
    env.action_space.seed(0)
    for seed in range(6):
        obs = env.reset(seed=seed)[0]
        for _ in range(100):
            next_obs, reward, *_ = env.step(action := env.action_space.sample())
            rows.append({"obs": obs, "action": action, "reward": reward, "terminated": False})
            obs = next_obs
    return rows


@pytest.mark.parametrize("start", [0, 37])
def test_time_outs_are_found_where_steps_move_as_far_as_resets(random_cheetah, start):
    data = load_dataset(columns(random_cheetah[start:], "terminated"))
    assert data.episode_lengths.tolist() == [100 - start] + [100] * 5
    with pytest.raises(InputError, match="leap to a reset"):
        load_dataset(columns(without(random_cheetah, 250), "terminated"), gym.make("HalfCheetah-v5", 100))


def test_the_actions_show_a_reversed_log_that_has_no_other_sign(random_cheetah):
    arrays = columns(random_cheetah, "terminated")
    late = arrays | {"action": np.roll(arrays["action"], 1, axis=0)}
    for faulty in columns(random_cheetah[::-1], "terminated"), late:
        with pytest.raises(InputError, match=r"newest first, or each action is a row late.*dataset.rows=steps"):
            load_dataset(faulty)
    assert len(load_dataset(late, rows="steps")) == 594


@pytest.mark.parametrize("given", [dict, lambda arrays: load_dataset(arrays)])
def test_the_reward_of_every_last_step_is_trained_on(given):
    with optional_task("Counting-v0") as task:
        config = load_config(env="Counting-v0", algo="cql", dataset="unused")
        data = prepare_data(config, given(columns(THREE, FLAGS)), task)
    batch = data.layout.split(data.rows)
    assert batch.reward.tolist() == [row["reward"] for row in THREE]
    assert data.lacking_next.tolist() == [19, 27, 47]
    assert (np.flatnonzero(batch.terminal).tolist(), np.flatnonzero(batch.timeout).tolist()) == ([27], [19, 47])
    # A time-out that led back to its own observation would be paid its reward for ever.
    assert_allclose(batch.next_obs[[19, 47]], [[20, 2], [2020, 2]], atol=1e-3)


def test_last_steps_reach_the_buffer_and_the_critics_batches():
    config = load_config(None, {"rollout.real_ratio": 1}, preset="debug")
    learner = Learner(config, Counter.observation_space, Counter.action_space, dataset=columns(THREE, FLAGS))
    buffer = learner.replay_buffer
    rows, _ = learner.updates.mix.sample(np.random.default_rng(0), (20,), 1)
    batch = buffer.layout.split(rows.reshape(-1, rows.shape[-1]))
    drawn = set(zip(batch.obs[:, 0].tolist(), batch.reward.tolist(), batch.terminal.tolist(), strict=True))
    assert drawn == {(row["obs"][0], row["reward"], row["terminated"]) for row in THREE}
    assert buffer.lacking_next.tolist() == [19, 27, 47]


def test_dataset_info_says_what_it_reordered_dropped_and_split(mbpo):
    rows = without(THREE, 5, 6)
    stdout = mbpo(f"dataset-info {as_csv(columns([*rows[:30], *rows[29:]][::-1], f'{FLAGS} step'))}")[1]
    assert "newest first, and were put in order" in stdout
    assert "repeat the row before them (first: line 18), and were dropped" in stdout
    assert "1 splits were made inside episodes (first: line 44), where step skips" in stdout
    assert "mean 123.0" in stdout  # of the two whole episodes


def damaged(rng):
    """Recordings that were cut, thinned and reversed, and then joined."""
    rows, first = [], 0
    for _ in range(rng.integers(1, 4)):
        recording = played(*rng.choice([20, 20, 8, 13], 3), first=(first := first + 4))
        start, stop = rng.integers(12), len(recording) - rng.integers(12)
        recording = recording[start if rng.random() < 0.5 else 0 : stop if rng.random() < 0.5 else None]
        share = rng.choice([0, 0, 0.05, 0.3])
        recording = [row for row in recording if rng.random() >= share]
        recording = recording[:: rng.choice([1, 1, -1])]
        # No clock shows a join at which the count of steps happens to go on.
        if not rows or abs(rows[-1]["step"] - recording[0]["step"]) != 1:
            rows += recording
    return rows[:: rng.choice([1, 1, -1])]


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_log_gives_only_transitions_that_happened(seed):
    rng, kept, possible = np.random.default_rng(seed), 0, 0
    for _ in range(50):
        rows = damaged(rng)
        clues = rng.choice(["step", "timestep", "global_step", "time", "Timestamp", "episode step", "step time", "t"])
        names = f"{rng.choice([FLAGS, 'done'])} {clues} {rng.choice(['', '', 'next_obs'])}"
        seen = {row["obs"][0] for row in rows}
        possible += sum("next_obs" in names or row["obs"][0] + 1 in seen for row in rows)
        try:
            count, terminals = read(CONTAINERS[rng.integers(5)](columns(rows, names)))
        except InputError:
            continue
        assert set(terminals) <= {row["obs"][0] for row in rows if row["terminated"]}
        kept += count
    assert kept > 0.95 * possible
