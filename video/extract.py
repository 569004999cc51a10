"""`extract`: from video files to an HDF5 file of features."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from eventcap.core.console import say
from eventcap.core.errors import EventcapError
from eventcap.core.outputs import check_file
from eventcap.core.types import AnyPath, as_paths
from eventcap.datasets.features.spaces import space_name
from eventcap.datasets.features.write import adding_to, is_extracted
from eventcap.video.backbone import Extractor
from eventcap.video.files import OnProgress, each_readable, find_videos, fingerprint

_MAX_FRAME_RATE = 120


def extract(
    videos: AnyPath | Sequence[AnyPath],
    *,
    out: AnyPath,
    backbone: AnyPath = "google/siglip-base-patch16-224",
    frame_rate: float = 2.0,
    batch_size: int = 32,
    overwrite: bool = False,
) -> Path:
    """Add the features of video files, or of all those in folders, to the HDF5 file `out`, and return it.

    Videos that are there already are skipped, so the same call resumes. Unreadable ones draw a warning.
    `backbone` is an image model's name on the Hugging Face hub, its folder, or "builtin".
    """
    out = Path(out)
    if not 0 < frame_rate <= _MAX_FRAME_RATE:
        raise EventcapError(f"--frame-rate must be above 0 and at most {_MAX_FRAME_RATE}, not {frame_rate}.")
    if batch_size < 1:
        raise EventcapError(f"--batch-size must be at least 1, not {batch_size}.")
    files = find_videos(as_paths(videos))
    check_file(out, is_extracted, inputs=files.values(), overwrite=overwrite)
    extractor = Extractor(str(backbone), frame_rate, batch_size)

    with adding_to(out, extractor.extraction, overwrite) as writer:
        _check_nesting({*files, *writer.fingerprints})

        def add_if_new(video_id: str, on_progress: OnProgress) -> bool:
            identity = fingerprint(files[video_id])
            if writer.fingerprints.get(video_id) == identity:
                return False
            if video_id in writer.fingerprints:
                say(f"{files[video_id]} is not the file that {video_id} came from before, and replaces it.")
            writer.add(video_id, *extractor.from_file(files[video_id], on_progress), identity)
            return True

        added = sum(new for _, new in each_readable(files, "extract", add_if_new))
    say(
        f"Extracted {added:,} videos. {out} now holds {len(writer.fingerprints):,}, "
        f"in the feature space '{space_name(extractor.extraction)}'."
    )
    return out


def _check_nesting(ids: Iterable[str]) -> None:
    """In HDF5 a name is a data set or a group, never both."""
    ids = set(ids)
    for video_id in sorted(ids):
        if clashes := ids.intersection(map(str, PurePosixPath(video_id).parents)):
            raise EventcapError(f"{min(clashes)} is both a video and the folder of {video_id}. Rename one.")
