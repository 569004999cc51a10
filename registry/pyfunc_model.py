"""The script that MLflow runs to load a registered model. Each version holds a copy, in place of a pickle."""

from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from eventcap.core.errors import EventcapError
from eventcap.inference.serving import Captions, ServedModel, Video
from eventcap.models.stored import PYFUNC_ARTIFACT


class EventcapModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self._model = ServedModel(Path(context.artifacts[PYFUNC_ARTIFACT]))

    # MLflow makes the signature from these hints. A signature of columns would refuse a duration of 30 for
    # not being 30.0, and one of tensors could not take videos of different lengths together.
    def predict(self, context: Any, model_input: list[Video], params: Any = None) -> list[Captions]:
        try:
            answers = self._model(model_input)
        except EventcapError as error:  # the server would answer any other exception with a traceback
            raise MlflowException.invalid_parameter_value(str(error)) from None
        plain: list[Any] = [answer.model_dump() for answer in answers]  # dicts, to match the JSON answer
        return plain


set_model(EventcapModel())
