"""What `prepare --videos` stores of a video file: each event's pictures, and where the describer cuts."""

import io
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from PIL.Image import Image

from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError
from eventcap.core.types import AnyPath, FeatureSpace, Video
from eventcap.datasets.frames import Features
from eventcap.datasets.ids import loose_id, match_ids, refuse_other_folders
from eventcap.datasets.shards.samples import Cuts, Footage, Reference, pictured_events
from eventcap.datasets.speech.features import NO_FEATURES, blank_rows
from eventcap.models.describer.model import Describer
from eventcap.models.describer.scenes import DEFAULT_ENCODER, Scene
from eventcap.models.protocol import VideoInput
from eventcap.video.backbone import Extractor
from eventcap.video.files import find_videos
from eventcap.video.io import SampledVideo

_PICTURES_AN_EVENT, _LONGEST_SIDE = 1, 512  # as many and as large as an adapted describer sees
_JPEG_QUALITY = 92
_DETAILS = [round(2 ** (step / 2), 2) for step in range(-6, 7)]  # those that `adapt` chooses from


class VideoReader:
    """Reads video files for `Assembler`, as `FeatureReader` reads feature files. It gives no features."""

    def __init__(self, paths: Sequence[Path], video_ids: Collection[str], backbone: AnyPath | None) -> None:
        self._files, self._label = find_videos(paths), ", ".join(map(str, paths))
        self._video_ids, self._keys = list(video_ids), match_ids(video_ids, self._files)
        refuse_other_folders({ours: self._files[theirs] for ours, theirs in self._keys.items()}, video_ids)
        self._describer = Describer(device=default_device(), backbone=str(backbone or DEFAULT_ENCODER))
        extraction = self._describer.feature_spaces[0].extraction
        assert extraction
        self._extractor = Extractor(extraction.backbone, extraction.frame_rate)

    def missing(self) -> dict[str, str]:
        return {name: self._label for name in self._video_ids if name not in self._keys}

    def namesake_of(self, video_id: str) -> str | None:
        return next((name for name in self._files if loose_id(name) == loose_id(video_id)), None)

    def respelled(self) -> dict[str, str]:
        return {ours: theirs for ours, theirs in self._keys.items() if ours != theirs}

    def feature_space(self, name: str | None) -> FeatureSpace:
        return NO_FEATURES

    def duration(self, video_id: str) -> float:
        video = self._sampled(video_id, [])
        list(video)  # going through a video measures it, and with no rows hardly a frame is decoded
        return video.duration

    def read(self, video_id: str, repairs: Counter[str]) -> Features:
        return blank_rows(1)

    def footage(self, references: list[Reference], with_cuts: bool) -> Footage:
        labelled = references[0].video
        features, duration = self._extractor.from_file(self._file(labelled.id))
        self._check_duration(labelled, duration)
        video = VideoInput(features, duration, pictures=partial(self._sampled, labelled.id))
        spans = [(0, duration) if labelled.clip else (e.start, e.end) for e in pictured_events(references)]
        shown = [Scene.given(span, video).typical_rows(_PICTURES_AN_EVENT) for span in spans]
        rows = sorted({row for own in shown for row in own})
        jpegs = dict(zip(rows, map(_jpeg, self._sampled(labelled.id, rows)), strict=True))
        return Footage(
            [[jpegs[row] for row in own] for own in shown],
            self._cuts(video) if with_cuts and not labelled.clip else {},
        )

    def _cuts(self, video: VideoInput) -> Cuts:
        scenes = self._describer.scenes(video)
        return {detail: [scene.seconds for scene in scenes.cut(detail)] for detail in _DETAILS}

    def _check_duration(self, labelled: Video, duration: float) -> None:
        if not labelled.clip and abs(labelled.duration - duration) > max(2, 0.1 * duration):
            raise EventcapError(
                f"The labels of {labelled.id} are for {labelled.duration:g} seconds, and "
                f"{self._file(labelled.id)} lasts {duration:.1f}. Give --videos the video that was labelled."
            )

    def _sampled(self, video_id: str, rows: Sequence[int]) -> SampledVideo:
        return SampledVideo(self._file(video_id), self._extractor.extraction.frame_rate, rows)

    def _file(self, video_id: str) -> Path:
        return self._files[self._keys[video_id]]


def _jpeg(picture: Image) -> bytes:
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(stream := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return stream.getvalue()
