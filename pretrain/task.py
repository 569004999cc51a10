"""Pretraining (UEDVC, section 3.3): a batch has three modalities with probability λ, or else two."""

from functools import partial

from eventcap.core.console import say
from eventcap.core.errors import EventcapError
from eventcap.datasets.sampling.mixture import Data, Mixture
from eventcap.models.uedvc.model import UedvcModel
from eventcap.pretrain.masked_task import Layout, MaskedTask
from eventcap.pretrain.masking import three_modality_row, two_modality_row
from eventcap.pretrain.settings import PretrainSettings


class Pretraining(MaskedTask):
    def __init__(self, model: UedvcModel, data: Data, settings: PretrainSettings, seed: int) -> None:
        rate, words = settings.mask_rate, len(model.networks["pretrained"].vocabulary)
        share = _three_modality_share(settings.lambda_, data.train)
        layouts = [
            Layout(
                "three_modality",
                share,
                has_captions=True,
                has_events=False,
                row=partial(three_modality_row, rate=rate, vocabulary_size=words, mvfr=settings.mvfr),
            ),
            Layout(
                "two_modality",
                1 - share,
                has_captions=False,
                has_events=True,
                row=partial(two_modality_row, rate=rate),
            ),
        ]
        names = {"words": "mlm"} | ({"frames": "mvfr"} if settings.mvfr else {}) | {"events": "mefm"}
        if model.networks["pretrained"].module.scorer:
            names["spans"] = "spans"
        super().__init__(model, "pretrained", data, settings, seed, layouts, names)
        self.loss_weights = {
            "mlm": settings.mlm_weight,
            "mvfr": settings.mvfr_weight,
            "mefm": settings.mefm_weight,
        }


def _three_modality_share(asked: float, train: Mixture) -> float:
    if asked > 0:
        train.require_captions()
    if asked < 1 and not train.has_timed_events:
        if asked == 0:
            raise EventcapError(
                f"--lambda 0 trains MEFM alone, and {train.label} has no timed events for it."
            )
        say(
            "Clips have no boundaries for MEFM to learn, so every batch trains MLM and MVFR. "
            "--stitch gives them some."
        )
        return 1.0
    return asked
