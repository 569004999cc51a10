"""The settings of `adapt`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from eventcap.core.settings import Probability
from eventcap.models.describer.model import DEFAULT_DESCRIBER
from eventcap.models.sentence_embedder import DEFAULT_EMBEDDER
from eventcap.training.settings import LoopSettings

Score = Literal["merit", "loss", "cider", "rouge_l", "meaning", "own_event"]


class AdaptSettings(LoopSettings):
    steps: PositiveInt = 1000
    epochs: PositiveFloat | None = 2
    batch_size: PositiveInt = 4
    learning_rate: PositiveFloat = 5e-4
    decay: Literal["cosine", "linear", "trapezoid", "none"] = "linear"

    describer: Annotated[str, Field(min_length=1)] = DEFAULT_DESCRIBER
    prompt: str | None = None  # the user's own question, as for `caption`
    rank: PositiveInt = 8
    layers: Annotated[float, Field(gt=0, le=1)] = 0.5  # the share of the language model's, from the top
    tailr_gamma: Probability = 0.1  # a word that the describer finds this likely is learned at half weight
    best_by: Score | None = None  # None means merit, which is the verdict
    embedder: str = DEFAULT_EMBEDDER  # compares captions by their meaning
    cache: Path | None = None  # the folder for the pictures' tokens; None is one in the run folder

    @model_validator(mode="before")
    @classmethod
    def _steps_replace_default_epochs(cls, values: Any) -> Any:
        return {"epochs": None} | values if isinstance(values, dict) and "steps" in values else values
