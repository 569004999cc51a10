"""The files that `caption` writes."""

import os
from pathlib import Path
from urllib.parse import quote

from eventcap.core.console import say, track, warn
from eventcap.core.errors import name_some
from eventcap.core.files import write_file
from eventcap.core.types import Predictions
from eventcap.evaluation.predictions import write_predictions
from eventcap.inference.report import Section, render_report
from eventcap.inference.subtitles import to_srt, to_vtt
from eventcap.inference.video_io import SampledVideo, encode_mp4, plays_in_browsers

CAPTIONS_FILE = "captions.json"
REPORT_FILE = "report.html"
_PREVIEWS = ".previews"  # hidden, so that they are never taken for videos to read
_PREVIEW_FRAME_RATE = 12


def write_outputs(sections: list[Section], files: dict[str, Path], model: str, out: Path) -> Predictions:
    """`files` has the video file of each section that did not come as features."""
    predictions = {section.id: list(section.events) for section in sections}
    if empty := [video_id for video_id, events in predictions.items() if not events]:
        warn(f"The model found no event in {len(empty):,} of {len(sections):,} videos: {name_some(empty)}.")
    write_predictions(predictions, out / CAPTIONS_FILE)
    addresses = {}
    for video_id, events in track(predictions.items(), "write", len(predictions)):
        stem = video_id.replace("../", "%2E%2E/")  # an HDF5 group may be called ".."
        write_file(out / f"{stem}.vtt", to_vtt(events).encode())
        write_file(out / f"{stem}.srt", to_srt(events).encode())
        if video_id in files:
            file = _playable(files[video_id], out / _PREVIEWS / f"{stem}.mp4")
            addresses[video_id] = quote(os.fsencode(os.path.relpath(file.resolve(), out.resolve())))
    write_file(out / REPORT_FILE, render_report(model, sections, addresses).encode(errors="replace"))
    say(
        f"Wrote {sum(map(len, predictions.values())):,} events of {len(predictions):,} videos to {out}. "
        f"Open {out / REPORT_FILE} in a browser."
    )
    return predictions


def _playable(video: Path, preview: Path) -> Path:
    """The video itself, or a small copy of it if browsers cannot play it."""
    if plays_in_browsers(video):
        return video
    write_file(preview, encode_mp4(SampledVideo(video, _PREVIEW_FRAME_RATE), _PREVIEW_FRAME_RATE))
    return preview
