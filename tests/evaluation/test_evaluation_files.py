"""Reading and writing predictions."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventcap.core.errors import EventcapError
from eventcap.core.types import Prediction
from eventcap.datasets.annotations.predictions import read_predictions, write_predictions

EVENT = {"sentence": "A man.", "timestamp": [1, 2.5]}
numbers = st.floats(allow_nan=False, allow_infinity=False)


@given(
    st.dictionaries(
        st.text(), st.lists(st.builds(Prediction, numbers, numbers, st.text(), numbers)), min_size=1
    )
)
def test_what_is_written_is_read_back(tmp_path_factory, predictions):
    path = tmp_path_factory.mktemp("round") / "predictions.json"
    write_predictions(predictions, path)
    assert read_predictions(path) == predictions
    assert json.loads(path.read_bytes()).keys() == {"version", "results", "external_data"}


@pytest.mark.parametrize(
    "content",
    [
        {"results": {"v": [EVENT]}},
        {"v": [EVENT]},
        {"version": "VERSION 1.0", "external_data": {"used": False}, "v": [EVENT]},
        {"v": EVENT},
        {"v": [{"caption": "A man.", "segment": ["1", "2.5"], "score": 1}]},
        {"v": {"duration": 9, "timestamps": [[1, 2.5]], "sentences": ["A man."]}},
        [{"video_id": "v", **EVENT}],
    ],
)
def test_near_misses(write, content):
    assert read_predictions(write("p.json", content)) == {"v": [Prediction(1, 2.5, "A man.")]}


@pytest.mark.parametrize(
    "content", [{"7": "A man."}, {"7": ["A man."]}, [{"image_id": 7, "caption": "A man."}]]
)
def test_only_clips_may_lack_times(write, content):
    path = write("p.json", content)
    assert read_predictions(path, timed=False) == {"7": [Prediction(0, 0, "A man.")]}
    with pytest.raises(EventcapError, match=r"video 7.*timestamp"):
        read_predictions(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("some text, and more", "not a known"),
        ({"results": {}}, "lists no videos"),
        ([EVENT | {"film": "v"}], "no column 'video'"),
        ({"v": None}, "video v has None in place of an event"),
        ({"v": [EVENT, {"timestamp": [1, 2]}]}, "video v has no 'sentence'"),
        ({"v": [EVENT | {"sentence": ["A", "man"]}]}, "video v has no 'sentence' that is text"),
        ({"v": [EVENT | {"timestamp": [1, 2, 3]}]}, "a timestamp of video v should be"),
        ({"v": [EVENT | {"timestamp": [1, float("nan")]}]}, "a time in video v"),
        ({"v": [EVENT | {"confidence": "high"}]}, "a confidence in video v"),
        ({"v": {"timestamps": [[1, 2]], "sentences": []}}, "video v has 1 timestamp but 0 sentences"),
    ],
)
def test_faults_name_the_file_and_the_video(write, content, message):
    with pytest.raises(EventcapError, match=rf"p\.json: .*{message}"):
        read_predictions(write("p.json", content))
