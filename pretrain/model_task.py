"""What the tasks that train eventcap's own models share: saving the model, and scoring it."""

from pathlib import Path
from typing import Protocol

from eventcap.core.distributed.world import World
from eventcap.models.folder import save_model
from eventcap.models.protocol import TrainedModel
from eventcap.training.task import CaptionPair, Inputs, StateOf, Task


class ScoresModels(Protocol):
    """What a task needs of `Validator` in finetune/validation.py."""

    best_by: str
    captions: list[CaptionPair]

    def scores(self, model: TrainedModel, world: World) -> dict[str, float]: ...

    def close(self) -> None: ...


class ModelTask(Task[Inputs]):
    model: TrainedModel
    validator: ScoresModels | None = None  # without one, validation computes only the losses
    scored_part: TrainedModel | None = None  # what the validator scores, if not all of `model`

    def validation_scores(self, world: World) -> dict[str, float]:
        return self.validator.scores(self.scored_part or self.model, world) if self.validator else {}

    def validation_captions(self) -> list[CaptionPair]:
        return self.validator.captions if self.validator else []

    def save_model(self, folder: Path, state_of: StateOf) -> None:
        save_model(self.model, folder, state_of)

    def close(self) -> None:
        if self.validator:
            self.validator.close()
