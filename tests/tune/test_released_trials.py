"""A sweep that the first release began may hold scores that today's do not compare with."""

import json

import pytest
from promises import released


@pytest.mark.parametrize(("newer_trials", "warns"), [(0, False), (1, True)])
def test_a_ranking_of_trials_from_two_releases_draws_a_warning(
    tmp_path, monkeypatch, capsys, newer_trials, warns
):
    released.unpack(released.RELEASES[0], tmp_path)
    monkeypatch.chdir(tmp_path)
    for file in sorted(tmp_path.glob("sweep/trials/*/finetune/run.json"))[:newer_trials]:
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    said = released.command(f"{released.SWEEP} {released.SWEPT_VALUES} --out sweep") + capsys.readouterr().err
    assert ("An earlier release validated" in said) == warns
