"""The task of `adapt`. Each row is one event's pictures, and one of its captions."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from eventcap.core.console import say, warn
from eventcap.core.distributed.world import World, join_world
from eventcap.core.errors import counted
from eventcap.datasets.sampling.feed import BatchKind, Feed
from eventcap.datasets.sampling.mixture import Data
from eventcap.finetune.adapt.detail import learn_detail
from eventcap.finetune.adapt.examples import Example, held_out, last_examples, shuffled_videos
from eventcap.finetune.adapt.settings import AdaptSettings
from eventcap.finetune.adapt.student import Rows, Student
from eventcap.finetune.adapt.verdict import (
    REJECTED,
    TITLES,
    UNADAPTED,
    Judge,
    Scores,
    merit,
    objection,
    show_scores,
    weakest_that_will_do,
)
from eventcap.models.describer.adapter import AdaptedDescriber
from eventcap.models.describer.question import Question
from eventcap.models.files import TrainingSet
from eventcap.models.folder import save_model
from eventcap.models.sentence_embedder import SentenceEmbedder
from eventcap.training.task import Batch, CaptionPair, ForwardPass, StateOf, Task

_LOSS = "caption"
_SAMPLED_VIDEOS = 200  # of each source, give the labels that held-out events are told from, and the detail
_OTHER_EVENTS = 400
_EVENTS_SHOWN, _EVENTS_LOGGED = 5, 48
_DESCRIBED_AT_ONCE = 8
_WEAKENED = 0.4  # the share of an adapter that is tried besides the whole
_PASSES_A_VALIDATED_EVENT = 2.5  # one for its loss, and the rest for its caption


class _Outcome(NamedTuple):
    captions: list[str]
    scores: dict[str, float]
    objection: str | None


class Adaptation(Task[Rows]):
    def __init__(self, data: Data, settings: AdaptSettings, seed: int) -> None:
        self._settings, self._train, world = settings, data.train, join_world()
        self.loss_weights, self.best_by = {_LOSS: 1.0}, settings.best_by or "merit"
        sources = [source.shards for source in data.train.sources]
        self._taught = {each: each.entries.events - (0 if data.val else held_out(each)) for each in sources}
        held = {each: each.entries.events - taught for each, taught in self._taught.items()}
        held = {data.val: data.val.entries.events} if data.val else held
        self._held = [example for each in held.items() for example in last_examples(*each)]
        kinds = [BatchKind(_LOSS, 1, lambda source: self._taught[source.shards])]
        self._feed = Feed(data.train, kinds, seed=seed, steps=settings.steps, batch_size=settings.batch_size)

        question = Question.parse(settings.prompt, None)
        describer = AdaptedDescriber(settings.describer, device=world.device, question=question)
        videos = [
            (shards, video)
            for shards in sources
            for video in shuffled_videos(shards)[:_SAMPLED_VIDEOS]
            if self._taught[shards][video]
        ]
        others = [Example(*each, n) for each in videos for n in range(self._taught[each[0]][each[1]])]
        others = others[:: math.ceil(len(others) / _OTHER_EVENTS)]
        labels, other_labels = (
            [each.event.captions for each in examples] for examples in (self._held, others)
        )
        self._judge = Judge(labels, other_labels, SentenceEmbedder(settings.embedder, "adapt.embedder"))
        self._student = Student(describer, settings, seed)
        self.module, self.frozen_weights = self._student.adapter, self._student.frozen_weights

        # Many events of few videos teach those videos' actions, which the describer then sees everywhere.
        self._strengths = [_WEAKENED, 1.0] if any(each.max() > 1 for each in self._taught.values()) else [1.0]

        held_videos = list(dict.fromkeys((each.shards, each.video) for each in self._held))
        detail = world.on_leader(lambda: learn_detail(videos, held_videos))
        self._describer = replace(describer, detail=detail)
        self._before: list[str] = []  # the unadapted describer's captions of the held-out events
        self._outcomes: list[_Outcome] = []  # of this job's validations after step 0

    def batch(self, step: int, rows: range) -> Batch[Rows]:
        _, number, draws = self._feed.draw(step, rows)
        examples = [Example(self._train.sources[number].shards, each.video, each.part) for each in draws]
        choices = [each.event.captions for each in examples]
        captions = [own[draw.rng.integers(len(own))] for own, draw in zip(choices, draws, strict=True)]
        return replace(self._batch(examples, captions), source=self._train.logged_name(number))

    def forward(self, inputs: Rows) -> ForwardPass:
        loss, logits = self._student.loss(inputs)
        return ForwardPass({_LOSS: loss}, {"video_ids": list(inputs.video_ids), "token_logits": logits})

    def validation_batches(self, world: World, size: int) -> Iterator[Batch[Rows]]:
        if world.leads and not self._is_trained:
            self._announce(world)
        for examples in self._share(world, size):
            yield self._batch(examples, [each.event.captions[0] for each in examples])

    def validation_scores(self, world: World) -> dict[str, float]:
        """Step 0 stands for the unadapted describer, which sees the same one picture of each event."""
        self._before = self._before or self._captions(world, strength=0)
        strengths = self._strengths if self._is_trained else []
        written = {strength: self._captions(world, strength) for strength in strengths}

        def judge() -> dict[str, float]:
            before = self._judge.scores(self._before)
            if not written:
                return _means(before) | {"merit": UNADAPTED, "strength": 1.0}
            scored = {strength: self._judge.scores(captions) for strength, captions in written.items()}
            strength = weakest_that_will_do(before, scored)
            scores = _means(after := scored[strength])
            self._outcomes.append(_Outcome(written[strength], scores, objection(before, after)))
            return scores | {"merit": merit(before, after), "strength": strength}

        scores = world.on_leader(judge)
        self.module.get_buffer("strength").fill_(scores["strength"])
        return scores

    def validation_captions(self) -> list[CaptionPair]:
        pairs = []
        for number in _spread(len(self._held), _EVENTS_LOGGED) if self._outcomes else ():
            example, written = self._held[number], self._outcomes[-1].captions[number]
            pairs.append(CaptionPair(example.video_id, example.span, example.event.captions[0], "", written))
        return pairs

    def conclude(self, validated: Mapping[int, Mapping[str, float]], best_step: int | None) -> bool:
        before, after = validated.get(0), validated.get(best_step or max(validated, default=0))
        if not (before and after):  # only rank 0 has them
            return True
        # A job that finds its run finished has the scores, but not the captions.
        outcome = next((each for each in self._outcomes if each.scores.items() <= after.items()), None)
        say(f"On {self._held_out}:")
        show_scores(before, after, is_kept=bool(best_step))
        for number in _spread(len(self._held), _EVENTS_SHOWN) if outcome else ():
            assert outcome
            example = self._held[number]
            say(f"  {example.video_id}  {example.span}\n    label   {example.event.captions[0]}")
            say(f"    before  {self._before[number]}\n    after   {outcome.captions[number]}")
        reason = f": {outcome.objection}" if outcome and outcome.objection else ""
        if not best_step:
            warn(f"Adapting did not help{reason}. The run keeps the unadapted describer.")
        elif after["merit"] == REJECTED:
            warn(f"The run keeps the adapter by its {self.best_by}, although it did not help{reason}.")
        else:
            weakened = f", at {after['strength']:.0%} of its strength" * (after["strength"] < 1)
            say(f"Adapting helped, and the run keeps the adapter{weakened}.")
            say("These scores can miss invented details, so read its captions of a new video too.")
        return True

    def save_model(self, folder: Path, state_of: StateOf) -> None:
        model = replace(self._describer, adapter=self._student.learned(state_of(self.module)))
        if model.adapter:
            model.question, model.trained_on = self._student.question, TrainingSet.all_of(self._train)
        save_model(model, folder)

    @property
    def _is_trained(self) -> bool:
        return bool(self._student.learned(self.module.state_dict()))

    @property
    def _held_out(self) -> str:
        videos = counted(len({each.video_id for each in self._held}), "video")
        return f"{counted(len(self._held), 'held-out event')} of {videos}"

    def _batch(self, examples: Sequence[Example], captions: Sequence[str]) -> Batch[Rows]:
        ids = [each.video_id for each in examples]
        rows = self._student.rows(ids, [each.pictures for each in examples], captions)
        return Batch(_LOSS, ids, len(ids), {_LOSS: int((rows.answers >= 0).sum())}, rows)

    def _share(self, world: World, size: int) -> Iterator[list[Example]]:
        mine = [self._held[number] for number in world.share(len(self._held))]
        return (mine[first : first + size] for first in range(0, len(mine), size))

    def _captions(self, world: World, strength: float) -> list[str]:
        batches = (
            [each.pictures for each in examples] for examples in self._share(world, _DESCRIBED_AT_ONCE)
        )
        mine = [caption for batch in batches for caption in self._student.captions(batch, strength)]
        return [caption for part in world.gather(mine) for caption in part]

    def _announce(self, world: World) -> None:
        """Estimate the whole run from one event, since the first step is a validation away."""
        seconds = []
        for example in (self._held[0], self._held[-1], self._held[-1]):  # to warm up, to encode, and cached
            started = time.perf_counter()
            self.loss(self._batch([example], example.event.captions[:1]).inputs.to(world.device))[
                _LOSS
            ].item()
            seconds.append(time.perf_counter() - started)
        settings, held, a_pass = self._settings, len(self._held), seconds[2]
        rows = settings.steps * settings.batch_size
        pictures = held + min(rows, sum(int(each.sum()) for each in self._taught.values()))
        validations = 1 + math.ceil(settings.steps / settings.validate_every)
        passes = rows * (1 + settings.layers) + validations * held * _PASSES_A_VALIDATED_EVENT
        left = (pictures * max(seconds[1] - a_pass, 0) + passes * a_pass) / world.size
        say(f"{self._held_out} will judge the result. About {timedelta(seconds=round(left))} is left.")


def _means(scores: Scores) -> dict[str, float]:
    return {name: float(scores[name].mean()) for name in TITLES}


def _spread(total: int, most: int) -> range:
    return range(0, total, math.ceil(total / most))
