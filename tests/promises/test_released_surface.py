"""Today's code takes every name, parameter, setting and flag that the release had. It may have more."""

import inspect
from operator import attrgetter

import pytest
from released import SURFACE_FILE, flags_of, keys_in, parameters_of, read_json, scored

import eventcap

SURFACE = read_json(SURFACE_FILE)


def test_every_name_is_still_public():
    assert set(SURFACE["names"]) <= set(eventcap.__all__)


@pytest.mark.parametrize("name", SURFACE["parameters"])
def test_a_released_call_still_fits(name):
    function, before = attrgetter(name)(eventcap), SURFACE["parameters"][name]
    now = parameters_of(function)
    positional = [parameter for parameter, how in before.items() if how.startswith("positional")]
    assert list(now)[: len(positional)] == positional
    for parameter, how in before.items():
        # A parameter may gain a default, but not lose or change one.
        assert now[parameter] == how or now[parameter].startswith(f"{how} = ")
    added = [inspect.signature(function).parameters[parameter] for parameter in now.keys() - before.keys()]
    assert [each.name for each in added if each.default is each.empty] == []


@pytest.mark.parametrize("name", SURFACE["flags"])
def test_a_command_has_its_flags_and_their_choices(name):
    now = flags_of(name)
    for flag, choices in SURFACE["flags"][name].items():
        assert flag in now
        assert not now[flag] or set(choices) <= set(now[flag])


@pytest.mark.parametrize(
    ("name", "required"),
    [("Config", {"preset": "base", "train": ["shards"]}), ("Sweep", {"space": {"pretrain.lambda": [0, 1]}})],
)
def test_settings_keep_their_names_and_their_defaults_in_the_class(name, required):
    settings = getattr(eventcap, name)(**required)
    before = {key: value for key, value in SURFACE[name.lower()].items() if key != "format_version"}
    assert {key: attrgetter(key)(settings) for key in before} == before


def test_every_setting_can_be_given_by_its_dotted_name(tmp_path):
    before = SURFACE["config"] | {"train": [str(tmp_path)]}
    del before["format_version"]
    config = eventcap.load_config(settings={key.removesuffix("_"): value for key, value in before.items()})
    assert {key: attrgetter(key)(config) for key in before} == before


def test_a_report_has_its_attributes_and_keys(released_folder):
    report = scored()
    assert [name for name in SURFACE["report_attributes"] if not hasattr(report, name)] == []
    assert set(SURFACE["report_keys"]) <= keys_in(report.to_json())


@pytest.mark.parametrize("path", SURFACE["inspect_keys"])
def test_inspect_gives_its_keys(path, released_folder):
    assert set(SURFACE["inspect_keys"][path]) <= keys_in(eventcap.inspect(path))


@pytest.fixture(scope="module")
def release():
    return "313ae75"
