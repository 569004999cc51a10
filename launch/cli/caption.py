"""`eventcap caption`."""

from pathlib import Path
from typing import Annotated

import tyro

import eventcap
from eventcap.launch.cli.data import AcceptFlag, PrecisionFlag
from eventcap.launch.cli.extract import LanguageFlag
from eventcap.launch.cli.models import Switch, switched


def caption(
    inputs: Annotated[list[str], tyro.conf.arg(metavar="[MODEL] VIDEO...")],
    /,
    *,
    out: Path,
    describer: str | None = None,
    detail: float | None = None,
    speech: bool = False,
    transcriber: str | None = None,
    spoken_language: LanguageFlag = None,
    references: tuple[Path, ...] = (),
    split: str | None = None,
    layout: Path | None = None,
    span: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="START END")] = None,
    clip: bool = False,
    duration: float | None = None,
    backbone: str | None = None,
    beam_size: int | None = None,
    windows: Switch | None = None,
    min_confidence: float = 0.0,
    precision: PrecisionFlag = "auto",
    part: Annotated[str, tyro.conf.arg(metavar="I/N")] = "1/1",
    ignore_feature_space: bool = False,
    overwrite: bool = False,
    accept: AcceptFlag = (),
) -> None:
    """Caption videos, with or without a trained model, into JSON, subtitles, chapters and a report.

    Args:
        inputs: Video files or folders of them. A trained model may come first: its folder, its run folder,
            or an address such as models:/NAME@champion. It also reads feature files (.h5, .hdf5 or .npy).
        out: The folder to write to. Videos that it holds already are skipped, so the same command resumes.
        describer: Without a model, the vision-language model that describes the events: a name on
            huggingface.co, or a folder. The default is SmolVLM2-500M, a 2 GB download.
        detail: Without a model, how finely to cut: 2 gives more and shorter events than 1, and 0.5 fewer.
        speech: Without a model, transcribe the sound, and tell the describer what is said. A model that
            was trained with speech needs no flag.
        transcriber: A Whisper model's name or folder. By default, the one that transcribed the model's
            training videos, or else openai/whisper-base.
        references: Annotation files, whose events the report shows beside the model's.
        split: The split to take from references that have several.
        layout: A YAML file that says where the ids, times and captions are in --references. See docs/data.md.
        span: Describe these seconds of each video, instead of detecting events.
        clip: The videos are trimmed: describe each as one event.
        duration: The seconds that each video of a feature file lasts, where the file does not say.
        backbone: A copy of the model's backbone, if it is no longer where the model was trained with it.
        beam_size: The width of the beam search. 1 is greedy.
        windows: Whether a long video goes through overlapping windows. The default is as in training.
        min_confidence: Drop detected events whose confidence is below this, from 0 to 1.
        precision: Of the models. auto is bf16 where the hardware has it and it is faster.
        part: Do only part I of N, such as 2/8, as a task of a job array. All parts take the same --out.
        ignore_feature_space: Accept features of the right width whose feature space has another name.
        overwrite: Replace edited files in --out, and those of other tools. captions.json is copied first.
    """
    from eventcap.inference.inputs import split_model  # late, since --help needs no video library

    model, videos = split_model(inputs)
    eventcap.caption(
        model,
        videos,
        out=out,
        describer=describer,
        detail=detail,
        speech=speech,
        transcriber=transcriber,
        spoken_language=spoken_language,
        references=references,
        split=split,
        layout=layout,
        span=span,
        clip=clip,
        duration=duration,
        backbone=backbone,
        beam_size=beam_size,
        windows=switched(windows),
        min_confidence=min_confidence,
        precision=precision,
        part=part,
        ignore_feature_space=ignore_feature_space,
        overwrite=overwrite,
        accept=accept,
    )
