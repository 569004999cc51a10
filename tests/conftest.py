import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# The tests hold results to the bit, and start more ranks than a machine has GPUs.
if not os.environ.get("EVENTCAP_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Where a local model was last seen is noted in this cache, and the tests leave the user's own alone.
_assets = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = _assets.name

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, for tests marked `real_data`."""
    folder = os.environ.get("EVENTCAP_TEST_DATA")
    if not folder:
        pytest.skip("EVENTCAP_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def mlflow_store(tmp_path_factory):
    """One real SQLite store for all tests, since making one takes seconds."""
    uri = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_MODEL_CATALOG_URI", "")
        yield uri


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """Shards of made-up features: `toy / "train"` and `toy / "val"`."""
    from toy_data import write_demo_data

    import eventcap

    folder = tmp_path_factory.mktemp("toy")
    write_demo_data(folder, {"train": 40, "val": 9})
    for split in ("train", "val"):
        eventcap.prepare(
            folder / f"{split}.json", features=folder / "features.h5", out=folder / split, feature_space="toy"
        )
    return folder
