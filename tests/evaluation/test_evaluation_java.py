"""Whatever Java does, the answer is a score or an error."""

import os
import shutil
import signal
import time
from contextlib import closing

import psutil
import pytest
from evaluation_cases import annotations, predictions

from eventcap.core.errors import EventcapError
from eventcap.evaluation.metrics.java import JavaProcess, jar
from eventcap.evaluation.metrics.meteor import Meteor
from eventcap.evaluation.metrics.tokenizer import tokenize
from eventcap.evaluation.scorer import Scorer

MORE_THAN_A_PIPE_HOLDS = ["a line of some length"] * 50_000
PAIR = ("a man", ("a dog",))


def ask(lines):
    with closing(JavaProcess("a test", [])) as java:
        return java.ask(lines)


def test_full_pipes_do_not_deadlock(fake_java):
    fake_java("for line in sys.stdin: print(line, end='', flush=True); sys.stderr.write(line)")
    assert ask(MORE_THAN_A_PIPE_HOLDS) == MORE_THAN_A_PIPE_HOLDS


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("sys.exit('OutOfMemoryError: heap\\n\\tat Meteor.main')", "It said: OutOfMemoryError: heap$"),
        ("print(input(), flush=True); os.kill(os.getpid(), 9)", "ended before it had answered"),
        ("time.sleep(60)", "gave no answer for 1 s"),
    ],
)
def test_a_dead_or_stuck_java_is_an_error(fake_java, monkeypatch, code, message):
    if "sleep" in code:
        monkeypatch.setattr("eventcap.evaluation.metrics.java._PATIENCE_SECONDS", 1)
    fake_java(code)
    with pytest.raises(EventcapError, match=message):
        ask(MORE_THAN_A_PIPE_HOLDS)


def test_a_broken_java_is_not_taken_for_no_java(fake_java):
    fake_java("sys.exit('no runtime')")
    with (
        Scorer([annotations(a=[(0, 9, "x")])]) as evaluator,
        pytest.raises(EventcapError, match="no runtime"),
    ):
        evaluator.score(predictions(a=[(0, 9, "x")]))


def test_meteor_starts_afresh_after_nonsense(fake_java):
    with closing(Meteor()) as meteor:
        fake_java("for line in sys.stdin: print('Error: specify SCORE or EVAL', flush=True)")
        with pytest.raises(EventcapError, match="other than statistics"), meteor.aligning([PAIR]) as wait:
            wait()
        fake_java("for line in sys.stdin: print(*range(23), flush=True)")
        with meteor.aligning([PAIR]) as wait:
            assert wait().statistics([PAIR]).tolist() == [list(range(23))]


def test_an_interrupt_does_not_wait_for_meteor(fake_java):
    fake_java("time.sleep(60)")
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt), Meteor().aligning([PAIR]):
        raise KeyboardInterrupt
    assert time.monotonic() - start < 30


def test_the_tokenizer_writes_nothing_beside_its_jar(java, tmp_path, monkeypatch):
    def copied_jar(folder, name):
        shutil.copy(jar(folder, name), tmp_path)
        os.utime(tmp_path, (0, 0))
        return str(tmp_path / name)

    monkeypatch.setattr("eventcap.evaluation.metrics.tokenizer.jar", copied_jar)
    monkeypatch.chdir(tmp_path)
    assert tokenize(["A man."], "ptb") == {"A man.": "a man"}
    assert tmp_path.stat().st_mtime == 0  # even a file made and then removed would change it


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_java_outlives_a_request_to_stop(number):
    """A terminal and Slurm signal all of a job's processes, and the job needs Java to finish its step."""
    tokenizer = [
        "-cp",
        jar("tokenizer", "stanford-corenlp-3.4.1.jar"),
        "edu.stanford.nlp.process.PTBTokenizer",
    ]
    with closing(JavaProcess("a test", [*tokenizer, "-preserveLines"])) as java:
        while psutil.Process(java._process.pid).num_threads() < 5:  # until it has set its signals up
            time.sleep(0.05)
        time.sleep(0.5)
        java._process.send_signal(number)
        time.sleep(0.2)
        assert java.ask(["a dog"], last=True) == ["a dog"]
