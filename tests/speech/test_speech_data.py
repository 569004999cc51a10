import json
import tarfile

import numpy as np
import pytest
from helpers import entry, random_features, write_hdf5, write_json
from hypothesis import given
from hypothesis import strategies as st

import eventcap
from eventcap.core.errors import EventcapError
from eventcap.core.types import Event
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.speech.features import SPEECH_WIDTH, append_speech
from eventcap.datasets.speech.narration import narrated_events, without_target
from eventcap.datasets.speech.phrases import as_speech, as_stored, words_between

SPOKEN = [(1.0, 2.5, "Add the crème."), (4.0, 6.0, "Then stir.")]
PHRASES = [{"start": start, "end": end, "text": f" {text}"} for start, end, text in SPOKEN]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": [{"start": 3, "end": 1, "text": "x"}]}, "phrase 1 of video a ends at 1 seconds, before"),
        ({"a": [{"start": 3, "text": "x"}]}, "phrase 1 of video a should have a start, an end and a text"),
        ({"a": [{"start": "soon", "end": 1, "text": "x"}]}, "the start of phrase 1 of video a should be"),
        ({"text": "No times."}, "not a list of timed phrases"),
        ("No times.", "holds no timed phrases"),
        ({"other": PHRASES}, "no transcript of a: it has those of other"),
        (
            {"a": [{"start": n * 1000, "end": n * 1000 + 900, "text": "x"} for n in (1, 2)]},
            "times in seconds",
        ),
    ],
)
def test_a_bad_transcript_is_refused_and_nothing_is_written(tmp_path, content, message):
    annotations, speech = (
        write_json(tmp_path / "a.json", {"a": entry()}),
        write_json(tmp_path / "s.json", content),
    )
    with pytest.raises(EventcapError, match=message):
        eventcap.prepare(annotations, speech=speech, out=tmp_path / "shards")
    assert not (tmp_path / "shards").exists()


def test_shards_store_speech_as_text_and_a_video_may_lack_speech_or_features(tmp_path):
    features = random_features(["v_a", "v_silent"])
    out = eventcap.prepare(
        write_json(tmp_path / "a.json", {name: entry() for name in ("v_unseen", "v_a", "v_silent")}),
        features=write_hdf5(tmp_path / "f.h5", features),
        speech=write_json(tmp_path / "s.json", {"a": PHRASES, "unseen": PHRASES, "other": PHRASES}),
        out=tmp_path / "shards",
        accept=["missing-features"],
    )
    facts = eventcap.inspect(out, verify=True)
    assert (facts["videos"], facts["with_speech"], facts["feature_width"]) == (3, 2, 6)
    with tarfile.open(out / "shard-000000.tar") as tar:
        assert json.load(tar.extractfile(tar.getnames()[1]))["speech"] == [list(each) for each in SPOKEN]
    shards = Shards([out])
    assert not shards.features(0).any()
    assert np.array_equal(shards.features(1), features["v_a"].astype(np.float16))
    heard = shards.with_speech_features(True)
    assert heard.features(1).shape == (10, heard.feature_space.width)
    assert heard.features(1)[:, -2].tolist() == [0, 1, 0, 0, 1, 1, 0, 0, 0, 0]
    assert not heard.features(2)[:, 6:].any()


def test_narration_becomes_events_that_a_detector_cannot_hear_and_no_one_is_scored_against(tmp_path):
    speech = write_json(tmp_path / "s.json", {"a": PHRASES})
    features = write_hdf5(tmp_path / "f.h5", random_features(["a"]))
    out = eventcap.prepare(features=features, speech=speech, out=tmp_path / "s", accept=["missing-durations"])
    shards = Shards([out]).with_speech_features(True)
    [reference] = shards.references(0)
    assert reference.video.events == tuple(Event(start, end, (text,)) for start, end, text in SPOKEN)
    assert shards.is_narrated and shards.annotations()[0]["a"].events == ()
    assert not shards.features(0)[:, 6:].any()


def test_subtitle_lines_are_joined_into_sentences():
    lines = [(0, 1, "First we"), (1, 2, "cut it."), (2, 3, "and then"), (6, 7, "♪"), (8, 12, "wait")]
    assert narrated_events(as_speech(lines), 10) == (
        Event(0, 2, ("First we cut it.",)),
        Event(2, 3, ("and then",)),
        Event(8, 10, ("wait",)),
    )


def test_the_target_is_hidden_wherever_it_is_spoken():
    lines = [
        (0, 2, "Hello there, add the salt and pepper"),  # rolling subtitles show a line twice
        (2, 4, "Add the salt and pepper now."),
        (3, 5, "Someone talks over it."),
        (5, 6, "Stir the pot."),
        (9, 10, "PEPPER NOW!"),
    ]
    assert as_stored(without_target(as_speech(lines), Event(2, 4, (lines[1][2],)))) == [lines[3]]


times = st.floats(0, 50)
speeches = st.lists(st.tuples(times, times, st.text("ab c", max_size=12))).map(
    lambda phrases: as_speech((min(a, b), max(a, b), text) for a, b, text in phrases)
)


@given(speeches, times)
def test_every_word_falls_on_one_side_of_any_time(speech, cut):
    both = f"{words_between(speech, -1, cut)} {words_between(speech, cut, 51)}"
    assert sorted(both.split()) == sorted(word for phrase in speech for word in phrase.sentence.split())


@given(speeches, st.integers(1, 30), st.floats(0.1, 60))
def test_hearing_keeps_the_features_and_marks_speech(speech, rows, duration):
    heard = append_speech(np.ones((rows, 2), np.float16), speech, duration)
    assert heard.shape == (rows, 2 + SPEECH_WIDTH) and np.isfinite(heard).all() and (heard[:, :2] == 1).all()
    assert heard[:, 2:].any() == any(phrase.start < duration for phrase in speech)


def test_the_encoding_of_a_word_never_changes():
    """Trained models depend on it. SHA-256 of "abc" begins with 0xBA."""
    assert append_speech(np.zeros((1, 0)), as_speech([(0, 1, "ABC!")]), 1)[0, :8].tolist() == [
        1,
        -1,
        1,
        1,
        1,
        -1,
        1,
        -1,
    ]
