"""`eventcap extract`."""

import os
from pathlib import Path
from typing import Annotated

import tyro

import eventcap
from eventcap.launch.cli.data import AcceptFlag, PartFlag, PrecisionFlag

LanguageFlag = Annotated[
    str | None,
    tyro.conf.arg(
        metavar="CODE",
        help="The language that is spoken, such as de. By default Whisper detects it. It implies --speech.",
    ),
]


def extract(
    videos: Annotated[list[str], tyro.conf.arg(metavar="VIDEO...")],
    /,
    *,
    out: Path,
    backbone: str = "google/siglip-base-patch16-224",
    frame_rate: float = 2.0,
    batch_size: int = 32,
    precision: PrecisionFlag = "auto",
    speech: bool = False,
    transcriber: str | None = None,
    spoken_language: LanguageFlag = None,
    part: PartFlag = "1/1",
    overwrite: bool = False,
    accept: AcceptFlag = (),
) -> None:
    """Turn video files into features, with a pretrained image model.

    Args:
        videos: Files or folders of mp4, mkv, webm, avi, mov and gif, a .txt file that lists paths, or
            WebDataset tars by path, URL or brace pattern, such as 'videos/{00000..00099}.tar'.
        out: The HDF5 file. Videos that it holds already are skipped, so the same command resumes.
        backbone: An image model's name on the Hugging Face hub, its folder, or builtin, which has no weights.
        frame_rate: Rows of features for each second of video.
        batch_size: Frames that go through the backbone together. A CPU takes at most 8.
        precision: Of the backbone and Whisper. auto is bf16 where the hardware has it and it is faster.
        speech: Also transcribe each video's sound, with Whisper.
        transcriber: Another Whisper model than openai/whisper-base, by name or folder. It implies --speech.
        overwrite: Replace a file at --out that is another tool's, or holds another backbone's features.
    """
    # torch's idle threads would spin on the cores that the decoder needs. torch reads this as it is imported.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    eventcap.extract(
        videos,
        out=out,
        backbone=backbone,
        frame_rate=frame_rate,
        batch_size=batch_size,
        precision=precision,
        speech=speech,
        transcriber=transcriber,
        spoken_language=spoken_language,
        part=part,
        overwrite=overwrite,
        accept=accept,
    )
