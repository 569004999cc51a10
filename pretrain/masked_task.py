"""The task behind UEDVC's pretraining and fine-tuning, which differ only in how they lay out a row."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError
from eventcap.core.types import FeatureSpace
from eventcap.datasets.sampling.caption_lengths import report_cut_captions
from eventcap.datasets.sampling.event_statistics import rows_a_second, usual_overlap
from eventcap.datasets.sampling.examples import Example, Examples
from eventcap.datasets.sampling.feed import BatchKind, Feed
from eventcap.datasets.sampling.mixture import Data, Source
from eventcap.datasets.shards.index import Entries
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.text import tokenize
from eventcap.models.uedvc.losses import row_losses, row_targets, useful_operations
from eventcap.models.uedvc.model import UedvcModel
from eventcap.models.uedvc.network import Role
from eventcap.models.uedvc.planner import Planner
from eventcap.models.uedvc.rows import Row, Rows
from eventcap.pretrain.model_task import ModelTask
from eventcap.pretrain.settings import MaskedLoopSettings
from eventcap.training.task import Batch, ForwardPass, ParameterGroup, RowLabels, label_outputs


@dataclass(frozen=True)
class RowLayout:
    """A batch type, with the way its rows are laid out."""

    name: str
    row: Callable[[Example, Generator], Row]
    # The losses that its captions and its events give: each one's logged name, and its key in `row_losses`.
    caption_losses: dict[str, str] = field(default_factory=dict)
    event_losses: dict[str, str] = field(default_factory=dict)
    probability: float = 1.0

    @property
    def losses(self) -> dict[str, str]:
        return self.caption_losses | self.event_losses

    @property
    def has_captions(self) -> bool:
        return bool(self.caption_losses)

    @property
    def has_events(self) -> bool:
        return bool(self.event_losses)

    def suits(self, entries: Entries, stitch: bool = False) -> NDArray[np.bool_]:
        """Whether each video gives this layout any target. A clip has boundaries only if stitched."""
        timed = ~entries.clip | (stitch & entries.trimmed)
        return (self.has_captions & (entries.captions > 0)) | (self.has_events & timed)


class MaskedTask(ModelTask[Rows]):
    model: UedvcModel

    def __init__(
        self,
        model: UedvcModel,
        role: Role,
        data: Data,
        settings: MaskedLoopSettings,
        seed: int,
        layouts: Sequence[RowLayout],
    ) -> None:
        """Train `model`'s network `role` on batches of the given layouts."""
        self.model, self._network, self._settings = model, model.networks[role], settings
        self.module = self._network.module
        if settings.compile:
            self._network.module.compile_layers()
        self.best_by = "loss" if data.val else None
        self.vocabulary = self._network.vocabulary
        # Layouts may share a name, under which their steps are logged, and differ in their losses.
        self._layouts = {
            f"{each.name} ({', '.join(each.losses)})": each for each in layouts if each.probability
        }
        self._losses = {name: key for each in self._layouts.values() for name, key in each.losses.items()}
        self._mixture = data.train
        # The span scorer learns from every batch with timed events, if the task counts its loss.
        self._scores_spans = "spans" in self._losses.values()
        if self._scores_spans and (scorer := self._network.module.scorer):
            scorer.most_overlap.fill_(usual_overlap(data.train))
            for space in data.train.feature_spaces:
                reader = self._network.module.video.input(self._network.input_for(space))
                # A scorer that has been trained at some rate keeps it.
                if reader.rows_a_second is not None and not reader.rows_a_second:
                    reader.rows_a_second.fill_(rows_a_second(data.train, space))
        self._train = [self._examples(source.shards, source.stitch) for source in data.train.sources]
        self._val = self._examples(data.val, stitch=False) if data.val else None

        kinds = [
            BatchKind(name, layout.probability, partial(self._rows_a_video, layout))
            for name, layout in self._layouts.items()
        ]
        self._feed = Feed(data.train, kinds, seed=seed, steps=settings.steps, batch_size=settings.batch_size)
        if data.val and not any(
            self._suited(layout, range(len(data.val))) for layout in self._layouts.values()
        ):
            raise EventcapError(
                f"--val {data.val.label} has no annotations that this training could be scored on."
            )
        if any(layout.has_captions for layout in self._layouts.values()):
            report_cut_captions(
                data.train, tokenize, self._network.module.settings.max_words, "model.max_words"
            )

    def batch(self, step: int, rows: range) -> Batch[Rows]:
        kind, source, draws = self._feed.draw(step, rows)
        layout, train = self._layouts[kind], self._train[source]
        if self._one_caption_a_row(layout):
            examples = [train.one_caption(draw) for draw in draws]
        else:
            captions_an_event = self._network.module.settings.captions_an_event if layout.has_captions else 0
            may_be_empty = layout.has_events and "events" not in layout.losses.values()
            examples = [train.sampled(draw, captions_an_event, may_be_empty) for draw in draws]
        concepts, space = self._network.concepts, self._mixture.sources[source].space
        fold_rows = concepts.fold_rows([example.id for example in examples]) if concepts else None
        batch = self._batch(layout, examples, [draw.rng for draw in draws], space, fold_rows)
        operations = useful_operations(self._network.module, batch.inputs, len(self._network.vocabulary))
        return replace(batch, source=self._mixture.logged_name(source), operations=operations)

    def forward(self, inputs: Rows) -> ForwardPass:
        losses, outputs = self._forward(inputs, with_states=True)
        if any(layout.has_captions for layout in self._layouts.values()):
            # A batch without captions has text states of length 0, so a loss needs no special case for it.
            outputs = {"text": outputs["frames"][:0], "text_mask": outputs["frame_mask"][:0]} | outputs
        return ForwardPass(losses, outputs | label_outputs(inputs.labels))

    def loss(self, inputs: Rows) -> dict[str, Tensor]:
        """Only a user's own losses read the encoders' states, so without any they are not gathered."""
        return self._forward(inputs, with_states=False).losses

    def parameter_groups(self) -> list[ParameterGroup]:
        """Adam's best learning rate goes as 1 / width, so the narrow span scorer gets a higher one."""
        module, sizes = self._network.module, self._network.module.settings
        scorer = module.scorer_weights()
        others = [weight for weight in module.parameters() if all(weight is not each for each in scorer)]
        rate = self._settings.learning_rate * max(sizes.width / sizes.scorer_width, 1)
        return [ParameterGroup(others), ParameterGroup(scorer, rate if self._scores_spans else 0)]

    def validation_batches(self, world: World, size: int) -> Iterator[Batch[Rows]]:
        assert self._val is not None
        for layout in self._layouts.values():
            videos = self._suited(layout, world.share(len(self._val.shards)))
            for first in range(0, len(videos), size):
                chunk = videos[first : first + size]
                # A video's masks depend on it alone, so that losses compare across steps, seeds and ranks.
                rngs = [np.random.default_rng(video) for video in chunk]
                yield self._batch(
                    layout, [self._val.whole(video) for video in chunk], rngs, self._val.shards.feature_space
                )

    def _forward(self, inputs: Rows, with_states: bool) -> ForwardPass:
        rows = self._network.with_concepts(inputs)
        sums, outputs = row_losses(self._network.module, rows, self._settings.label_smoothing, with_states)
        return ForwardPass({name: sums[key] for name, key in self._losses.items()}, outputs)

    def _batch(
        self,
        layout: RowLayout,
        examples: list[Example],
        rngs: list[Generator],
        space: FeatureSpace,
        fold_rows: tuple[Tensor, ...] | None = None,
    ) -> Batch[Rows]:
        laid_out = [layout.row(example, rng) for example, rng in zip(examples, rngs, strict=True)]
        labels = [
            RowLabels(example.id, example.spans, [c.event for c in example.captions if layout.has_captions])
            for example in examples
        ]
        rows = replace(Rows.stack(laid_out, self._network.input_for(space)), labels=labels)
        module, half = self._network.module, self._settings.precision in ("bf16", "fp16")
        rows = Planner(module.settings, rows, module.device, half).planned(fold_rows)
        counts = row_targets(rows, module.settings)
        targets = {name: counts[key] for name, key in layout.losses.items()}
        captions = 0 if rows.captions is None else len(rows.captions.row)
        return Batch(layout.name, [example.id for example in examples], captions, targets, rows)

    def _examples(self, shards: Shards, stitch: bool) -> Examples:
        settings = self._network.module.settings
        return Examples(
            shards,
            self._network.vocabulary,
            settings.max_frames,
            settings.max_words,
            stitch,
            max_rows=settings.max_rows if self._scores_spans else None,
            window=self.model.training_duration if settings.train_on_windows else math.inf,
        )

    def _one_caption_a_row(self, layout: RowLayout) -> bool:
        return not (self._network.module.settings.shared_frames or layout.has_events)

    def _rows_a_video(self, layout: RowLayout, source: Source) -> ArrayLike:
        entries = source.shards.entries
        return entries.captions if self._one_caption_a_row(layout) else layout.suits(entries, source.stitch)

    def _suited(self, layout: RowLayout, videos: range) -> list[int]:
        """The validation videos that the layout has a use for."""
        assert self._val is not None
        suited = layout.suits(self._val.shards.entries)
        return [video for video in videos if suited[video]]
