"""A video's chapters, from all that is known of it while it is captioned: its slides, speech and events."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, pairwise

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
from eventcap.models.describer.topics import sentences_of, topic_changes, topic_names, translated_name
from eventcap.models.protocol import VideoInput

_READ_TITLE = "What is the slide's title? Answer with the title only."
_WRITE_TITLE = (
    "This is one chapter of a video. Write its title: two to six words that name its topic. "
    "Answer with the title only."
)
# The default describer has 0.8 or more where it reads a title right, and about 0.3 where there is none.
_SURE, _LIKELY = 0.7, 0.5  # the lower confidence will do where nothing is said
_MORE_CHAPTERS = 6  # than usual, which slides and topics may start
_MOST_QUOTED = 3000  # characters of a chapter's speech in a prompt, and of its captions
_FEWEST_SPOKEN = 60  # characters, below which speech names no topic
_LONG_SILENCE = 60.0  # seconds, after which a topic no longer holds events together
_SHORTEST_SLIDE, _LONGEST_SLIDE = 5.0, 300.0  # seconds
_SIDE = 512  # of a picture, in pixels
_STROKE = 24  # the levels of 255 by which writing differs from its background, in a small picture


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
        answers = self._written(groups, spoken) if self.is_served else self._read(groups, spoken)
        unnamed = [[] if answer else said for answer, said in zip(answers, spoken, strict=True)]
        names = self._translated(topic_names(unnamed, self.embedder), spoken, chain(*spoken))
        return [
            Prediction(group.start, group.end, answer or name or shortened(group.typical_event.sentence))
            for group, answer, name in zip(groups, answers, names, strict=True)
        ]

    def _groups(self) -> list[Group]:
        """Changes of slide or topic start chapters. Where there are neither, any new caption may."""
        events = sorted(self.events, key=lambda event: event.start)
        chosen, shown = [], None  # the latest slide, to which a camera may return from the speaker
        for one, other in pairwise(events):
            shown = self._slides.get(one, shown)
            if other in self._slides:
                is_new = self._slides[other] != shown
            elif self._topics and self._is_amid_speech(other.start):
                is_new = other.start in self._topics
            else:
                is_new = other.start in self._topics or one.sentence != other.sentence
            chosen += [other.start] * is_new
        most = most_chapters(self.video.duration * self.detail)
        most += _MORE_CHAPTERS * bool(self._topics or self._slides)
        return merged(groups_at(chosen, events), most, self._topics)

    @cached_property
    def _topics(self) -> set[float]:
        """The events' starts that are nearest to the changes of topic."""
        starts = np.array([event.start for event in self.events])
        speech = self.video.speech if len(starts) > 1 else ()
        changes = topic_changes(speech, self.video.duration, self.detail, self.embedder)
        return {float(starts[np.abs(starts - time).argmin()]) for time in changes}

    def _is_amid_speech(self, time: float) -> bool:
        spans = (time - _LONG_SILENCE, time), (time, time + _LONG_SILENCE)
        return all(overlapping(self.video.speech, *span) for span in spans)

    @cached_property
    def _slides(self) -> dict[Prediction, int]:
        """The events that show a slide, each with that slide's number."""
        events = sorted((each for each in self.events if _length(each) >= _SHORTEST_SLIDE), key=_middle)
        if not self.ask or len(events) < 2:
            return {}
        times = sorted({_middle(event) + side * _length(event) / 4 for event in events for side in (-1, 1)})
        small = (np.asarray(each.convert("L").resize((256, 144)), np.int16) for each in self._pictures(times))
        greys = dict(zip(times, small, strict=False))
        slides: list[list[Prediction]] = []
        last = None
        for event in events:
            early, late = (greys[_middle(event) + side * _length(event) / 4] for side in (-1, 1))
            if _looks_like_slide(early, late):
                if last is None or np.mean(np.abs(early - last) > _STROKE) > 0.001:
                    slides.append([])
                slides[-1].append(event)
                last = late
        own = [slide for slide in slides if not self._is_backdrop(slide)]
        return {event: number for number, slide in enumerate(own) for event in slide}

    def _is_backdrop(self, parts: Sequence[Prediction] | Sequence[Group]) -> bool:
        """Whether what these parts share stays long, and through a change of topic, as a title card does."""
        is_long = sum(map(_length, parts)) > min(0.6 * self.video.duration, _LONGEST_SLIDE)
        return is_long and any(part.start in self._topics for part in parts[1:])

    def _read(self, groups: Sequence[Group], spoken: Sequence[list[str]]) -> list[str]:
        """Each chapter's slide's title, or "". A small describer reads titles well, but writes false ones."""
        questions = [_READ_TITLE * (_longest(group) in self._slides) for group in groups]
        titles = [
            answer.text * (answer.confidence >= (_SURE if said else _LIKELY))
            for answer, said in zip(self._answers(groups, questions, None), spoken, strict=True)
        ]
        sharing = {title: list(compress(groups, (each == title for each in titles))) for title in titles}
        titles = ["" if self._is_backdrop(sharing[title]) else title for title in titles]
        return self._translated(titles, spoken, titles)

    def _written(self, groups: Sequence[Group], spoken: Sequence[list[str]]) -> list[str]:
        """The describer's title for each chapter, or "" for one that repeats, which would hide a chapter."""
        questions = list(map(self._question, groups, spoken))
        titles = [answer.text for answer in self._answers(groups, questions, self.language)]
        return ["" if title in titles[:number] else title for number, title in enumerate(titles)]

    def _question(self, group: Group, spoken: list[str]) -> str:
        captions = list(dict.fromkeys(event.sentence for event in group.events))
        lines = [
            f'What is seen: "{_quoted(captions)}"',
            spoken and f'What is said: "{_quoted(spoken)}"',
            Question(_WRITE_TITLE, self.language).text(1, ""),
            not self.language and "Use the language that is spoken or written in the video, or else English.",
        ]
        return "\n".join(line for line in lines if line)

    def _answers(
        self, groups: Sequence[Group], questions: Sequence[str], language: str | None
    ) -> list[Answer]:
        """The answer to each chapter's question, about its longest event. It is empty if there is none."""
        times = [_middle(_longest(group)) for group in groups]
        asked = sorted(compress(range(len(groups)), questions), key=times.__getitem__)
        answers = [Answer("")] * len(groups)
        if not (self.ask and asked and len(self.events) > 1):
            return answers
        pictures = self._pictures([times[number] for number in asked])
        prompts = (Prompt([each], questions[number]) for number, each in zip(asked, pictures, strict=False))
        try:
            for number, answer in zip(
                asked, self.ask(prompts, Question(_WRITE_TITLE, language)), strict=True
            ):
                answers[number] = Answer(shortened(_unquoted(answer.text), LONGEST_TITLE), answer.confidence)
        except EventcapError as fault:  # BLIP, for one, takes no question
            if self.is_served and not isinstance(fault, Undescribed):  # the next run can ask again
                raise
            warn(
                f"Asked for a chapter's title, {fault} That video's titles come from its speech and captions."
            )
        return answers

    def _translated(
        self, titles: list[str], spoken: Sequence[list[str]], sources: Iterable[str]
    ) -> list[str]:
        """The titles in the wanted language. They are in that of `sources`."""
        wanted = (self.language or "").partition("-")[0]
        if not (wanted and any(titles)) or language_of(" ".join(sources)) == wanted:
            return titles
        return [
            title and translated_name(title, said, wanted, self.embedder)
            for title, said in zip(titles, spoken, strict=True)
        ]

    def _spoken(self, group: Group) -> list[str]:
        said = [each.sentence for each in self._sentences if group.start <= _middle(each) < group.end]
        return said if sum(map(len, said)) >= _FEWEST_SPOKEN else []

    @cached_property
    def _sentences(self) -> list[Prediction]:
        return sentences_of(self.video.speech)

    def _pictures(self, times: Sequence[float]) -> Iterator[Image.Image]:
        """The picture at each of these times, which must be in order."""
        assert self.video.pictures
        count, duration = len(self.video.features), self.video.duration
        for picture in self.video.pictures([min(int(time / duration * count), count - 1) for time in times]):
            picture.thumbnail((_SIDE, _SIDE))
            yield picture.copy()  # threads must not share a picture


def _looks_like_slide(early: np.ndarray, late: np.ndarray) -> bool:
    """Whether two pictures of an event have sharp strokes, and are the same, or else smooth and nearly so."""
    steps, motion = np.abs(np.diff(late, axis=1)), np.mean(np.abs(late - early) > _STROKE / 2)
    sharp = np.mean(steps > _STROKE)
    is_plain = np.mean(steps <= 2) > 0.6 and sharp > np.mean(steps > 2) / 5
    return bool(sharp > 0.0005 and motion < (0.15 if is_plain else 0.005))


def _quoted(sentences: list[str]) -> str:
    """Sentences from all over a long text. Without brackets, none can be read as a model's control token."""
    step = sum(map(len, sentences)) // _MOST_QUOTED + 1
    return re.sub(r'[<>\[\]"]', " ", " ".join(sentences[::step]))[: 2 * _MOST_QUOTED]


def _unquoted(answer: str) -> str:
    """An answer without the label, full stop, quotes or Markdown that models put around a title."""
    bare = re.sub(r"(?i)^[# ]*((the )?(slide's |chapter )?title( is:?|:) )?", "", answer.replace("**", ""))
    return re.sub(r'^["“„«*]+([^"“”«»*]+)["”“»*]+$', r"\1", bare.rstrip(".")).rstrip(".")


def _longest(group: Group) -> Prediction:
    return max(group.events, key=_length)


def _length(event: Prediction | Group) -> float:
    return event.end - event.start


def _middle(event: Prediction) -> float:
    return (event.start + event.end) / 2
