"""Dense captioning from captions without timestamps (EC-SL), as a task of the loop."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from eventcap.core.distributed.world import World
from eventcap.core.errors import EventcapError
from eventcap.core.refusals import refuse
from eventcap.datasets.frames import Span
from eventcap.datasets.sampling.caption_lengths import report_cut_captions
from eventcap.datasets.sampling.feed import BatchKind, Feed
from eventcap.datasets.sampling.mixture import Data, Source
from eventcap.datasets.text import PAD, tokenize
from eventcap.models.ecsl.grouping import windows
from eventcap.models.ecsl.localiser import Match
from eventcap.models.ecsl.model import EcslModel
from eventcap.models.ecsl.network import Videos
from eventcap.models.ecsl.predict import place_sentences, regroup
from eventcap.pretrain.model_task import ModelTask
from eventcap.training.task import Batch, ForwardPass, NoGradPass
from eventcap.weakly.losses import concept_weights
from eventcap.weakly.negatives import GlobalBatch, Pairs
from eventcap.weakly.new_model import new_model
from eventcap.weakly.objective import choose, losses
from eventcap.weakly.proposals import ProposalTable, stack_spans
from eventcap.weakly.rows import UntimedReader, UntimedRow, UntimedRows
from eventcap.weakly.settings import WeaklySettings
from eventcap.weakly.validation import make_weak_validator

FIRST_WINDOWS = (4, 3, 2)  # quarters, thirds and halves
_NEARLY_WHOLE = 0.9  # a proposal that covers this share of its video is logged as whole
_MOST_SENTENCES = 32  # in one row of a batch; a video with more takes several rows, to bound the memory
_MOST_VALIDATION_ROWS = 32


class WeakSupervision(ModelTask[UntimedRows]):
    model: EcslModel

    def __init__(self, data: Data, settings: WeaklySettings, preset: str, seed: int) -> None:
        if settings.contrastive_weight and settings.batch_size == 1:
            raise EventcapError(
                "A sentence's negatives come from its batch, so that needs 2 rows or more. "
                "Raise --batch-size."
            )
        self.model, shares = new_model(data.train, settings, preset, seed)
        self._network, self._data, self._settings = self.model.module, data, settings
        self.vocabulary = self.model.vocabulary
        self.concept_weights = concept_weights(shares)
        self.loss_weights = {  # Eq. 19
            "captioning": settings.captioning_weight,
            "localisation": settings.localisation_weight,
            "contrastive": settings.contrastive_weight,
            "mil": settings.mil_weight,
        }
        self.validator = make_weak_validator(data.val, settings)
        self.best_by = settings.best_by if data.val else None
        for source in data.train.sources:
            if settings.contrastive_weight and np.count_nonzero(source.shards.entries.captions) == 1:
                refuse(
                    "no-negatives",
                    f"{source.shards.label} has one captioned video, so its sentences have no negatives, "
                    "and the localiser cannot learn from them.",
                    "Add more videos.",
                )
        report_cut_captions(data.train, tokenize, settings.network.max_words, "weakly.network.max_words")

        self._train: list[UntimedReader] = []
        sentences = 0
        for source in data.train.sources:
            self._train.append(UntimedReader(source.shards, self.model, first_key=sentences))
            sentences = self._train[-1].keys.stop
        kinds = [BatchKind("weakly", 1, self._rows_a_video)]
        self._feed = Feed(data.train, kinds, seed=seed, steps=settings.steps, batch_size=settings.batch_size)

        # The table starts with the whole video under `fresh_proposals`, and else with the paper's windows.
        first = windows(settings.network.frames, [1] if settings.fresh_proposals else FIRST_WINDOWS)
        self.proposals = ProposalTable(sentences, first, settings.network.proposals)
        self.module = nn.ModuleDict({"network": self._network, "proposals": self.proposals})
        self._global_batch: GlobalBatch | None = None  # only while a training step is under way
        # What this rank's micro-batches have found in the step under way.
        self._renewed: dict[int, list[Span]] = {}
        self._figures: Counter[str] = Counter()

    def batch(self, step: int, rows: range) -> Batch[UntimedRows]:
        _, source, draws = self._feed.draw(step, rows)
        reader, settings = self._train[source], self._settings
        entries = reader.shards.entries
        drawn = [reader.row(d.video, d.part, self._rows_for(entries[d.video].captions)) for d in draws]
        batch = self._batch(drawn, warming_up=step < round(settings.whole_video_warmup * settings.steps))
        return replace(batch, source=self._data.train.logged_name(source))

    def begin_step(self, world: World, no_grad_pass: NoGradPass[UntimedRows]) -> None:
        self._global_batch = GlobalBatch(world, no_grad_pass(self._pairs))

    def forward(self, inputs: UntimedRows) -> ForwardPass:
        network = self._network
        videos = network.encode(inputs.features)
        fresh = self._fresh_proposals(inputs, videos)
        choice = choose(network, videos, inputs.sentences, self._candidates(inputs, fresh))
        terms, match = losses(
            network, videos, inputs, choice, self.concept_weights, self._settings, self._global_batch
        )
        if inputs.warming_up:  # whole-video proposals would teach the localiser that a sentence is everywhere
            terms["localisation"] = 0 * terms["localisation"]
        if network.training:
            self._renewed |= dict(
                zip(inputs.keys.tolist(), fresh or self._propose(inputs, match), strict=True)
            )
            self._figures.update(_figures(choice.spans, match))
        words, present = inputs.sentences.words, inputs.sentences.words != PAD
        outputs = {
            "frames": videos.states,
            "frame_mask": words.new_ones(videos.states.shape[:2], dtype=torch.bool),
            "video_ids": inputs.row_ids,
            "event_rows": inputs.sentences.rows,
            "event_spans": choice.spans,  # no times are read, so a sentence's event is its chosen proposal
            "caption_events": torch.arange(len(words), device=words.device),
            "text": network.captioner.embed(words) * present[..., None],
            "text_mask": present,
        }
        return ForwardPass(terms, outputs)

    def finish_step(self, world: World) -> dict[str, float]:
        """Store the step's proposals. They change only here, so the number of ranks cannot affect them."""
        totals: Counter[str] = Counter()
        for renewed, figures in world.gather((self._renewed, self._figures)):
            self.proposals.renew(renewed)
            totals.update(figures)
        self._global_batch, self._renewed, self._figures = None, {}, Counter()
        sentences = totals.pop("sentences")
        return {name: total / sentences for name, total in totals.items()}

    def validation_batches(self, world: World, size: int) -> Iterator[Batch[UntimedRows]]:
        assert self._data.val
        reader, entries = UntimedReader(self._data.val, self.model), self._data.val.entries
        counts = (-(-entry.captions // _MOST_SENTENCES) for entry in entries)
        parts = [(video, part, count) for video, count in enumerate(counts) for part in range(count)]
        # A sentence's negatives come from its batch, so the batches are fixed to keep losses comparable.
        size = min(self._settings.batch_size, _MOST_VALIDATION_ROWS)
        for number in world.share(-(-len(parts) // size)):
            rows = [reader.row(*part) for part in parts[number * size : (number + 1) * size]]
            batch = self._batch(rows, warming_up=False)
            has_negatives = len(set(batch.video_ids)) > 1
            yield batch if has_negatives else replace(batch, targets=batch.targets | {"contrastive": 0})

    def _rows_a_video(self, source: Source) -> list[int]:
        return [self._rows_for(captions) for captions in source.shards.entries.captions.tolist()]

    def _rows_for(self, captions: int) -> int:
        return -(-captions // _MOST_SENTENCES) if self._settings.shared_frames else captions

    def _batch(self, rows: Sequence[UntimedRow], warming_up: bool) -> Batch[UntimedRows]:
        inputs = replace(UntimedRows.stack(rows, len(self.model.concepts)), warming_up=warming_up)
        sentences = len(inputs.keys)
        targets = dict.fromkeys(("captioning", "localisation", "contrastive"), sentences) | {"mil": len(rows)}
        kind = "whole_videos" if warming_up else "proposals"
        return Batch(kind, inputs.row_ids, sentences, targets, inputs)

    def _pairs(self, inputs: UntimedRows) -> Pairs:
        """Preview the embeddings that `forward` will compute, with the same dropout."""
        network, states = self._network, None
        videos = network.encode(inputs.features)
        if network.settings.word_features != "embedding":  # hidden states and logits depend on the proposal
            candidates = self._candidates(inputs, self._fresh_proposals(inputs, videos))
            states = choose(network, videos, inputs.sentences, candidates).states
        match = network.match(videos, inputs.sentences, states)
        return Pairs(inputs.video_ids, match.video, match.sentence)

    @torch.no_grad()
    def _fresh_proposals(self, inputs: UntimedRows, videos: Videos) -> list[list[Span]] | None:
        """The localiser's present proposals. Validation always needs them, since it stores none."""
        if self._network.training and not self._settings.fresh_proposals:
            return None
        return self._propose(inputs, self._network.match(videos, inputs.sentences))

    def _candidates(self, inputs: UntimedRows, fresh: list[list[Span]] | None) -> Tensor:
        if inputs.warming_up:
            return self._network.whole_video(inputs.sentences)
        parts = [stack_spans(fresh).to(inputs.keys.device)] if fresh else []
        if self._network.training:
            parts.append(self.proposals.look_up(inputs.keys))
        return torch.cat(parts, dim=1)

    def _propose(self, inputs: UntimedRows, match: Match) -> list[list[Span]]:
        """Each sentence's proposals, in frames: from change points, or else from grouping."""
        network, settings = self._network, self._settings.network
        if not settings.change_points:
            return [
                [proposal.span for proposal in each] for each in regroup(network, match, settings.proposals)
            ]
        rows = inputs.sentences.rows.tolist()
        placed = place_sentences(network, inputs.segments, match.sentence, rows, settings.proposals)
        return [
            [inputs.segments[row].in_frames(placement.span, settings.frames) for placement in each]
            for row, each in zip(rows, placed, strict=True)
        ]


@torch.no_grad()
def _figures(spans: Tensor, match: Match) -> dict[str, float]:
    """Figures to log, summed over the sentences. Their means near 1 show a collapse onto the whole video."""
    weights = match.frame_weights
    frames = weights.shape[1]
    lengths = (spans[:, 1] - spans[:, 0]) / frames
    return {
        "sentences": len(spans),
        "proposal_length": lengths.sum().item(),
        "proposal_whole": (lengths >= _NEARLY_WHOLE).sum().item(),
        "frame_spread": torch.special.entr(weights).sum(dim=1).exp().sum().item() / frames,
    }
