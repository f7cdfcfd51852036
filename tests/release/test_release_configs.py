"""Release 1's configs keep their values, whether they are read from a file or built from a preset."""

import gzip
import json
import re
from functools import cache, reduce
from pathlib import Path

import pytest
import yaml

import mbpo_tf
from mbpo_tf.config.keys import validated
from mbpo_tf.config.migrations import upgraded

TEXTS = json.loads(gzip.decompress((Path(__file__).parent / "fixtures/configs.json.gz").read_bytes()))
ALGORITHMS = sorted({case.split()[1] for case in TEXTS})


@cache
def stored_values(text):
    """By dotted key, without the format's version, which a migration may raise."""
    values = {}
    for name, value in yaml.safe_load(text).items():
        values |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    del values["format_version"]
    return values


def values_of(config, keys):
    """Through JSON, which turns tuples into lists as YAML does."""
    return json.loads(json.dumps({key: reduce(getattr, key.split("."), config) for key in keys}))


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_stored_config_loads_unchanged(algo):
    for case, text in TEXTS.items():
        if case.split()[1] == algo:
            Path("config.yaml").write_text(text)
            expected = stored_values(text)
            assert values_of(mbpo_tf.load_config("config.yaml"), expected) == expected, case


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_preset_keeps_its_recipe(preset, algo):
    """The `log` section is no part of a recipe: it never changes what is learned."""
    cases = [case for case in TEXTS if case.startswith(f"{preset} {algo} ")]
    assert cases
    for case in cases:
        expected = {key: value for key, value in stored_values(TEXTS[case]).items() if not key.startswith("log.")}
        task = case.split()[2]
        if algo == "mbpo" and re.match("(Ant|Humanoid)-", task):  # where `fast` meant `paper`
            expected["preset"] = "paper"
        config = mbpo_tf.load_config(env=task, algo=algo, preset=expected["preset"])
        assert values_of(config, expected) == expected, case


def test_a_file_that_names_version_1_keeps_that_releases_default_preset():
    Path("config.yaml").write_text("format_version: 1\nenv: Hopper-v4\n")
    assert mbpo_tf.load_config("config.yaml") == mbpo_tf.load_config(env="Hopper-v4", preset="fast")
    assert mbpo_tf.load_config(env="Hopper-v4").preset == "lookahead"


@pytest.mark.parametrize("fixtures", ["fixtures", "fixtures_2"])
def test_a_stored_config_gains_nothing_from_todays_presets(fixtures):
    """A checkpoint's config is upgraded without a preset, and must agree with the file's."""
    texts = json.loads(gzip.decompress((Path(__file__).parent / fixtures / "configs.json.gz").read_bytes()))
    for case, text in {tuple(case.split()[:2]): text for case, text in texts.items()}.items():
        Path("config.yaml").write_text(text)
        assert mbpo_tf.load_config("config.yaml") == validated(upgraded(yaml.safe_load(text))), case
