"""A class's default is the value of `base`, and the other presets hold only their differences from it."""

import pytest
import yaml
from helpers import ROOT

import eventcap
from eventcap.core.settings import flatten


@pytest.mark.parametrize("preset", ["tiny", "small", "base", "paper"])
def test_a_preset_lists_exactly_its_differences_from_the_defaults(preset):
    config = eventcap.load_config(train="any", preset=preset)
    defaults = flatten(type(config)(preset=preset, train=config.train).model_dump())
    differing = {name for name, value in flatten(config.model_dump()).items() if value != defaults[name]}
    listed = yaml.safe_load((ROOT / f"launch/presets/{preset}.yaml").read_text())
    listed.pop("fit_to_data", None)
    assert differing == set(flatten(listed)) and bool(differing) == (preset != "base")
