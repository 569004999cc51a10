"""Parts of one output: who does what, resuming, joining, and keeping other settings out."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eventcap
from eventcap.core.distributed.journal import Journal, read_journal
from eventcap.core.distributed.parts import Part, find_part, require_all_parts, working_on
from eventcap.core.errors import EventcapError
from eventcap.core.outputs import publish
from eventcap.core.refusals import accepting
from eventcap.datasets.annotations.read import read_annotations


def run(out, part, model="a", finish=True, **options):
    """A command whose part appends its own name to its journal, once."""

    def join(folders):
        text = " ".join(record for folder in folders for record, _ in read_journal(folder))
        publish(out, text.encode(), Path.exists)

    with working_on(out, part, {"model": model}, **options) as work:
        with Journal(work.folder) as journal:
            if not journal.records:
                journal.append(f"{model}{part.number}")
        return finish and work.finish(join)


@settings(derandomize=True, max_examples=30)
@given(st.integers(1, 9), st.integers(0, 40), st.text())
def test_the_parts_cover_everything_once(count, total, video_id):
    parts = [Part(number, count) for number in range(1, count + 1)]
    assert [item for part in parts for item in part.share(total)] == list(range(total))
    assert sum(part.owns(video_id) for part in parts) == 1


def test_ranks_share_out_the_part_of_their_job(monkeypatch):
    assert (find_part("1/1"), find_part("2/3")) == (Part(1, 1), Part(2, 3))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [find_part(flag) for flag in (None, "1/1", "2/3")] == [Part(1, 1), Part(2, 2), Part(4, 6)]


@pytest.mark.parametrize(
    ("rank", "terminal", "in_tasks_group", "expected"),
    [
        (0, "/dev/pts/1", False, Part()),
        (0, "/dev/pts/1", True, Part(1, 4)),
        (0, None, False, Part(1, 4)),
        (1, None, True, Part(2, 4)),
    ],
    ids=["typed in the shell", "run by srun --pty", "by an srun in the shell", "another task"],
)
def test_a_command_in_the_shell_of_srun_pty_does_everything(
    monkeypatch, rank, terminal, in_tasks_group, expected
):
    variables = {"STEP_NUM_TASKS": 4, "STEP_TASKS_PER_NODE": 4, "PROCID": rank, "PTY_PORT": 34327}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr("psutil.Process.name", lambda _: "slurmstepd")
    monkeypatch.setattr("psutil.Process.terminal", lambda _: terminal)
    monkeypatch.setattr("os.getpgid", lambda _: os.getpgrp() + (not in_tasks_group))
    assert find_part("1/1") == expected


@pytest.mark.parametrize("flag", ["0/3", "4/3", "2", "1/0", "a/b", ""])
def test_a_bad_part_is_refused(flag):
    with pytest.raises(EventcapError, match="--part should be I/N"):
        find_part(flag)


def test_the_last_part_joins_and_until_then_the_missing_are_named(tmp_path):
    out = tmp_path / "out"
    assert not run(out, Part(3, 3))
    assert not run(out, Part(1, 3), finish=False)
    with pytest.raises(EventcapError, match="lacks parts 1/3, 2/3"):
        require_all_parts(out)
    assert not run(out, Part(2, 3))
    assert run(out, Part(1, 3))
    assert out.read_text() == "a1 a2 a3"
    assert list(tmp_path.glob("[!.]*")) == [out]


@pytest.mark.parametrize("damage", [Path.unlink, lambda journal: journal.write_bytes(bytes(30))])
def test_a_finished_part_whose_work_is_lost_is_not_left_out(tmp_path, damage):
    out = tmp_path / "out"
    run(out, Part(1, 2))
    damage(tmp_path / "out.parts/part-1/journal")
    with pytest.raises(EventcapError, match="part-1 is missing or damaged"):
        run(out, Part(2, 2))
    assert run(out, Part(1, 2)) and out.read_text() == "a1 a2"


def test_unfinished_references_and_speech_name_their_missing_parts(tmp_path):
    run(out := tmp_path / "out", Part(1, 2))
    for use in (read_annotations, lambda path: eventcap.prepare(speech=path, out=tmp_path / "shards")):
        with pytest.raises(EventcapError, match="lacks part 2/2"):
            use(out)


def test_an_earlier_file_does_not_pass_for_the_one_whose_parts_are_missing(tmp_path, capsys):
    run(out := tmp_path / "out", Part())
    run(out, Part(1, 2), model="b")
    with pytest.raises(EventcapError, match=r"lacks part 2/2.*--accept unfinished-parts"):
        require_all_parts(out)
    with accepting(["unfinished-parts"]):
        require_all_parts(out)
    assert "is the earlier one" in capsys.readouterr().err


def test_running_a_part_of_a_complete_output_again_blocks_nothing(tmp_path, capsys):
    for number in (1, 2, 2):
        run(out := tmp_path / "out", Part(number, 2))
    assert "was complete already" in capsys.readouterr().err
    require_all_parts(out)
    assert not run(out, Part(1, 2), model="b")
    with pytest.raises(EventcapError, match="lacks part 2/2"):
        require_all_parts(out)


def test_a_part_that_had_nothing_to_do_does_not_block_a_lone_process(tmp_path):
    with working_on(out := tmp_path / "out", Part(2, 2), {"model": "a"}) as work:
        assert not work.finish(pytest.fail)
    assert run(out, Part(), keep_partial_work=True)


def test_work_with_other_settings_is_never_mixed_in(tmp_path):
    out = tmp_path / "out"
    run(out, Part(1, 2))
    with pytest.raises(EventcapError, match="differs in: model"):
        run(out, Part(2, 2), model="b")
    with pytest.raises(EventcapError, match="differs in: parts"):
        run(out, Part(1, 1))
    assert not run(out, Part(2, 2), model="b", overwrite=True)
    assert run(out, Part(1, 2), model="b", overwrite=True)
    assert out.read_text() == "b1 b2"


def test_a_setting_that_a_plan_of_version_1_lacks_is_not_compared(tmp_path):
    run(out := tmp_path / "out", Part(1, 2))
    (tmp_path / "out.parts/plan.json").write_text('{"format_version": 1, "parts": 2}')
    assert run(out, Part(2, 2)) and out.read_text() == "a1 a2"


def test_a_lone_process_starts_again_with_other_settings(tmp_path):
    run(tmp_path / "out", Part(), finish=False)
    with pytest.raises(EventcapError, match="differs in: model"):
        run(tmp_path / "out", Part(), model="b", keep_partial_work=True)
    assert run(tmp_path / "out", Part(), model="b")
    assert (tmp_path / "out").read_text() == "b1"


def test_a_part_is_done_only_for_the_videos_that_it_was_given(tmp_path):
    run(tmp_path / "out", Part(1, 2), inputs="few")
    assert not run(tmp_path / "out", Part(2, 2), inputs="more")
    assert run(tmp_path / "out", Part(1, 2), inputs="more")


def test_a_running_part_is_neither_run_twice_nor_overwritten(tmp_path):
    with working_on(tmp_path / "out", Part(1, 2), {"model": "a"}):
        with pytest.raises(EventcapError, match="Another job is writing to part 1/2"):
            run(tmp_path / "out", Part(1, 2))
        with pytest.raises(EventcapError, match="differs in: model"):
            run(tmp_path / "out", Part(2, 2), model="b", overwrite=True)


def test_a_journal_cut_anywhere_keeps_its_whole_records_and_goes_on(tmp_path):
    with Journal(tmp_path) as journal:
        journal.append("first", b"12")
        first = (tmp_path / "journal").stat().st_size
        journal.append("second", b"345")
    whole = (tmp_path / "journal").read_bytes()
    for cut in range(first, len(whole)):
        (tmp_path / "journal").write_bytes(whole[:cut] + bytes(cut % 2 * 64))
        with Journal(tmp_path) as journal:
            journal.append("third")
        assert list(read_journal(tmp_path)) == [("first", b"12"), ("third", b"")]
