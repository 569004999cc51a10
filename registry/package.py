"""Wrapping a model folder as an MLflow pyfunc model, with all that another environment needs to run it."""

import logging
import shutil
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from eventcap.core.store.contents import copy_model
from eventcap.inference.serving import ServedModel
from eventcap.models.stored import PYFUNC_ARTIFACT

# The packages that serving imports. Training and raw video need more.
REQUIREMENTS = (
    "filelock",
    "lazy_loader",
    "mlflow",
    "numpy",
    "pillow",
    "psutil",
    "pydantic",
    "regex",
    "rich",
    "safetensors",
    "torch",
)
_PACKAGE = Path(__file__).resolve().parent.parent
_SOURCE_FILES = ["*.py", "*.html", "*.css", "*.js", "*.yaml", "*.sbatch"]


def save_pyfunc(model: Path, out: Path) -> None:
    import mlflow.pyfunc

    served = ServedModel(model)
    example = served.example()
    if served.answers:
        served([example])  # MLflow runs the example too, but only warns if it fails
    logger = logging.getLogger("mlflow.models.signature")
    logger.disabled = not served.answers  # silence that warning for a model that is not meant to caption
    try:
        with TemporaryDirectory() as scratch:
            mlflow.pyfunc.save_model(
                str(out),
                python_model=str(_PACKAGE / "registry" / "pyfunc_model.py"),
                artifacts={PYFUNC_ARTIFACT: str(copy_model(model, Path(scratch, PYFUNC_ARTIFACT)))},
                code_paths=[str(_copy_package(Path(scratch, "eventcap")))],
                input_example=[example.model_dump(exclude_none=True)],
                # Drop local version labels, such as torch's +cpu, which package indexes do not have.
                pip_requirements=[
                    f"{name}=={version(name).partition('+')[0]}"
                    for name in (*REQUIREMENTS, *served.requirements)
                ],
            )
    finally:
        logger.disabled = False


def _copy_package(copy: Path) -> Path:
    """Copy eventcap's source for a version to carry, since the name on a package index could be anyone's.

    Only source files are copied: in a clone, the package's folder also holds tests, runs and environments.
    """
    folders = [_PACKAGE, _PACKAGE / "datasets"]  # the second has no __init__.py
    for folder in folders:
        folders += [file.parent for file in folder.glob("*/__init__.py")]
        target = copy / folder.relative_to(_PACKAGE)
        target.mkdir(parents=True)
        for pattern in (
            ["__init__.py", "__init__.pyi", "__main__.py"] if folder == _PACKAGE else _SOURCE_FILES
        ):
            for file in folder.glob(pattern):
                shutil.copyfile(file, target / file.name)
    return copy
