"""What a reader of the scores should be told about the inputs."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Predictions
from eventcap.evaluation.challenge import PLACEHOLDER
from eventcap.evaluation.detection import MOST_PREDICTIONS
from eventcap.evaluation.localisation import count_answered
from eventcap.evaluation.references import References


def about_videos(references: References, as_read: Predictions, matched: Predictions) -> Iterator[str]:
    if len(matched) < len(references.ids):
        yield f"Predictions for only {len(matched):,} of the {len(references.ids):,} reference videos."
    if strangers := len(as_read) - len(matched):
        yield f"{strangers:,} of its {len(as_read):,} videos are in no reference, and were left out."
    if respelled := [video_id for video_id in matched if video_id not in as_read]:
        yield f"Ids matched apart from an extension or 'v_': {name_some(respelled, 3)}."
    if empty := [video_id for video_id, events in matched.items() if not events]:
        yield f"Videos listed with no events score 0: {name_some(empty, 3)}."
    if backwards := [name for name, events in matched.items() if any(e.end < e.start for e in events)]:
        yield f"Events that end before they start overlap nothing: in {name_some(backwards, 3)}."


def about_counts(references: References, predictions: Predictions) -> Iterator[str]:
    most = 1 if references.clips else MOST_PREDICTIONS
    if crowded := [video_id for video_id, events in predictions.items() if len(events) > most]:
        rule = (
            "Only a clip's most confident sentence counts"
            if references.clips
            else f"The challenge scores count only a video's first {most:,} predictions"
        )
        yield f"{rule}: {name_some(crowded, 3)}."


def about_non_ascii(sentences: Iterable[str], kind: str) -> Iterator[str]:
    if count := sum(not sentence.isascii() for sentence in sentences):
        yield (
            f"The official protocol blanks non-ASCII characters, which are in {count:,} of the {kind} "
            "sentences: accented words are cut up, and Chinese text counts for nothing."
        )


def about_placeholder(predictions: Predictions) -> Iterator[str]:
    if any(PLACEHOLDER in event.sentence.lower() for events in predictions.values() for event in events):
        yield (
            f"Some sentences hold '{PLACEHOLDER}', which the 2018 protocol rewards wherever a prediction "
            "misses. Go by SODA, or by --protocol 2021."
        )


def about_answers(references: References, predictions: Predictions, path: Path) -> Iterator[str]:
    asked, answered = sum(1 for _ in references.sentences()), count_answered(references, predictions)
    if not answered:
        raise EventcapError(
            f"{path} repeats no sentence of the references, so it localises none. For generated captions, "
            "leave out --localisation."
        )
    if answered < asked:
        yield f"Answers for only {answered:,} of the {asked:,} reference sentences. The rest count as misses."
