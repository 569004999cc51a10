"""Running the network step by step, as decoding does. Each step is planned when it is taken."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

from torch import Tensor

from eventcap.core.tensors import Bundle
from eventcap.models.uedvc.network import UEDVC, CaptionOutputs, EncodedVideo, EventOutputs, KVCache
from eventcap.models.uedvc.planner import History, Planner
from eventcap.models.uedvc.rows import Blocks, Rows
from eventcap.models.uedvc.span_scorer import ScoredSpans

_Plan = TypeVar("_Plan")


@dataclass(frozen=True)
class DecodingCache:
    """What the next step needs from the earlier ones. Its tables grow in place, so use it only once."""

    kv_cache: KVCache
    history: History

    def reordered(self, blocks: Tensor) -> Self:
        """Keep the given blocks, and forget any [MASK], which has now been filled."""
        return replace(self, history=self.history.reordered(blocks.numpy()))


class Reader:
    """A network with a batch of videos, whose frames it encodes once. `for_events` prepares detection too."""

    def __init__(self, network: UEDVC, rows: Rows, for_events: bool = False) -> None:
        self.network, self.rows, self._for_events = network, rows, for_events
        self._planner = Planner(network.settings, rows, network.device)

    def captions(
        self, blocks: Blocks, cache: DecodingCache | None = None
    ) -> tuple[CaptionOutputs, DecodingCache]:
        plan, history = self._planner.captions(blocks, cache.history if cache else None)
        outputs = self.network.read_captions(self._video, self._sent(plan), cache.kv_cache if cache else None)
        return outputs, DecodingCache(outputs.kv_cache, history)

    def events(
        self, blocks: Blocks, cache: DecodingCache | None = None
    ) -> tuple[EventOutputs, DecodingCache]:
        plan, history = self._planner.sequences(blocks, cache.history if cache else None)
        outputs = self.network.read_events(self._video, self._sent(plan), cache.kv_cache if cache else None)
        return outputs, DecodingCache(outputs.kv_cache, history)

    def spans(self) -> list[ScoredSpans]:
        """The span scorer's results for the timelines, in their order, and a few videos at a time."""
        return [self.network.score_spans(self.rows, plan) for plan in self._sent(self._planner.timelines())]

    @cached_property
    def _video(self) -> EncodedVideo:
        return self.network.encode_video(self.rows, self._sent(self._planner.video(self._for_events)))

    def _sent(self, plan: _Plan) -> _Plan:
        return Bundle.of(plan).to(self.network.device).content
