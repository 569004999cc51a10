"""What a model's input was like in training, so that prediction can match it."""

from eventcap.core.tensors import Standardizing
from eventcap.core.types import FeatureSpace
from eventcap.datasets.frames import Features
from eventcap.models.ecsl.model import EcslModel
from eventcap.models.language.model import LanguageModel
from eventcap.models.protocol import TrainedModel
from eventcap.models.uedvc.model import UedvcModel


def trained_on_windows(model: TrainedModel) -> bool:
    """Whether to read a long video in windows. Only a model without that setting goes by its preset."""
    uedvc = model.detector if isinstance(model, LanguageModel) else model
    if isinstance(uedvc, UedvcModel) and (network := uedvc.detector or uedvc.captioner):
        settings = network.module.settings
        if "train_on_windows" in settings.model_fields_set:
            return settings.train_on_windows
    return model.preset != "paper"


def training_statistics(model: TrainedModel, space: FeatureSpace) -> tuple[Features, Features] | None:
    """The mean and standard deviation of these visual features in training, if the model keeps them."""
    if not space.width or (module := _standardizer(model, space)) is None:
        return None
    mean, std = (each[: space.width].float().cpu().numpy() for each in (module.mean, module.std))
    return (mean, std) if mean.any() or (std != 1).any() else None


def _standardizer(model: TrainedModel, space: FeatureSpace) -> Standardizing | None:
    return model.module if isinstance(model, EcslModel) else model.standardizer(space)
