import json
import sys

import pytest
from pycocoevalcap.meteor.meteor import Meteor as OfficialMeteor

from eventcap.evaluation.metrics.java import java_available
from eventcap.evaluation.metrics.meteor import Meteor


@pytest.fixture(scope="session")
def java():
    if not java_available():
        pytest.skip("Java is not installed")


@pytest.fixture(scope="session")
def running_meteor(java):
    meteor = Meteor()
    meteor.start()
    yield meteor
    meteor.close()


@pytest.fixture
def meteor(running_meteor, monkeypatch):
    """Lends one METEOR process to every evaluator, as each takes seconds to start."""

    class Lent:
        start, aligning = staticmethod(running_meteor.start), staticmethod(running_meteor.aligning)

        def close(self):
            pass

    monkeypatch.setattr("eventcap.evaluation.scorer.Meteor", Lent)
    return running_meteor


@pytest.fixture(scope="session")
def official_meteor(running_meteor):
    return OfficialMeteor()


@pytest.fixture
def no_java(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def fake_java(tmp_path, no_java):
    def install(code):
        (tmp_path / "java").write_text(f"#!{sys.executable}\nimport os, sys, time\n{code}\n")
        (tmp_path / "java").chmod(0o755)

    return install


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    return write
