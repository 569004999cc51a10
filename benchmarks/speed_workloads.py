"""What speed.py times: training steps and decoding, ours and the baseline's, at the paper's size."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import h5py
import numpy as np
import torch
from plain_uedvc import PlainUEDVC

import eventcap
from eventcap.core.distributed.world import join_world
from eventcap.core.precision import computing_in
from eventcap.core.types import Precision
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.text import END, SPECIAL_TOKENS, Vocabulary
from eventcap.finetune.task import Finetuning
from eventcap.inference.predictor import Predictor
from eventcap.launch.resolve import open_data
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.protocol import VideoInput
from eventcap.models.uedvc.model import UedvcModel
from eventcap.models.uedvc.network import UEDVC, Role, UedvcNetwork
from eventcap.models.uedvc.rows import Rows
from eventcap.models.uedvc.settings import ModelSettings
from eventcap.pretrain.masked_task import MaskedTask
from eventcap.pretrain.task import Pretraining
from eventcap.training.engine import Engine, OptimizerState
from eventcap.training.loader import BatchPlan, load_steps
from eventcap.training.settings import LoopSettings
from eventcap.training.task import Batch

FRAMES, FEATURE_WIDTH, VOCABULARY = 100, 500, 5751
EVENTS, WORDS = 4, 14  # that a video gets when decoding: ActivityNet's means, rounded up
_VIDEOS = 512

Stage = Literal["pretrain", "finetune"]


class Done(NamedTuple):
    """One step, or one batch of decoding."""

    units: float  # captions in pretraining, targets in fine-tuning, and videos in decoding
    waited: float = 0.0  # seconds, for data
    operations: float = 0  # useful ones


Workload = Iterator[Done]


@dataclass(frozen=True)
class Bench:
    shards: Path
    vocabulary: Vocabulary
    captions: int  # a step
    precision: Precision
    settings: dict[str, object]  # any others, by dotted name

    def ours(self, preset: str, stage: Stage) -> Workload:
        """As the loop takes a step, without its logging."""
        task, settings = self._task(preset, stage)
        world = join_world()
        plan = BatchPlan.make(settings, world)
        engine = Engine(task, settings, plan, world, 0, OptimizerState())
        loader = load_steps(task, range(settings.steps), plan.rows(), settings.workers, world.device)
        for step in range(settings.steps):
            started = time.perf_counter()
            batches = next(loader)
            waited = time.perf_counter() - started
            engine.step(step, batches)
            yield Done(
                sum(_units(batch, stage) for batch in batches), waited, sum(b.operations for b in batches)
            )

    def plain(self, stage: Stage) -> Workload:
        network = PlainUEDVC(self.design("paper"), FEATURE_WIDTH, VOCABULARY)
        return self.padded(network, lambda rows: network.loss(rows, causal=stage == "finetune"), stage)

    def padded(
        self, network: torch.nn.Module, loss: Callable[[Rows], torch.Tensor], stage: Stage
    ) -> Workload:
        """A plain loop over the rows that `paper` gets."""
        task, settings = self._task("paper", stage)
        world = join_world()
        rows = BatchPlan.make(settings, world).rows()
        optimizer = torch.optim.Adam(network.to(world.device).parameters(), lr=1e-4)
        for [batch] in load_steps(task, range(settings.steps), rows, settings.workers, world.device):
            with computing_in(self.precision, world.device):
                value = loss(batch.inputs.to(world.device))
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield Done(_units(batch, stage))

    def our_decoding(self, videos: int) -> Workload:
        """As `predict` does it. The weights are untrained, so they are kept from ending or repeating."""
        model = self._model(
            self.design("base").model_copy(update={"max_words": WORDS, "span_scorer": False}), "joint"
        )
        network = model.networks["joint"].module.to(join_world().device).eval()
        assert network.event.pointer
        network.text.output_bias.data[END] = network.event.pointer.stop.bias.data[0] = -1e4
        network.event.classifier.register_forward_hook(lambda _, __, out: 1e3 * torch.randn_like(out))
        shards, settings = Shards([self.shards]), DecodingSettings(max_events=EVENTS, batch_size=videos)
        while True:
            found = Predictor(model, settings).predict(
                [VideoInput(shards.features(n), 1) for n in range(videos)]
            )
            words = sum(len(event.sentence.split()) for events in found for event in events)
            assert words > 0.9 * videos * EVENTS * WORDS
            yield Done(words / (EVENTS * WORDS))  # a span may repeat by chance, which ends its video

    def plain_decoding(self, videos: int) -> Workload:
        device = join_world().device
        network = PlainUEDVC(self.design("paper"), FEATURE_WIDTH, VOCABULARY).to(device).eval()
        features = torch.randn(videos, FRAMES, FEATURE_WIDTH, device=device)
        while True:
            yield Done(len(network.detect_and_describe(features, EVENTS, WORDS).tolist()) // EVENTS)

    def design(self, preset: str) -> ModelSettings:
        return eventcap.load_config(train=self.shards, preset=preset, settings=self.settings).model

    def _task(self, preset: str, stage: Stage) -> tuple[MaskedTask, LoopSettings]:
        """Batches of captions alone: the baseline has no others to compare with."""
        manifest = Shards([self.shards]).manifests[0]
        shared = self.design(preset).shared_frames
        rows = round(self.captions * manifest.videos / manifest.captions) if shared else self.captions
        ours = {"pretrain.lambda": 1, f"{stage}.batch_size": rows, f"{stage}.precision": self.precision}
        ours["pretrain.generative"] = 0  # the baseline has only the masked tasks
        if stage == "pretrain":
            ours["model.next_word"] = False  # its layer would only add to their work
        ours[f"{stage}.micro_batch_size"] = rows  # the authors' code takes a step in one pass, so all do
        config = eventcap.load_config(train=self.shards, preset=preset, settings=ours | self.settings)
        data = open_data(config)
        if stage == "pretrain":
            model = self._model(config.model, "pretrained")
            return Pretraining(model, data, config.pretrain, 0), config.pretrain
        model = self._model(config.model, "captioner")
        return Finetuning(model, "captioning", data, config.finetune, 0), config.finetune

    def _model(self, design: ModelSettings, role: Role) -> UedvcModel:
        torch.manual_seed(0)
        spaces = (Shards([self.shards]).feature_space,)
        network = UedvcNetwork(UEDVC(design, [FEATURE_WIDTH], VOCABULARY), self.vocabulary, spaces)
        return UedvcModel(preset="base", networks={role: network}, training_duration=1)


def make_bench(
    annotations: Path, folder: Path, captions: int, precision: Precision, settings: dict[str, object]
) -> Bench:
    """The annotations give the vocabulary, and their first videos the captions. The features are noise."""
    videos = json.loads(annotations.read_text())
    texts = (sentence for video in videos.values() for sentence in video["sentences"])
    words = Vocabulary().extended(texts, VOCABULARY - len(SPECIAL_TOKENS)).tokens
    vocabulary = Vocabulary((*words, *(f"unused{number}" for number in range(VOCABULARY - len(words)))))

    some, rng = dict(islice(videos.items(), _VIDEOS)), np.random.default_rng(0)
    (folder / "videos.json").write_text(json.dumps(some))
    with h5py.File(folder / "features.h5", "w") as file:
        for name in some:
            file[name] = rng.standard_normal((FRAMES, FEATURE_WIDTH), dtype=np.float32)
    shards = eventcap.prepare(folder / "videos.json", features=folder / "features.h5", out=folder / "shards")
    return Bench(shards, vocabulary, captions, precision, settings)


def _units(batch: Batch[Rows], stage: Stage) -> int:
    return batch.captions if stage == "pretrain" else batch.targets["captioning"]
