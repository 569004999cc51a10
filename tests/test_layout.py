import ast
import graphlib
import tomllib

import pytest
from helpers import ROOT

import eventcap
from eventcap.launch.stages import STAGES
from eventcap.training.settings import LoopSettings

# From the top down. A folder imports only from itself and from those after it.
LAYERS = [
    "launch",
    "tune",
    "weakly",
    "finetune",
    "pretrain",
    "registry",
    "inference",
    "evaluation",
    "video",
    "models",
    "training",
    "datasets",
    "core",
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names if "." in node.module)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = LAYERS[: LAYERS.index(layer)]
    for path in (ROOT / layer).rglob("*.py"):
        for module in imported(path):
            package, _, rest = module.partition(".")
            assert package not in LAYERS, f"{path} imports {module} by its bare name"
            if package == "eventcap":
                assert (rest.partition(".")[0] or "launch") not in above, f"{path} imports {module}"


def test_every_folder_is_packaged():
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        path.parent.relative_to(ROOT).parts for layer in LAYERS for path in (ROOT / layer).rglob("*.py")
    }
    assert set(packages) == {"eventcap", *(".".join(("eventcap", *parts)) for parts in folders)}
    assert not (ROOT / "datasets/__init__.py").exists()  # it would hide Hugging Face's `datasets`


def test_every_public_name_resolves():
    assert [getattr(eventcap, name).__name__ for name in eventcap.__all__] == eventcap.__all__


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. `static_order` raises on a circle, and names it."""
    files = {
        ".".join(("eventcap", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
        for layer in LAYERS
        for path in (ROOT / layer).rglob("*.py")
    }
    graph = {module: set(imported(path)) & files.keys() - {module} for module, path in files.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(files)


def test_every_stage_has_its_settings_and_its_job_template():
    for name, stage in STAGES.items():
        assert issubclass(eventcap.Config.model_fields[name].annotation, LoopSettings)
        assert (ROOT / "launch/slurm" / f"{stage.slurm_template}.sbatch").exists()
