"""Giving each video that `prepare` writes its transcript, and checking that the two belong together."""

from collections import Counter
from collections.abc import Sequence

from eventcap.core.console import say
from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.datasets.ids import match_ids
from eventcap.datasets.speech.phrases import Speech
from eventcap.datasets.speech.read import Transcripts

_ROUNDING = 2.0  # seconds by which a transcript's clock may differ from its video's


class VideoSpeech:
    """The transcripts of some videos, under the ids that the annotations use. A video may have none."""

    def __init__(self, transcripts: Transcripts, video_ids: Sequence[str], required: bool) -> None:
        """`required` means that the user named the transcripts, so that it is a mistake if none fits."""
        transcripts.name_after(video_ids)
        self._transcripts, self._keys = transcripts, match_ids(video_ids, transcripts.ids)
        self.transcriber = transcripts.transcriber
        if required and not self._keys:
            held = f"those of {name_some(transcripts.ids, 3)}" if transcripts.ids else "none"
            raise EventcapError(
                f"--speech has no transcript of {name_some(video_ids, 3)}: it has {held}. "
                "Name each transcript after its video, or run `eventcap extract --speech`."
            )
        if self._keys and (silent := [name for name in video_ids if name not in self._keys]):
            share = f"{len(silent):,} of {counted(len(video_ids), 'video')}"
            say(f"There is no transcript for {share}: {name_some(silent)}.")

    def has(self, video_id: str) -> bool:
        return video_id in self._keys

    def of(self, video_id: str) -> Speech:
        return self._transcripts.read(self._keys[video_id]) if self.has(video_id) else ()


def within(speech: Speech, video_id: str, duration: float, repairs: Counter[str]) -> Speech:
    """The phrases that start before the video ends. If most do not, the transcript is not this video's."""
    kept = [phrase for phrase in speech if phrase.start < duration]
    if 2 * sum(phrase.start > duration + _ROUNDING for phrase in speech) > max(len(speech), 2):
        raise EventcapError(
            f"The speech of video {video_id} runs to {speech[-1].end:g} s, far past its {duration:g} s. "
            "Give --speech its times in seconds, from the start of this video."
        )
    repairs["phrases_past_end"] += len(speech) - len(kept)
    repairs["videos_with_speech"] += bool(kept)
    return kept
