"""A video's chapters, from all that is known of it while it is captioned: its slides, speech and events."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from PIL import Image

from eventcap.core.console import warn
from eventcap.core.errors import EventcapError
from eventcap.core.types import Prediction
from eventcap.datasets.speech.phrases import overlapping
from eventcap.datasets.speech.words import language_of
from eventcap.inference.chapters import LONGEST_TITLE, Group, groups_at, merged, most_chapters, shortened
from eventcap.inference.subtitles import FEWEST_LISTED_CHAPTERS, SHORTEST_LISTED_CHAPTER
from eventcap.models.describer.backend import Answer, Prompt, Undescribed
from eventcap.models.describer.question import Question
from eventcap.models.describer.topics import sentences_of, topic_changes, topic_names
from eventcap.models.protocol import VideoInput

_READ_TITLE = "What is the slide's title? Answer with the title only."
_WRITE_TITLE = (
    "This is one chapter of a video. Write its title: two to six words that name its topic. "
    "Answer with the title only."
)
_LEAST_CONFIDENCE = 0.7  # in a slide's title. The default describer has over 0.9 where it reads one.
_MOST_QUOTED = 3000  # characters of a chapter's speech in a prompt, and of its captions
_FEWEST_SPOKEN = 60  # characters, below which speech names no topic
_LONG_SILENCE = 60.0  # seconds, after which a topic no longer holds events together
_SHORTEST_SLIDE = 5.0  # seconds
_SIDE = 512  # of a picture, in pixels


@dataclass
class Titler:
    video: VideoInput
    events: Sequence[Prediction]
    embedder: str
    detail: float = 1.0
    language: str | None = None  # of the titles. By default it is the video's own.
    ask: Callable[[Iterator[Prompt], Question], list[Answer]] | None = None  # the describer, if there is one
    is_served: bool = False  # a served describer is taken to be large, and writes all titles

    def chapters(self) -> list[Prediction]:
        """There are none for a video too short for a list of chapters, which its captions then name."""
        if not self.events or self.video.duration < FEWEST_LISTED_CHAPTERS * SHORTEST_LISTED_CHAPTER:
            return []
        groups = self._groups()
        spoken = [self._spoken(group) for group in groups]
        answers = self._answers(groups, spoken)
        named = topic_names(
            [
                said if not answer and self._can_name(said) else []
                for said, answer in zip(spoken, answers, strict=True)
            ],
            self.embedder,
        )
        return [
            Prediction(group.start, group.end, answer or name or shortened(group.typical_event.sentence))
            for group, answer, name in zip(groups, answers, named, strict=True)
        ]

    def _groups(self) -> list[Group]:
        """Changes of slide or topic start chapters. Where there are neither, any new caption may."""
        events = sorted(self.events, key=lambda event: event.start)
        starts = np.array([event.start for event in events])
        speech = self.video.speech if len(events) > 1 else ()
        changes = topic_changes(speech, self.video.duration, self.detail, self.embedder)
        topics = {float(starts[np.abs(starts - time).argmin()]) for time in changes}
        chosen, most = [], most_chapters(self.video.duration * self.detail)
        for one, other in pairwise(events):
            slides = self._slides.get(one), self._slides.get(other)
            if None not in slides:
                is_new = slides[0] != slides[1]
            elif changes and self._is_amid_speech(other.start):
                is_new = other.start in topics
            else:
                is_new = other.start in topics or one.sentence != other.sentence
            chosen += [other.start] * is_new
        return merged(groups_at(chosen, events), 2 * most if changes or self._slides else most)

    def _is_amid_speech(self, time: float) -> bool:
        spans = (time - _LONG_SILENCE, time), (time, time + _LONG_SILENCE)
        return all(overlapping(self.video.speech, *span) for span in spans)

    @cached_property
    def _slides(self) -> dict[Prediction, int]:
        """The events that show a slide, each with that slide's number.

        One that fills most of a video with speech is only a backdrop, and says nothing about any part.
        """
        events = sorted((each for each in self.events if _length(each) >= _SHORTEST_SLIDE), key=_middle)
        if not self.ask or len(events) < 2:
            return {}
        slides: list[list[Prediction]] = []
        last = None
        for event, picture in zip(events, self._pictures(events), strict=False):
            grey = np.asarray(picture.convert("L").resize((256, 144)), np.int16)
            if not looks_like_slide(grey):
                last = None
                continue
            if last is None or np.mean(np.abs(grey - last) > 40) > 0.002:
                slides.append([])
            slides[-1].append(event)
            last = grey
        longest = self.video.duration * (0.6 if self.video.speech else 1)
        own = [slide for slide in slides if sum(map(_length, slide)) <= longest]
        return {event: number for number, slide in enumerate(own) for event in slide}

    def _answers(self, groups: Sequence[Group], spoken: Sequence[list[str]]) -> list[str]:
        """The describer's title for each chapter that needs one, and "" for the others."""
        titles = [""] * len(groups)
        if not self.ask or len(self.events) == 1:
            return titles
        shown = [max(group.events, key=_length) for group in groups]
        texts = {
            number: text
            for number, event in sorted(enumerate(shown), key=lambda each: _middle(each[1]))
            if (text := self._question(groups[number], spoken[number], event in self._slides))
        }
        prompts = map(Prompt, ([each] for each in self._pictures([shown[n] for n in texts])), texts.values())
        try:
            answers = self.ask(prompts, Question(_WRITE_TITLE, self.language)) if texts else []
        except EventcapError as fault:  # BLIP, for one, takes no question
            if self.is_served and not isinstance(fault, Undescribed):  # the next run can ask again
                raise
            warn(
                f"Asked for a chapter's title, {fault} That video's titles come from its speech and captions."
            )
            return titles
        for (number, text), answer in zip(texts.items(), answers, strict=True):
            title = shortened(_unquoted(answer.text), LONGEST_TITLE)
            # A slide's title may go on over the next slides. Another title that repeats would hide a chapter.
            if answer.confidence >= _LEAST_CONFIDENCE if text == _READ_TITLE else title not in titles:
                titles[number] = title
        return titles

    def _question(self, group: Group, spoken: list[str], shows_slide: bool) -> str | None:
        """A small describer reads slides well, and writes titles badly, so it writes only to translate."""
        needs_translation = self.language and (shows_slide or (spoken and not self._can_name(spoken)))
        if not (self.is_served or needs_translation):
            return _READ_TITLE if shows_slide else None
        captions = list(dict.fromkeys(event.sentence for event in group.events))
        lines = [
            f'What is seen: "{_quoted(captions)}"',
            spoken and f'What is said: "{_quoted(spoken)}"',
            Question(_WRITE_TITLE, self.language).text(1, ""),
            not self.language and "Use the language that is spoken or written in the video, or else English.",
        ]
        return "\n".join(line for line in lines if line)

    def _spoken(self, group: Group) -> list[str]:
        said = [each.sentence for each in self._sentences if group.start <= _middle(each) < group.end]
        return said if sum(map(len, said)) >= _FEWEST_SPOKEN else []

    @cached_property
    def _sentences(self) -> list[Prediction]:
        return sentences_of(self.video.speech)

    def _can_name(self, spoken: list[str]) -> bool:
        return not self.language or self.language.partition("-")[0] == language_of(" ".join(spoken))

    def _pictures(self, events: Sequence[Prediction]) -> Iterator[Image.Image]:
        """The picture in the middle of each event. The middles must be in order."""
        assert self.video.pictures
        count, duration = len(self.video.features), self.video.duration
        for picture in self.video.pictures(
            [min(int(_middle(e) / duration * count), count - 1) for e in events]
        ):
            picture.thumbnail((_SIDE, _SIDE))
            yield picture.copy()  # threads must not share a picture


def looks_like_slide(grey: np.ndarray) -> bool:
    """Whether a picture is mostly smooth, and has some sharp strokes, as writing has."""
    steps = np.abs(np.diff(grey, axis=1))
    sharp = np.mean(steps > 40)
    return bool(np.mean(steps <= 2) > 0.7 and sharp > max(0.001, np.mean(steps > 2) / 8))


def _quoted(sentences: list[str]) -> str:
    """Sentences from all over a long text. Without brackets, none can be read as a model's control token."""
    step = sum(map(len, sentences)) // _MOST_QUOTED + 1
    return re.sub(r'[<>\[\]"]', " ", " ".join(sentences[::step]))[: 2 * _MOST_QUOTED]


def _unquoted(answer: str) -> str:
    """An answer without the full stop, and the quotes or Markdown, that models put around a title."""
    return re.sub(r'^["“„«*]+([^"“”«»*]+)["”“»*]+$', r"\1", answer.removeprefix("# ").rstrip(".")).rstrip(".")


def _length(event: Prediction) -> float:
    return event.end - event.start


def _middle(event: Prediction) -> float:
    return (event.start + event.end) / 2
