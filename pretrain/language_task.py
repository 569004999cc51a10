"""Training a language model to write an event's caption. Pretraining on narration is the same task."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn

from eventcap.core.distributed.world import World
from eventcap.core.types import Event
from eventcap.datasets.frames import Features
from eventcap.datasets.sampling.caption_lengths import report_cut_captions
from eventcap.datasets.sampling.feed import BatchKind, Feed
from eventcap.datasets.sampling.mixture import Data, Source
from eventcap.datasets.sampling.order import Draw
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.shards.samples import Reference
from eventcap.datasets.speech.narration import without_target
from eventcap.models.language.model import LanguageModel
from eventcap.models.language.rows import IGNORED, Row, Rows
from eventcap.pretrain.model_task import ModelTask
from eventcap.pretrain.settings import MaskedLoopSettings
from eventcap.training.task import Batch, ForwardPass, ParameterGroup, RowLabels, label_outputs

_LOSS = "language"
# An epoch takes this many random sentences of a narrated video. The order of an epoch's rows is kept in
# memory, and a million videos have a hundred million sentences.
_SENTENCES_AN_EPOCH = 16


class LanguageCaptioning(ModelTask[Rows]):
    """Each row is one caption of one event."""

    def __init__(self, model: LanguageModel, data: Data, settings: MaskedLoopSettings, seed: int) -> None:
        self.model, self._captioner, self._data = model, model.captioner, data
        self.module, self.loss_weights = model.captioner.network, {_LOSS: 1.0}
        self.best_by = "loss" if data.val else None
        kinds = [BatchKind(_LOSS, 1, self._rows_a_video)]
        self._feed = Feed(data.train, kinds, seed=seed, steps=settings.steps, batch_size=settings.batch_size)
        language = self._captioner.settings
        self._pretrained_rate = language.learning_rate * settings.language_rate_factor
        report_cut_captions(
            data.train, self._captioner.tokenizer.encode, language.max_tokens, "language.max_tokens"
        )

    def batch(self, step: int, rows: range) -> Batch[Rows]:
        _, number, draws = self._feed.draw(step, rows)
        source = self._data.train.sources[number]
        projection = self._captioner.projection_for(source.space)
        drawn = [
            (source.shards.entries.id(d.video), self._drawn(source.shards, d, projection)) for d in draws
        ]
        return replace(self._batch(drawn, projection), source=self._data.train.logged_name(number))

    def forward(self, inputs: Rows) -> ForwardPass:
        network = self._captioner.network
        encoded = network.encode(inputs)
        logits = network.caption_logits(encoded, inputs.captions)
        loss = F.cross_entropy(
            logits.flatten(0, 1).float(),
            inputs.captions.flatten(),
            ignore_index=IGNORED,
            reduction="sum",
            label_smoothing=self._captioner.settings.label_smoothing,
        )
        # A row is one event, whose frames come first. Without frames, its speech stands for the event.
        ends = inputs.lengths if inputs.frames is None else [inputs.frames.shape[1]] * len(inputs.lengths)
        labels = [RowLabels(name, [(0, end)], [0]) for name, end in zip(inputs.video_ids, ends, strict=True)]
        present = inputs.captions != IGNORED
        own = label_outputs(labels) | {
            "frames": encoded.states,
            "frame_mask": encoded.attention_mask,
            "text": F.embedding(inputs.captions * present, network.embeddings()[0]) * present[..., None],
            "text_mask": present,
        }
        # A detector reads other videos in the same step, so outputs whose names it shares stay apart.
        outputs = {"language": own, "encoder_states": encoded.states, "token_logits": logits}
        return ForwardPass({_LOSS: loss}, outputs)

    def parameter_groups(self) -> list[ParameterGroup]:
        network, settings = self._captioner.network, self._captioner.settings
        frozen = [] if settings.train_embeddings else network.embeddings()
        pretrained = [w for w in network.pretrained.parameters() if all(w is not each for each in frozen)]
        return [
            ParameterGroup(network.new_weights()),
            ParameterGroup(pretrained, self._pretrained_rate),
            ParameterGroup(frozen, 0),
        ]

    def layers(self) -> list[nn.Module]:
        return self._captioner.network.layers()

    def validation_batches(self, world: World, size: int) -> Iterator[Batch[Rows]]:
        """The first caption of each event."""
        val = self._data.val
        assert val is not None
        projection = self._captioner.projection_for(val.feature_space)

        def rows() -> Iterator[tuple[str, Row]]:
            for video in world.share(len(val)):
                reference = val.references(video)[0]
                features = None if projection is None else val.stored_features(video)
                for event in reference.video.events:
                    for text in event.captions[:1]:
                        yield reference.video.id, self._row(reference, features, event, text)

        remaining = rows()
        while chunk := list(islice(remaining, size)):
            yield self._batch(chunk, projection)

    def _rows_a_video(self, source: Source) -> NDArray[np.int64]:
        shards, captions = source.shards, source.shards.entries.captions
        if self._captioner.projection_for(source.space) is None and not (
            self._captioner.uses_speech and shards.has_speech
        ):
            return np.zeros_like(captions)  # the model would have nothing to go by
        return np.minimum(captions, _SENTENCES_AN_EPOCH) if shards.is_narrated else captions

    def _drawn(self, shards: Shards, draw: Draw, projection: int | None) -> Row:
        captions = [
            (reference, event, text)
            for reference in shards.references(draw.video)
            for event in reference.video.events
            for text in event.captions
        ]
        reference, event, text = captions[
            draw.rng.integers(len(captions)) if shards.is_narrated else draw.part
        ]
        if projection is None:
            return self._row(reference, None, event, text)
        if draw.rng.random() < self._captioner.settings.speech_dropout:
            reference = replace(reference, speech=())
        return self._row(reference, shards.stored_features(draw.video), event, text)

    def _row(self, reference: Reference, features: Features | None, event: Event, text: str) -> Row:
        captioner = self._captioner
        speech = without_target(reference.speech, event) if reference.narrated else reference.speech
        row = captioner.row(features, speech, (event.start, event.end), reference.video.duration)
        tokens = captioner.tokenizer.encode(text)[: captioner.settings.max_tokens]
        return row._replace(caption=[*tokens, captioner.tokenizer.end])

    def _batch(self, rows: list[tuple[str, Row]], projection: int | None) -> Batch[Rows]:
        """`rows` holds each row with its video's id."""
        video_ids, laid_out = zip(*rows, strict=True)
        targets = {_LOSS: sum(len(row.caption) for row in laid_out)}
        stacked = replace(Rows.stack(laid_out, projection or 0), video_ids=video_ids)
        return Batch(_LOSS, video_ids, len(rows), targets, stacked)
