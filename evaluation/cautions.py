"""Warnings about predictions and references that would make the scores misleading."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from eventcap.core.errors import EventcapError, counted, name_some
from eventcap.core.refusals import refuse
from eventcap.core.types import Predictions
from eventcap.evaluation.metrics.detection import MOST_PREDICTIONS
from eventcap.evaluation.metrics.localisation import count_answered
from eventcap.evaluation.protocols.challenge import PLACEHOLDER
from eventcap.evaluation.protocols.given import answers_for
from eventcap.evaluation.references import References, has_caption


def about_videos(references: References, as_read: Predictions, matched: Predictions) -> Iterator[str]:
    if len(matched) < len(references.ids):
        yield f"Predictions for only {len(matched):,} of the {len(references.ids):,} reference videos."
    if unknown := len(as_read) - len(matched):
        yield f"Left out, as they are in no reference: {unknown:,} of its {len(as_read):,} videos."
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


def about_given_spans(references: References, predictions: Predictions, path: Path) -> Iterator[str]:
    """Warn of missing and extra spans. If most spans are such, the events were detected: that is an error."""
    annotated = 0
    unanswered: list[str] = []  # the video's id, for each span without a prediction
    unused: list[str] = []  # the video's id, for each prediction that is on no span
    for video_id, events in predictions.items():
        versions = references.versions(video_id)
        answers = [answer for video in versions for answer in answers_for(video, events)]
        annotated += len(answers)
        unanswered += [video_id] * answers.count(None)
        used = set(answers)
        unused += [video_id for event in events if event not in used]
    predicted = sum(map(len, predictions.values()))
    if 2 * len(unanswered) > annotated and 2 * len(unused) > predicted:
        raise EventcapError(
            f"{path} does not describe the references' spans: {len(unused):,} of its "
            f"{counted(predicted, 'event')} are on none of them, in {name_some(dict.fromkeys(unused), 3)}. "
            "Make it with `predict --given-events`, or leave out --given-events to score detected events."
        )
    if unanswered:
        yield (
            f"No prediction for {len(unanswered):,} of the {counted(annotated, 'annotated span')} of its "
            f"videos. An empty sentence is scored instead: in {name_some(dict.fromkeys(unanswered), 3)}."
        )
    if unused:
        yield (
            f"Left out {len(unused):,} of its {counted(predicted, 'event')}, on no annotated span or on one "
            f"that is already described: in {name_some(dict.fromkeys(unused), 3)}."
        )


def about_pooled_spans(references: References, predictions: Predictions) -> Iterator[str]:
    """Warn of given events scored as detected ones, where one file's spans count as guesses at another's."""
    if len(references.files) > 1 and all(
        {(event.start, event.end) for event in events}
        == {(event.start, event.end) for video in references.versions(video_id) for event in video.events}
        for video_id, events in predictions.items()
    ):
        yield "Its spans are exactly the annotated ones. If the model was given them, pass --given-events."


def about_missing_captions(references: References) -> Iterator[str]:
    if not references.has_captions:
        yield "The references have times and no captions, so only detection is scored."
        return
    captioned = references.captioned()
    if left_out := len(references.files) - len(captioned.files):
        yield f"The caption scores leave out {counted(left_out, 'reference file')} with no captions."
    blank = [video.id for video in captioned.videos() for event in video.events if not has_caption(event)]
    if blank:
        yield (
            f"No caption for {counted(len(blank), 'reference event')}. The official protocol scores an empty "
            f"sentence instead, which lowers the caption scores: in {name_some(dict.fromkeys(blank), 3)}."
        )


def check_alphabet(references: References) -> None:
    """Refuse sentences of which the official protocol would blank most, as it does Chinese or Russian."""
    sentences = list(references.sentences())
    kept = sum(len(sentence.encode("ascii", "ignore").replace(b" ", b"")) for sentence in sentences)
    if 2 * kept < sum(len(sentence.replace(" ", "")) for sentence in sentences):
        refuse(
            "non-ascii-references",
            "The references are mostly non-ASCII text, which the official protocol blanks, so only the "
            "detection scores mean anything.",
            "Give references and predictions in Latin letters.",
        )


def about_non_ascii(sentences: Iterable[str], kind: str) -> Iterator[str]:
    """Real data sets have a stray accent or curly quote, which hardly moves a score and draws no warning."""
    affected = [not sentence.isascii() for sentence in sentences]
    if (count := sum(affected)) > 0.02 * len(affected):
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
    asked, answered = sum(map(has_caption, references.events())), count_answered(references, predictions)
    if not answered:
        raise EventcapError(
            f"{path} repeats no sentence of the references, so it localises none. For generated captions, "
            "leave out --localisation."
        )
    if answered < asked:
        yield f"Answers for only {answered:,} of the {asked:,} reference sentences. The rest count as misses."
