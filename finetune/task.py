"""Fine-tuning (UEDVC, section 3.3): event detection, event captioning, or both in one network."""

from dataclasses import replace

from eventcap.core.errors import EventcapError
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.finetune.settings import FinetuneSettings, Goal
from eventcap.finetune.validation import make_validator
from eventcap.models.uedvc.model import UedvcModel
from eventcap.models.uedvc.network import Role
from eventcap.pretrain.causal_rows import CausalLayouts, causal_layouts
from eventcap.pretrain.masked_task import MaskedTask, RowLayout

ROLES: dict[Goal, Role] = {"detection": "detector", "captioning": "captioner", "both": "joint"}


def choose_goal(asked: Goal | None, train: Mixture) -> Goal:
    goal = asked or ("both" if train.has_timed_events else "captioning")
    if goal != "detection":
        train.require_captions()
    if goal != "captioning" and not train.has_timed_events:
        raise EventcapError(
            f"{train.label} has no timed events to learn detection from. Use --task captioning, or --stitch."
        )
    return goal


class Finetuning(MaskedTask):
    def __init__(
        self, model: UedvcModel, goal: Goal, data: Data, settings: FinetuneSettings, seed: int
    ) -> None:
        network = model.networks[ROLES[goal]]
        design = network.module.settings
        layouts = _layouts(goal, causal_layouts(design, settings.mask_rate), design.shared_frames)
        super().__init__(model, ROLES[goal], data, settings, seed, layouts)
        self.loss_weights = settings.causal_weights() | ({} if goal == "both" else {"detection": 1.0})

        # Validation judges the network without guidance, with which even an untrained one would score well.
        self.scored_part = replace(model, networks={ROLES[goal]: replace(network, phrases={})})
        self.validator = make_validator(data.val, goal, settings)
        if self.validator:
            self.best_by = self.validator.best_by


def _layouts(goal: Goal, causal: CausalLayouts, shared_frames: bool) -> list[RowLayout]:
    if goal == "both" and shared_frames:
        return [causal.joint]
    detection = {"detection": 1.0, "captioning": 0.0, "both": 0.5}[goal]
    return [
        replace(causal.detection, probability=detection),
        replace(causal.captioning, probability=1 - detection),
    ]
