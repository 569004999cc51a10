"""What every way of predicting shares: its refusals, its windows, and the times that it gives."""

import math
from dataclasses import replace

import h5py
import numpy as np
import pytest
from helpers import entry, make_shards, random_features, tiny, write_json
from hypothesis import given
from hypothesis import strategies as st

import eventcap
from eventcap import EventcapError, Prediction
from eventcap.core.files import read_json
from eventcap.core.numbers import format_score, round_span
from eventcap.core.types import Extraction
from eventcap.datasets.speech.phrases import as_speech, overlapping, shifted
from eventcap.inference.predictor import Predictor, _places_in_windows
from eventcap.inference.serving import ServedModel, Video
from eventcap.models.folder import load_model
from eventcap.models.protocol import VideoInput, places_by_start

SPANS = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)).map(lambda s: (s[0], sum(s))), max_size=20)
SAID = [{"start": 1, "end": 3, "text": "a man runs"}]


@pytest.fixture(scope="module")
def model(toy, tmp_path_factory):
    return eventcap.run_finetuning(tiny(toy / "train", 1), tmp_path_factory.mktemp("trained") / "run")


@pytest.fixture(scope="module")
def rows(toy):
    with h5py.File(toy / "features.h5") as file:
        return file[next(iter(file))][:]


@pytest.fixture(scope="module")
def speech_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech_model")
    speech = write_json(folder / "speech.json", dict.fromkeys("ab", SAID))
    shards = make_shards(folder, dict.fromkeys("ab", entry()), speech=speech)
    return eventcap.run_finetuning(tiny(shards, 1), folder / "run")


def ways_to_predict(model, features, folder, **options):
    """Each is a function of `accept`, and describes one clip."""
    shards = make_shards(folder, {"odd": entry()}, {"odd": features}, **options)
    request = {"features": features, "duration": 10, "clip": True}
    return [
        lambda accept: eventcap.predict(model, shards, clip=True, beam_size=1, accept=accept)["odd"],
        lambda accept: eventcap.Captioner.load(model, accept=accept)(features, duration=10, clip=True),
        lambda accept: ServedModel(model)([Video(**request, accept=accept)])[0].events,
    ]


@pytest.mark.parametrize(("scale", "shift"), [(1, 50), (40, 0), (0.02, 0)])
def test_features_far_from_those_of_training_are_refused(model, rows, tmp_path, scale, shift):
    for predict in ways_to_predict(model, rows * scale + shift, tmp_path, feature_space="toy"):
        with pytest.raises(EventcapError, match=r"trained on, from 'toy'.* --accept unfamiliar-features"):
            predict([])
        assert len(predict(["unfamiliar-features"])) == 1


def test_features_of_another_data_set_pass(model, rows, tmp_path):
    other = 1.5 * random_features("a", width=rows.shape[1])["a"] + 1
    for predict in ways_to_predict(model, other, tmp_path, feature_space="toy"):
        assert len(predict([])) == 1


def test_features_that_extract_made_alike_pass_however_unlike_they_are(model, rows):
    loaded = load_model(model)
    space = replace(loaded.feature_spaces[0], extraction=Extraction("builtin", 1, {"model_type": "builtin"}))
    loaded.networks = {role: replace(each, feature_spaces=(space,)) for role, each in loaded.networks.items()}
    Predictor(loaded).check_features(rows + 50, "a", space)
    with pytest.raises(EventcapError, match="standard deviations"):
        other = replace(space, extraction=Extraction("clip", 1, {"model_type": "clip"}))
        Predictor(loaded).check_features(rows + 50, "a", other)


def test_align_refuses_unfamiliar_features_and_unknown_words(toy, rows, tmp_path):
    settings = {"weakly.steps": 1, "weakly.fewest_captions": 1}
    config = eventcap.load_config(train=toy / "val", preset="tiny", settings=settings)
    model = eventcap.run_weakly(config, tmp_path / "run")
    shards = make_shards(tmp_path, {"a": entry(10, [(0, 4, "qqq")])}, {"a": rows + 50}, feature_space="toy")
    cases = ["unknown-words", "unfamiliar-features"]
    for number, case in enumerate(cases):
        with pytest.raises(EventcapError, match=f"--accept {case}"):
            eventcap.align(model, shards, accept=cases[:number])
    [found] = eventcap.align(model, shards, accept=cases)["a"]
    assert (found.start, found.end) == (round(found.start, 3), round(found.end, 3))


def test_a_model_that_uses_speech_refuses_videos_without_transcripts(speech_model, tmp_path):
    for predict in ways_to_predict(speech_model, random_features("a")["a"], tmp_path):
        with pytest.raises(EventcapError, match="--accept missing-speech"):
            predict([])
        assert len(predict(["missing-speech"])) == 1


def test_one_transcript_does_not_excuse_the_other_videos(speech_model, tmp_path):
    speech = write_json(tmp_path / "speech.json", {"a": SAID})
    shards = make_shards(tmp_path, dict.fromkeys("abc", entry()), speech=speech)
    with pytest.raises(EventcapError, match=r"no transcript for 2 videos.*--accept missing-speech"):
        eventcap.predict(speech_model, shards)


def test_an_empty_transcript_is_silence(speech_model, tmp_path):
    features = random_features("a")
    shards = make_shards(tmp_path, {"a": entry()}, speech=write_json(tmp_path / "speech.json", {"a": []}))
    assert eventcap.predict(speech_model, shards, clip=True, beam_size=1)["a"]
    assert eventcap.Captioner.load(speech_model)(features["a"], duration=10, clip=True, speech=[])
    assert ServedModel(speech_model)([Video(features=features["a"], duration=10, clip=True, speech=[])])[
        0
    ].events


@pytest.mark.parametrize(("preset", "windows"), [("paper", True), ("tiny", False)])
def test_windows_follow_the_setting_whatever_the_preset(model, rows, preset, windows):
    loaded = replace(load_model(model), preset=preset)
    module = loaded.detector.module
    module.settings = module.settings.model_copy(update={"train_on_windows": windows})
    long = VideoInput(np.tile(rows, (4, 1)), 4 * loaded.training_duration)
    assert (len(Predictor(loaded)._windows(long)) > 1) == windows


def test_detected_times_are_rounded_and_given_ones_are_not(model, rows, tmp_path, capsys):
    annotations = {"a": entry(31 / 3, [(1 / 3, 13 / 3, "a man runs")])}
    shards = make_shards(tmp_path, annotations, {"a": rows}, feature_space="toy")
    eventcap.predict(model, shards, out=(out := tmp_path / "out.json"))
    times = [time for event in read_json(out)["results"]["a"] for time in event["timestamp"]]
    assert times and all(time == round(time, 3) for time in times)
    eventcap.predict(model, shards, out=out, given_events=True)
    assert read_json(out)["results"]["a"][0]["timestamp"] == [1 / 3, 13 / 3]
    assert "Wrote 1 event of 1 video to" in capsys.readouterr().err


@given(st.lists(st.floats(0, 1e5), min_size=3, max_size=3, unique=True).map(sorted), st.booleans())
def test_a_rounded_span_stays_a_span_of_its_video(times, to_the_end):
    start, end, duration = times[0], times[1 + to_the_end], times[2]
    first, last = round_span(start, end, duration)
    assert 0 <= first < last <= duration and math.dist((first, last), (start, end)) < 0.002


def test_no_score_is_minus_zero():
    assert [format_score(-1e-9), format_score(-1e-9, signed=True), format_score(-0.5)] == [
        "0.00",
        "+0.00",
        "-0.50",
    ]


@given(SPANS, st.integers(-30, 30), st.integers(-10, 60), st.integers(0, 20))
def test_the_search_of_shifted_speech_finds_what_reading_all_of_it_does(spans, shift, start, length):
    speech = as_speech((*span, f"phrase {number}") for number, span in enumerate(spans))
    moved = [Prediction(each.start + shift, each.end + shift, each.sentence) for each in speech]
    expected = [each for each in moved if each.start <= start + length and each.end >= start]
    assert list(shifted(speech, shift)) == moved
    assert overlapping(shifted(speech, shift), start, start + length) == expected


def test_a_window_reads_no_phrase_of_the_rest_of_its_video(speech_model):
    class Counting(list):
        reads = 0

        def __getitem__(self, place):
            Counting.reads += 1
            return super().__getitem__(place)

        def __iter__(self):
            return (self[place] for place in range(len(self)))

    speech = Counting(Prediction(second, second + 1, "a man runs") for second in range(2000))
    windows = Predictor.load(speech_model)._windows(VideoInput(np.zeros((2000, 1)), 2000, speech=speech))
    assert all(overlapping(part.speech, 0, part.duration) for _, part in windows)
    assert len(windows) > 100 and Counting.reads < 20 * len(speech)


@given(SPANS, SPANS, st.integers(0, 20))
def test_an_events_place_in_its_window_counts_the_earlier_ones_that_reach_into_it(first, second, lead):
    spans, numbers = first + second, places_by_start(first) + places_by_start(second)
    starts = [start - lead for start, _ in spans]
    expected = [
        len({n for n, other in zip(numbers, spans, strict=True) if n < number and other[1] > start})
        for number, start in zip(numbers, starts, strict=True)
    ]
    assert _places_in_windows(spans, numbers, starts) == expected
