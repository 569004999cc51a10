"""The manual is true: its recipes run, its other commands parse, and what it names exists."""

import contextlib
import csv
import functools
import itertools
import json
import re
import shlex
from pathlib import Path
from typing import get_args

import h5py
import numpy as np
import pytest
import yaml
from describer_cases import save_describer
from helpers import ROOT, entry, random_features, write_hdf5, write_json
from video_cases import save_backbone, write_video

import eventcap
from eventcap.core.refusals import Case
from eventcap.launch.cli import COMMANDS, main

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXT = {name: path.read_text() for name, path in PAGES.items()}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PROSE = {name: BLOCK.sub("", text) for name, text in TEXT.items()}
OTHER_PROGRAMS = ("make", "source", "python", "pip", "apt", "mlflow", "srun")
STAGES = ("pretrain", "finetune", "weakly", "concepts")
QUICK = {f"{stage}.{name}": 2 for stage in STAGES for name in ("steps", "batch_size")}
QUICK |= {"finetune.meteor": False, "weakly.meteor": False}

every_page = pytest.mark.parametrize("page", PAGES)


def commands(script):
    """The arguments of each eventcap command in a shell block, without any launcher and without --submit."""
    for line in script.replace("\\\n", " ").splitlines():
        words = [word for word in shlex.split(line, comments=True) if word != "--submit"]
        if "eventcap" in words:
            yield words[words.index("eventcap") + 1 :]
        elif words[0] == "deepspeed":
            [launched] = [word for word in words if word.endswith(".py")]
            assert (ROOT / launched).is_file()
            yield [Path(launched).stem, *words[words.index(launched) + 1 :]]
        else:
            assert words[0] in OTHER_PROGRAMS, line


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def tables(text):
    """Each table as its rows of cells, the header first."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = (
            [cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()
        )
        yield [header, *rows]


# Running the recipes


def recipes(page):
    """The blocks to run: the README's, and those that open a page or share a section with Python."""
    opening, *sections = re.split(r"^## ", TEXT[page], flags=re.MULTILINE)
    chosen = [section for section in sections if page == "README" or "```python" in section]
    return BLOCK.findall("".join([opening, *chosen]))


def quickened(arguments):
    """The command with two steps of two rows, no METEOR, and `tiny` in place of the default preset."""
    if arguments[0] == "evaluate":
        return [*arguments, "--no-meteor"]
    if arguments[0] not in (*STAGES, "train"):
        return arguments
    preset = [] if {"--preset", "--init", "--config"} & {*arguments} else ["--preset", "tiny"]
    # A setting of pretraining would make `train` pretrain where the recipe does not.
    stage = "finetune" if arguments[0] == "train" else arguments[0]
    settings = [f"{name}={value}" for name, value in QUICK.items() if name.startswith(stage)]
    return [*arguments, *preset, "--set", *settings]


def follow(page):
    """Do what the page says, in the current folder."""
    for language, block in recipes(page):
        if language == "sh":
            for arguments in commands(block):
                main(quickened(arguments))
                if "--out" in arguments and arguments[0] != "slurm":
                    assert Path(arguments[arguments.index("--out") + 1]).exists(), arguments
        elif language == "python":
            exec(compile(block, f"a block of {page}.md", "exec"), {})
        elif language == "yaml":  # its first line is a comment with its name
            Path(block.split()[1]).write_text(block)
        elif language == "csv":
            Path("train.csv").write_text(block)


def write_inputs(folder):
    """Everything that the recipes expect their reader to have."""
    # A folder goes before a hub model of its name, so these toys stand in for the default models.
    save_describer(folder / "HuggingFaceTB/SmolVLM2-500M-Video-Instruct")
    save_backbone(folder / "google/siglip-base-patch16-224")
    [table] = [block for language, block in BLOCK.findall(TEXT["README"]) if language == "csv"]
    labelled = sorted({row["video"] for row in csv.DictReader(table.splitlines())})
    rng = np.random.default_rng(0)
    for name in [*(f"videos/{video}" for video in [*labelled, "park", "shed"]), "holiday"]:
        scenes = [np.full((32, 32, 3), colour, np.uint8) for colour in rng.integers(256, size=(3, 3))]
        write_video(folder / f"{name}.mp4", np.repeat(scenes, 12, axis=0), rate=1)
    (folder / "val.csv").write_text("video,start,end,caption\npark,0,12,A man runs.\nshed,12,24,She saws.\n")
    write_json(folder / "corrected.json", {video: entry(36) for video in labelled})
    untimed = {"sentences": [f"A man {verb} a tree." for verb in ("plants", "waters", "climbs")]}
    write_json(folder / "untimed.json", dict.fromkeys(labelled, untimed))
    for name in ("val_1.json", "val_2.json"):
        write_json(folder / name, {"v_abc": entry()})
    write_hdf5(folder / "c3d.h5", random_features(["v_abc"]))


@pytest.fixture(scope="module")
def after_readme(tmp_path_factory):
    """The folder of a reader who has followed the README, as the other pages assume."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("reader")):
        write_inputs(folder)
        follow("README")
        with h5py.File("features.h5") as features:
            np.save("holiday.npy", features["park"])
    return folder


def test_the_readme_captions_a_video_and_trains_on_its_table(after_readme):
    assert [*json.loads((after_readme / "captions/captions.json").read_text())["results"]] == ["holiday"]
    assert {*eventcap.predict(after_readme / "runs/first", after_readme / "shards/val")} == {"park", "shed"}


@pytest.mark.parametrize("page", [page for page in PAGES if page != "README" and recipes(page)])
def test_a_page_s_recipes_run(after_readme, page, monkeypatch):
    load_config = eventcap.load_config

    def quick_config(*, settings=None, **others):
        return load_config(settings=(settings or {}) | QUICK, **others)

    monkeypatch.setattr(eventcap, "load_config", quick_config)
    monkeypatch.setattr(eventcap, "evaluate", functools.partial(eventcap.evaluate, meteor=False))
    monkeypatch.chdir(after_readme)
    follow(page)


# The rest of the text


@every_page
def test_every_command_parses(page, monkeypatch):
    parsed = []
    for name, command in list(COMMANDS.items()):
        if name != "slurm":  # which only prints its script, once it has parsed the job's command
            monkeypatch.setitem(COMMANDS, name, functools.wraps(command)(lambda *_, **__: parsed.append(1)))
    scripts = [block for language, block in BLOCK.findall(TEXT[page]) if language == "sh"]
    shown = [arguments for script in scripts for arguments in commands(script)]
    for arguments in shown:
        main(arguments)
    assert len(parsed) == sum(arguments[0] != "slurm" for arguments in shown)


def test_every_command_and_flag_in_the_text_exists(capsys):
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
    flag = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
    flags = {*flag.findall(capsys.readouterr().out)}
    for page, text in PROSE.items():
        for span in code_spans(text):
            program, *words = span.split()
            if program == "eventcap" and words:
                assert words[0] in {*COMMANDS, "COMMAND"}, (page, span)
            if program == "python" and words[0].endswith(".py"):
                script = (ROOT / words[0]).read_text().replace("_", "-")
                assert all(name.removeprefix("--") in script for name in flag.findall(span)), (page, span)
            elif program not in OTHER_PROGRAMS:
                assert {*flag.findall(span)} <= flags, (page, span)


@pytest.fixture(scope="module")
def default(toy):
    """Look up a setting of `base` by its dotted name."""
    settings = eventcap.load_config(train=toy / "train").model_dump(by_alias=True)
    return lambda name: functools.reduce(dict.__getitem__, name.split("."), settings)


@every_page
def test_every_setting_exists_and_has_the_default_that_its_table_gives(page, default):
    sections = "|".join([*STAGES, "model", "language", "adapt"])
    for name in re.findall(rf"(?<![\w./-])(?:{sections})\.[a-z_.]*[a-z](?![\w(])", TEXT[page]):
        if not name.endswith(".sbatch"):
            default(name)
    for header, *rows in tables(PROSE[page]):
        if not header[0].startswith(("Under `", "Setting")):
            continue
        prefixes = code_spans(header[0]) or [""]
        for row in rows:
            names = code_spans(row[0])
            found, *_ = [[default(prefix + name) for name in names] for prefix in prefixes]
            stated = row[header.index("Default")].split(", ") if "Default" in header else []
            for name, value, text in zip(names, found, itertools.cycle(stated), strict=False):
                if re.fullmatch(r"[\d.,e-]+|true|false|`\w+`", text):  # and not words, such as "By stage"
                    text = text.strip("`").replace(",", "")
                    assert value == (float(text) if text[0].isdigit() else yaml.safe_load(text)), name


def test_the_example_of_a_sweep_loads(tmp_path):
    [block] = [block for language, block in BLOCK.findall(TEXT["clusters"]) if language == "yaml"]
    (tmp_path / "sweep.yaml").write_text(block)
    assert {*eventcap.load_sweep(tmp_path / "sweep.yaml").space} == {*yaml.safe_load(block)["space"]}


def test_the_table_of_cases_has_each_case_once():
    [rows] = [rows for header, *rows in tables(PROSE["settings"]) if header[0] == "Case"]
    assert sorted(case for row in rows for case in code_spans(row[0])) == sorted(get_args(Case))


def anchors(path):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_every_link_source_file_and_public_name_exists(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", PROSE[page]):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    for file in re.findall(r"[` ](\w+/[\w/]+\.(?:py|yaml))\b", PROSE[page]):
        assert (ROOT / file).is_file(), file
    for name in re.findall(r"`eventcap\.(\w\w+)", PROSE[page]):
        assert hasattr(eventcap, name), name


def test_the_readme_links_every_page_and_every_picture_is_shown():
    assert [page for page in PAGES if f"(docs/{page}.md)" not in TEXT["README"]] == ["README"]
    for picture in (ROOT / "docs").glob("*.png"):
        assert any(f"{picture.name})" in text for text in TEXT.values()), picture
