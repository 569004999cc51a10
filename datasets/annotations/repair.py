"""Repairing the small faults that real annotations have, and refusing those that could be serious."""

from collections import Counter
from dataclasses import replace

from eventcap.core.errors import EventcapError
from eventcap.core.types import Event, Video

# How far an event may reach past an end of its video, and be cut: the larger of these two, but never more
# than the duration itself. Times that were rounded, or measured on another encoding, stay well within it.
_MOST_SECONDS_CUT = 2.0
_MOST_SHARE_CUT = 0.1  # of the duration
_CHECK_UNITS = "Both should be in seconds: correct them, or give the times' `unit` in a --layout"

# What each count in the summary stands for.
REPAIRS = {
    "events_past_end": "events ended past the duration, and were cut to it",
    "events_before_start": "events started before 0, and were cut to it",
    "events_without_length": "events had no length, and cover one frame",
    "videos_unsorted": "videos had their events out of order, and were sorted",
    "captions_with_line_break": "captions held a line break, which became a space",
    "captions_blank": "captions were blank, and are not trained on",
    "captions_non_ascii": "captions are not ASCII, and were kept as they are",
    "videos_untimed": "videos have captions without times, and train as clips",
    "videos_model_labelled": "videos are model-labelled: no person has corrected their captions",
    "durations_from_events": "videos had no duration, and were taken to end with their last event",
    "durations_unknown": "videos had no duration, so their times are shares of their length, from 0 to 1",
    "durations_from_speech": "videos had no duration, and were taken to end with their last spoken phrase",
    "videos_with_pictures": "videos have pictures of their events, for `adapt`",
    "videos_with_speech": "videos have speech",
    "videos_silent": "videos have a transcript without any speech",
    "videos_narrated": "videos have no annotations, so their spoken sentences train as captioned events",
    "videos_subtitles_unused": "videos have subtitles too, which their spoken sentences replace",
    "videos_captions_spoken": "videos have captions that mostly repeat their speech",
    "videos_without_features": "videos have speech and no features, so their frames are blank",
    "phrases_past_end": "spoken phrases started after the end of their video, and were left out",
    "streams_aligned": "videos had streams of unequal length, which were stretched to the longest",
}


def repair(video: Video, counts: Counter[str]) -> Video:
    """Return the video with its events inside it and in order, and add what that took to `counts`."""
    if video.duration <= 0:
        raise EventcapError(f"video {video.id} has a duration of {video.duration:g} s; it must be above 0")
    events = [_repair_event(event, video, counts) for event in video.events]
    in_order = sorted(events, key=lambda event: event.start)
    counts["videos_unsorted"] += in_order != events
    return replace(video, events=tuple(in_order))


def _repair_event(event: Event, video: Video, counts: Counter[str]) -> Event:
    where = f"video {video.id} has an event from {event.start:g} to {event.end:g} s"
    if event.end < event.start:
        raise EventcapError(f"{where}, which ends before it starts")
    start, end = max(event.start, 0.0), min(event.end, video.duration)
    if end < start or (end == start and event.end > event.start):
        raise EventcapError(f"{where}, which lies outside its {video.duration:g} s. {_CHECK_UNITS}")
    cut = max(start - event.start, event.end - end)
    if cut > min(max(_MOST_SECONDS_CUT, _MOST_SHARE_CUT * video.duration), video.duration):
        raise EventcapError(
            f"{where}, which reaches {cut:g} s beyond its duration of {video.duration:g} s. "
            f"That is more than rounding. {_CHECK_UNITS}"
        )
    counts["events_past_end"] += end < event.end
    counts["events_before_start"] += start > event.start
    counts["events_without_length"] += start == end

    for caption in event.captions:
        counts["captions_with_line_break"] += "".join(caption.splitlines()) != caption
        counts["captions_blank"] += not caption.strip()
        counts["captions_non_ascii"] += not caption.isascii()
    return Event(start, end, tuple(" ".join(text.split()) for text in event.captions if text.strip()))
