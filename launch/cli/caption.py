"""`eventcap caption`."""

from pathlib import Path
from typing import Annotated

import tyro

import eventcap
from eventcap.launch.cli.data import Videos
from eventcap.launch.cli.models import Switch, switched


def caption(
    model: Path,
    videos: Videos,
    /,
    *,
    out: Path,
    references: tuple[Path, ...] = (),
    split: str | None = None,
    span: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="START END")] = None,
    clip: bool = False,
    duration: float | None = None,
    backbone: str | None = None,
    beam_size: int | None = None,
    windows: Switch | None = None,
    ignore_feature_space: bool = False,
    overwrite: bool = False,
) -> None:
    """Caption videos, into JSON, WebVTT and SRT subtitles, and a report for the browser.

    Args:
        model: A fine-tuned model's folder, its run folder, or an address such as models:/NAME@champion.
        videos: Video files, folders of them, or feature files (.h5, .hdf5 or .npy).
        out: The folder to write to.
        references: Annotation files, whose events the report shows beside the model's.
        split: The split to take from references that have several.
        span: Describe these seconds of each video, instead of detecting events.
        clip: The videos are trimmed: describe each as one event.
        duration: The seconds that each video of a feature file lasts, where the file does not say.
        backbone: A copy of the model's backbone, if it is no longer where the model was trained with it.
        beam_size: The width of the beam search. 1 is greedy.
        windows: Whether a long video goes through overlapping windows. They are on, except under `paper`.
        ignore_feature_space: Accept features of the right width whose feature space has another name.
        overwrite: Replace subtitles and other files in --out that this command did not write.
    """
    eventcap.caption(
        model,
        videos,
        out=out,
        references=references,
        split=split,
        span=span,
        clip=clip,
        duration=duration,
        backbone=backbone,
        beam_size=beam_size,
        windows=switched(windows),
        ignore_feature_space=ignore_feature_space,
        overwrite=overwrite,
    )
