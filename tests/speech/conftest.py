from itertools import permutations

import pytest
from speech_cases import CAPTIONS, story_shards, write_t5


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return write_t5(tmp_path_factory.mktemp("pretrained") / "tiny-t5")


@pytest.fixture(scope="session")
def stories(tmp_path_factory):
    """Shards with the four events in every order but that of CAPTIONS, which is left for testing."""
    return story_shards(tmp_path_factory.mktemp("stories"), list(permutations(CAPTIONS))[1:])
