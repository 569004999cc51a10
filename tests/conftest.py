import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, for tests marked `real_data`."""
    folder = os.environ.get("EVENTCAP_TEST_DATA")
    if not folder:
        pytest.skip("EVENTCAP_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()
