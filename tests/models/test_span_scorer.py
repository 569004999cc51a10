"""The span scorer: its cues, its candidates, the choice of events, and training on windows."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import WIDTH, entry, make_shards, network, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import eventcap
from eventcap.core.types import Event, Video
from eventcap.datasets.frames import to_seconds
from eventcap.datasets.sampling.event_statistics import usual_overlap, window_duration
from eventcap.datasets.sampling.examples import UNKNOWN_DURATION, Timeline, _random_window
from eventcap.finetune.task import Finetuning
from eventcap.inference.predictor import Predictor
from eventcap.launch.resolve import open_data
from eventcap.models.decoding.spans import THRESHOLDS, choose_events, tiou
from eventcap.models.protocol import VideoInput
from eventcap.models.start import starting_model
from eventcap.models.uedvc.boundary_cues import SelfSimilarity
from eventcap.models.uedvc.losses import row_losses
from eventcap.models.uedvc.reader import Reader
from eventcap.models.uedvc.rows import Row, Rows

GRID = torch.tensor(list(combinations(range(11), 2))) / 10


def rows_of(*lengths):
    videos = [np.random.default_rng(n).standard_normal((n, WIDTH), dtype=np.float32) for n in lengths]
    return Rows.stack([Row(each[:1], timeline=Timeline.of(each, 256, [(0.25, 1.0)])) for each in videos])


def chosen(beliefs, most_overlap=0.1, max_events=100):
    """The events that are chosen from GRID, given the chance of an event at each of some spans."""
    spans, chances = torch.tensor(list(beliefs)), torch.tensor(list(beliefs.values()))
    overlaps = tiou(GRID, spans)
    matches = torch.stack([(overlaps > each).float() @ chances for each in THRESHOLDS], dim=1).clamp(max=1)
    events = choose_events(GRID, matches, (overlaps > 0.99).float() @ chances, most_overlap, max_events)
    return [tuple(round(value, 2) for value in event) for event in events]


def test_edge_cues_equal_their_definitions():
    features = torch.randn(1, 20, WIDTH, generator=torch.Generator().manual_seed(0))
    cues = SelfSimilarity(features, torch.tensor([[20]])).edge_cues()[0]
    unit = F.normalize(features[0] - features[0].mean(dim=0), dim=1)
    before, after = unit[3:7], unit[7:11]  # scale 4, at edge 7
    distance = (before.mean(0) - after.mean(0)).norm() / unit.var(0, correction=0).sum().sqrt()
    matches = (before @ after.T).amax(dim=1)
    cosine = F.cosine_similarity(before.mean(0), after.mean(0), dim=0)
    assert_close(cues[7, 6:10], torch.stack([distance, cosine, matches.max(), matches.mean()]))
    assert not cues[[0, 20]].any()


def test_edge_cues_ignore_an_offset_that_all_of_a_videos_rows_share():
    torch.manual_seed(0)
    features, lengths = torch.randn(2, 20, WIDTH), torch.tensor([[20], [13]])
    shifted = features + 5 * torch.randn(2, 1, WIDTH)
    cues = [SelfSimilarity(each, lengths).edge_cues() for each in (features, shifted)]
    assert_close(*cues, atol=1e-4, rtol=0)


@settings(max_examples=15)
@given(st.integers(1, 100))
def test_candidates_are_distinct_and_do_not_depend_on_padding(length):
    model = network(span_scorer=True)
    alone, padded = (Reader(model, rows).spans()[0] for rows in (rows_of(length), rows_of(length, 130)))
    real = alone.real[0]
    assert real.equal(padded.real[1]) and alone.spans[0, real].equal(padded.spans[1, real])
    assert_close(alone.match_logits[0, real], padded.match_logits[1, real], atol=1e-4, rtol=0)
    spans = alone.spans[0, real]
    assert len(spans.unique(dim=0)) == len(spans) and spans.min() >= 0 and spans.max() <= 1
    assert length > 40 or len(spans) == length * (length + 1) // 2  # a short video offers every span


def test_the_loss_of_a_batch_is_the_sum_of_its_videos_and_stays_on_the_device():
    model, lengths = network(span_scorer=True, span_noise=1), [1, 2, 90, *range(30, 37)]
    together = row_losses(model, rows_of(*lengths), 0).losses["spans"]
    assert_close(together, sum(row_losses(model, rows_of(n), 0).losses["spans"] for n in lengths))
    # The meta device holds no values, so whatever would make the CPU wait for a GPU fails on it.
    row_losses(model.train().to("meta"), rows_of(*lengths).to(model.device), 0).losses["spans"].backward()
    assert all(weight.grad.is_meta for weight in model.scorer_weights())


def test_sure_events_are_all_chosen_and_a_faint_one_is_not():
    beliefs = {(0.0, 0.3): 0.9, (0.3, 0.7): 1.0, (0.8, 1.0): 0.1}
    assert chosen(beliefs) == [(0, 0.3, 0.9), (0.3, 0.7, 1)]
    assert chosen(beliefs, max_events=1) == [(0.3, 0.7, 1)]
    assert chosen({(0.8, 1.0): 0.1}) == []


def test_doubt_gives_the_span_between_the_possibilities():
    assert chosen({(0.0, 0.6): 0.35, (0.0, 1.0): 0.35, (0.0, 0.8): 0.3}) == [(0, 0.8, 1)]


def test_events_overlap_only_as_far_as_allowed():
    nested = {(0.0, 1.0): 1.0, (0.2, 0.4): 1.0}
    assert [event[:2] for event in chosen(nested, most_overlap=0.5)] == [(0, 1), (0.2, 0.4)]
    assert all(tiou(*torch.tensor([[a[:2]], [b[:2]]])) <= 0.1 for a, b in combinations(chosen(nested), 2))


@given(st.integers(1, 60), st.lists(st.tuples(st.integers(0, 59), st.integers(1, 30)), min_size=1), st.data())
def test_a_window_holds_a_wanted_event_and_keeps_times_on_their_rows(size, events, data):
    video = Video("v", 30.0, tuple(Event(at / 2, min(at + rows, 60) / 2, ()) for at, rows in events))
    wanted = data.draw(st.integers(0, len(events) - 1))
    window, rows, numbers = _random_window(
        video, np.arange(60)[:, None], size, [wanted], np.random.default_rng(size)
    )
    start, end = to_seconds((rows[0, 0], rows[-1, 0] + 1), 30, 60)
    assert wanted in numbers and (len(rows), window.duration) == (size, pytest.approx(size / 2))
    for before, after in numbers.items():
        event, cut = video.events[before], window.events[after]
        assert (start + cut.start, start + cut.end) == pytest.approx(
            (max(event.start, start), min(event.end, end))
        )


def long_videos(folder, count, seed):
    """Videos of 1,200 rows, in which every event has a look of its own."""
    rng, annotations, features = np.random.default_rng(seed), {}, {}
    for name in (f"{seed}-{number}" for number in range(count)):
        lengths = rng.permutation([6, 8, 10, 12, 14] * 24)
        edges = [0, *lengths.cumsum().tolist()]
        annotations[name] = entry(1200, [(a, b, "a step") for a, b in pairwise(edges)])
        features[name] = rng.standard_normal((120, 16)).repeat(lengths, axis=0) + rng.normal(
            0, 0.3, (1200, 16)
        )
    return make_shards(folder, annotations, features)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """A detector that was trained only on long videos, its training shards, and others to test it on."""
    folder = tmp_path_factory.mktemp("long")
    train, val = long_videos(folder / "train", 4, 0), long_videos(folder / "val", 1, 1)
    config = tiny(train, 80, finetune__task="detection", finetune__batch_size=4)
    return eventcap.run_finetuning(config, folder / "run"), train, val


def test_the_window_and_the_overlap_follow_from_the_events(long, tmp_path):
    train = open_data(tiny(long[1])).train
    assert (window_duration(train, 32), window_duration(train, 100), usual_overlap(train)) == (70, 100, 0.1)
    nested = make_shards(tmp_path, {"v": entry(10, [(0, 10, "a match"), (2, 6, "a goal")])})
    train = open_data(tiny(nested)).train
    assert (window_duration(train, 2), usual_overlap(train)) == (10, pytest.approx(0.4))


def test_short_events_are_learned_from_long_videos_and_found_in_them(long, tmp_path):
    model, _, val = long
    eventcap.predict(model, val, out=tmp_path / "found.json")
    assert eventcap.evaluate(tmp_path / "found.json", references=val, meteor=False).scores["f1"] > 85


def test_min_confidence_drops_the_unsure_events(long):
    video = VideoInput(np.random.default_rng(0).standard_normal((8, 16)).repeat(10, axis=0), 80)
    [events] = Predictor.load(long[0]).predict([video])
    least = sorted(event.confidence for event in events)[2]
    [kept] = Predictor.load(long[0], min_confidence=least).predict([video])
    assert kept == [event for event in events if event.confidence >= least] and len(kept) == len(events) - 2


def test_likely_spans_stand_where_hardly_any_event_is_expected():
    spans, counts = torch.tensor([[0, 0.3], [0.3, 0.6], [0.6, 1]]), torch.full((3,), 0.04)
    chances = torch.tensor([0.9, 0.2, 0.9])[:, None].expand(3, 4)
    found = choose_events(spans, chances, counts, most_overlap=0, max_events=10)
    assert [event.start for event in found] == pytest.approx([0, 0.6])
    assert choose_events(spans, chances / 2, counts, most_overlap=0, max_events=10) == []


def test_likely_spans_stand_beyond_the_expected_number_but_guesses_do_not():
    spans, counts = torch.tensor([[n, n + 1] for n in range(5)]) / 5, torch.full((5,), 0.2)
    for chance, found in ((0.9, 5), (0.4, 2)):  # one event is expected
        assert len(choose_events(spans, torch.full((5, 4), chance), counts, 0, max_events=10)) == found


def test_lengths_are_in_seconds_where_the_duration_is_known():
    model, features = (
        network(span_scorer=True),
        np.random.default_rng(0).standard_normal((20, WIDTH), np.float32),
    )

    def chances(duration):
        rows = Rows.stack([Row(features, timeline=Timeline.of(features, 256, (), duration))])
        return Reader(model, rows, for_events=True).spans()[0].match_logits

    by_rows = chances(UNKNOWN_DURATION)
    assert_close(chances(80), by_rows)  # training knew no duration
    model.video.input(0).rows_a_second.fill_(2)
    assert_close(chances(10), by_rows)
    assert_close(chances(UNKNOWN_DURATION), by_rows)
    assert not torch.allclose(chances(80), by_rows, atol=1e-3)


def test_the_rate_of_features_is_that_of_the_median_video(tmp_path):
    shards = make_shards(tmp_path, {"a": entry(10), "b": entry(20), "c": entry(100)})
    config = tiny(shards)
    data = open_data(config)
    task = Finetuning(starting_model(config, data.train, "joint"), "both", data, config.finetune, 0)
    assert task.module.video.input(0).rows_a_second == 10 / 20
