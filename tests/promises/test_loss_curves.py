"""From each release's configs and models, every stage repeats the recorded losses, step by step.

`python tests/promises/record_release.py curves` records them again.
"""

import pytest
from released import CURVES, RELEASES, command, oldest_release_only, strays_from_curve

pytestmark = pytest.mark.usefixtures("released_folder")


# Every release has the same settings and losses under `paper`, so the oldest one stands for all.
CASES = [
    (release, name)
    for release in RELEASES
    for name in CURVES
    if release == RELEASES[0] or not name.endswith(", paper")
]


@pytest.mark.parametrize(("release", "name"), CASES, indirect=["release"])
def test_the_losses_are_those_of_the_release(release, name, tmp_path):
    command(f"{CURVES[name]} --out {tmp_path / 'run'}")
    assert strays_from_curve(tmp_path / "run", release, name) == {}


@oldest_release_only
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("pretrain, default", "pretrain.weight_decay=0"),  # from 0.01
        ("finetune, paper", "finetune.label_smoothing=0.101"),  # from 0.1
        ("weakly, default", "weakly.learning_rate=0.0101"),  # from 0.01
    ],
)
def test_the_tolerance_lets_no_small_change_through(release, name, change, tmp_path):
    command(f"{CURVES[name]} --set {change} --out {tmp_path / 'run'}")
    assert strays_from_curve(tmp_path / "run", release, name)
