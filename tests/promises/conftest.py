import tempfile

import pytest
import released


@pytest.fixture(scope="module", params=released.RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def released_folder(release, tmp_path_factory):
    """The current folder, and the MLflow store, are the ones that the release left behind."""
    folder = tmp_path_factory.mktemp("released")
    released.unpack(release, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder / released.STORE}")
        # Models that are fetched by address are cached there, and an earlier copy would hide a fault.
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("cache")))
        yield folder
