"""The commands that start from raw video."""

from pathlib import Path
from typing import Annotated, Literal

import tyro

import eventcap

_Videos = Annotated[list[Path], tyro.conf.arg(metavar="VIDEO...")]
Switch = Literal["on", "off"]


def switched(flag: Switch | None) -> bool | None:
    return None if flag is None else flag == "on"


def extract(
    videos: _Videos,
    /,
    *,
    out: Path,
    backbone: str = "google/siglip-base-patch16-224",
    frame_rate: float = 2.0,
    batch_size: int = 32,
    overwrite: bool = False,
) -> None:
    """Turn video files into features, with a pretrained image model.

    Args:
        videos: Files, or folders of mp4, mkv, webm, avi, mov and gif files.
        out: The HDF5 file. Videos that it holds already are skipped, so the same command resumes.
        backbone: An image model's name on the Hugging Face hub, its folder, or builtin, which has no weights.
        frame_rate: Rows of features for each second of video.
        batch_size: Frames that go through the backbone together.
        overwrite: Replace a file at --out that is another tool's, or holds another backbone's features.
    """
    eventcap.extract(
        videos, out=out, backbone=backbone, frame_rate=frame_rate, batch_size=batch_size, overwrite=overwrite
    )


def caption(
    model: Path,
    videos: _Videos,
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
