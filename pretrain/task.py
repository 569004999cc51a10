"""Pretraining (UEDVC, section 3.3): a batch has three modalities with probability λ, or else two.

A batch trains either the paper's masked tasks, or generative ones, which are fine-tuning's own objectives.
"""

from dataclasses import replace
from functools import partial

from eventcap.core.console import say
from eventcap.core.errors import EventcapError
from eventcap.core.refusals import refuse
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.models.uedvc.model import UedvcModel
from eventcap.models.uedvc.network import UedvcNetwork
from eventcap.pretrain.causal_rows import causal_layouts
from eventcap.pretrain.masked_task import MaskedTask, RowLayout
from eventcap.pretrain.masking import three_modality_row, two_modality_row
from eventcap.pretrain.settings import PretrainSettings


class Pretraining(MaskedTask):
    def __init__(self, model: UedvcModel, data: Data, settings: PretrainSettings, seed: int) -> None:
        network, share = model.networks["pretrained"], _three_modality_share(settings, data.train)
        design = network.module.settings
        _refuse_unused_settings(settings, design.all_targets)
        causal = causal_layouts(design, settings.mask_rate)
        # With shared frames, a batch of captions can train detection too at little extra cost.
        with_text = (
            causal.joint if design.shared_frames and data.train.has_timed_events else causal.captioning
        )
        kinds = (
            (1 - settings.generative, _masked_layouts(network, settings)),
            (settings.generative, (with_text, causal.detection)),
        )
        layouts = [
            replace(layout, name=name, probability=kind_share * modality_share)
            for kind_share, pair in kinds
            for layout, name, modality_share in zip(
                pair, ("three_modality", "two_modality"), (share, 1 - share), strict=True
            )
        ]
        model = replace(model, generative=settings.teaches_both_goals(design))
        super().__init__(model, "pretrained", data, settings, seed, layouts)
        self.loss_weights = {
            "mlm": settings.mlm_weight,
            "mvfr": settings.mvfr_weight,
            "mefm": settings.mefm_weight,
            **(settings.causal_weights() if settings.generative else {}),
        }


def _masked_layouts(network: UedvcNetwork, settings: PretrainSettings) -> tuple[RowLayout, RowLayout]:
    """The paper's two kinds of batch: MLM with MVFR, and MEFM."""
    rate, words = settings.mask_rate, len(network.vocabulary)
    return (
        RowLayout(
            "three_modality",
            partial(three_modality_row, rate=rate, vocabulary_size=words, mvfr=settings.mvfr),
            caption_losses={"mlm": "words"} | ({"mvfr": "frames"} if settings.mvfr else {}),
        ),
        RowLayout(
            "two_modality",
            partial(two_modality_row, rate=rate),
            event_losses={"mefm": "events"} | ({"spans": "spans"} if network.module.scorer else {}),
        ),
    )


def _refuse_unused_settings(settings: PretrainSettings, all_targets: bool) -> None:
    of_masked_tasks = {"mvfr", "mlm_weight", "mvfr_weight", "mefm_weight"}
    if all_targets:  # otherwise generative batches choose their targets at this rate too
        of_masked_tasks.add("mask_rate")
    if settings.generative == 1 and (
        changed := settings.model_dump(include=of_masked_tasks, exclude_defaults=True)
    ):
        refuse(
            "unused-settings",
            f"pretrain.{next(iter(changed))} is a setting of the masked tasks, which no batch trains.",
            "For the paper's tasks, pass --set pretrain.generative=0 pretrain.lambda=0.5.",
        )


def _three_modality_share(settings: PretrainSettings, train: Mixture) -> float:
    asked = settings.lambda_
    if asked > 0:
        train.require_captions()
    if asked < 1 and not train.has_timed_events:
        events, text = ("detection", "captions") if settings.generative else ("MEFM", "MLM and MVFR")
        if asked == 0:
            raise EventcapError(
                f"--lambda 0 trains {events} alone, and {train.label} has no timed events for it."
            )
        say(
            f"Clips have no boundaries for {events} to learn, so every batch trains {text}. "
            "--stitch gives them some."
        )
        return 1.0
    return asked
