"""Wrapping a model folder as an MLflow pyfunc model, with all that another environment needs to run it."""

import logging
import re
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from eventcap.core.store.contents import copy_model
from eventcap.inference.serving import ServedModel
from eventcap.models.folder import METHODS, read_config
from eventcap.models.plugin import GROUP, find_entry_point
from eventcap.models.stored import PYFUNC_ARTIFACT

# The packages that serving imports. Training needs more, and a model adds its own, as for video files.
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
    # Drop local version labels, such as torch's +cpu, which package indexes do not have.
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in (*REQUIREMENTS, *served.requirements)]
    logger = logging.getLogger("mlflow.models.signature")
    logger.disabled = not served.answers  # silence that warning for a model that is not meant to caption
    try:
        with TemporaryDirectory() as scratch:
            code, needs = _plugin(read_config(model)[1].method, Path(scratch))
            mlflow.pyfunc.save_model(
                str(out),
                python_model=str(_PACKAGE / "registry" / "pyfunc_model.py"),
                artifacts={PYFUNC_ARTIFACT: str(copy_model(model, Path(scratch, PYFUNC_ARTIFACT)))},
                code_paths=[str(_copy_package(Path(scratch, "eventcap"))), *code],
                input_example=[example.model_dump(exclude_none=True)],
                pip_requirements=[*pins, *needs],
            )
    finally:
        logger.disabled = False


def _plugin(method: str, scratch: Path) -> tuple[list[str], list[str]]:
    """The code and the requirements of the installed package that adds a method, if one does.

    The version carries this code, as it does eventcap's, with just enough metadata for its entry point.
    """
    if method in METHODS:
        return [], []
    entry = find_entry_point(method, "The model")
    package, source = entry.dist, find_spec(entry.module.partition(".")[0])
    assert package and source
    metadata = scratch / f"{re.sub(r'[-.]', '_', package.name)}-{package.version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {package.name}\nVersion: {package.version}\n", "utf-8")
    (metadata / "entry_points.txt").write_text(f"[{GROUP}]\n{entry.name} = {entry.value}\n", "utf-8")
    needs = [each for each in package.requires or () if not re.match(r"(?i)eventcap(?![\w.-])", each)]
    return [*(source.submodule_search_locations or [str(source.origin)]), str(metadata)], needs


def _copy_package(copy: Path) -> Path:
    """Copy eventcap's source into a version, since `pip install eventcap` could fetch anyone's package.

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
