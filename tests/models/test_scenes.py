"""Where the describer cuts a video. Pictures come twice a second."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from eventcap import EventcapError, Prediction
from eventcap.models.change_points import segments_at_price
from eventcap.models.describer.merging import merge_repeats
from eventcap.models.describer.scenes import Scene, SceneEncoder, Scenes, typical_row
from eventcap.models.describer.thumbnails import ThumbnailBackbone, shows_writing
from eventcap.models.protocol import VideoInput

RED, GREEN, BLUE = np.eye(3) * 200


class MeanColour:
    """An encoder to which a picture shows its mean colour."""

    def __init__(self):
        self.pictures = 0

    def embed(self, pictures):
        means = np.array([np.asarray(each).mean(axis=(0, 1)) + 1e-3 for each in pictures], np.float32)
        self.pictures += len(means)
        return means / np.linalg.norm(means, axis=1, keepdims=True)


def moving(colour, seconds):
    """Footage in which nothing stays still."""
    return list(np.random.default_rng(0).uniform(0.3, 1, (int(2 * seconds), 27, 48, 1)) * colour)


def slide(*lines, seconds=10):
    picture = Image.new("RGB", (320, 180), "white")
    ImageDraw.Draw(picture).text((20, 20), "\n".join(lines), "black", font_size=24)
    return [np.asarray(picture)] * (2 * seconds)


def cut(frames, detail=1.0, topics=(), encoder=None):
    pictures = [Image.fromarray(np.clip(frame, 0, 255).astype(np.uint8)) for frame in frames]
    features = np.concatenate(list(ThumbnailBackbone().embed(pictures)))
    video = VideoInput(features, len(frames) / 2, pictures=lambda rows: (pictures[row] for row in rows))
    return Scenes(video, encoder or MeanColour()).cut(detail, topics)


def starts(frames, **options):
    return [scene.seconds[0] for scene in cut(frames, **options)]


def test_a_cut_lies_on_the_change_and_not_on_the_nearest_sample():
    assert starts(moving(RED, 12.5) + moving(GREEN, 9) + moving(BLUE, 10)) == [0, 12.5, 21.5]


def test_alternating_shots_are_one_scene():
    assert starts((moving(RED, 4) + moving(RED + GREEN, 4)) * 10 + moving(BLUE, 20)) == [0, 80]


def test_a_fade_through_black_is_no_scene_and_is_never_described():
    frames = moving(RED, 10) + moving(np.zeros(3), 6) + moving(BLUE, 10)
    scenes = cut(frames)
    assert len(scenes) == 2 and all(frames[row].any() for scene in scenes for row in scene.typical_rows(3))


def test_a_still_cameras_noise_is_neither_cut_nor_embedded():
    encoder = MeanColour()
    assert starts(list(np.random.default_rng(0).normal(90, 6, (120, 108, 192, 3))), encoder=encoder) == [0]
    assert encoder.pictures == 0


def test_a_new_slide_is_a_scene_and_a_new_bullet_point_is_not():
    scenes = cut(slide("Volcanoes") + slide("Volcanoes", "and their ash") + slide("Income tax in 2020"))
    assert [(scene.seconds, scene.stands_apart) for scene in scenes] == [((0, 20), False), ((20, 30), True)]


def test_slides_are_cut_across_one_that_is_skipped_over():
    assert len(cut(slide("Volcanoes") + slide("Bees", seconds=3) + slide("Income tax in 2020"))) == 2


def test_black_bars_are_ignored():
    def boxed(frame):
        return np.pad(frame, ((0, 0), (48, 48), (0, 0)))

    seen = []
    encoder = SimpleNamespace(embed=lambda pictures: seen.extend(pictures) or MeanColour().embed(seen))
    frames = [boxed(frame) for frame in moving(RED, 10) + moving(BLUE, 10)]
    assert starts(frames, encoder=encoder) == [0, 10] and {each.size for each in seen} == {(48, 27)}
    assert not shows_writing(Image.fromarray(frames[0].astype(np.uint8)).resize((768, 144), Image.NEAREST))
    assert shows_writing(Image.fromarray(255 - slide("Income tax in 2020")[0]))


def test_speech_over_a_long_black_picture_is_cut():
    assert starts(slide("A podcast") + moving(np.zeros(3), 90), topics=[50]) == [0, 10, 50]


def test_writing_is_told_from_a_shape_and_from_footage():
    shape = Image.new("RGB", (320, 180), "white")
    ImageDraw.Draw(shape).regular_polygon((160, 90, 60), 3, fill="red")
    footage = Image.fromarray(moving(RED, 1)[0].astype(np.uint8))
    assert shows_writing(Image.fromarray(slide("Income tax in 2020")[0]))
    assert not shows_writing(shape) and not shows_writing(footage)


def test_a_change_of_topic_cuts_or_moves_to_a_cut_nearby():
    assert starts(moving(RED, 30) + moving(BLUE, 30), topics=[12, 33]) == [0, 12, 30]


def test_an_hour_of_alternating_shots_is_not_one_scene():
    looks = np.tile(np.eye(3, dtype=np.float32), (600, 1))
    lengths = [last - first for first, last in segments_at_price(looks, 1.5, 2, horizon=1500)]
    assert sum(lengths) == 1800 and 40 < min(lengths) <= max(lengths) < 80


def test_a_longer_video_has_more_scenes():
    once = moving(RED, 20) + moving(GREEN, 20) + moving(BLUE, 20)
    assert len(cut(once * 20)) == 20 * len(cut(once)) == 60


@given(
    st.lists(st.tuples(st.sampled_from(range(4)), st.integers(1, 24)), min_size=1, max_size=5),
    st.floats(0.1, 10),
    st.lists(st.floats(0, 1), max_size=2),
)
def test_scenes_cover_the_video_and_show_their_own_pictures(shots, detail, topics):
    colours = [RED, GREEN, BLUE, np.zeros(3)]
    frames = [frame for colour, rows in shots for frame in moving(colours[colour], rows / 2)]
    scenes = cut(frames, detail, [share * len(frames) / 2 for share in topics])
    assert scenes[0].seconds[0] == 0 and scenes[-1].seconds[1] == len(frames) / 2
    assert all(first.seconds[1] == second.seconds[0] for first, second in pairwise(scenes))
    for scene in scenes:
        assert all(scene.seconds[0] <= row / 2 < scene.seconds[1] for row in scene.typical_rows(3))


def test_the_picture_of_an_event_is_not_its_flash():
    features = np.eye(2)[[0, 0, 0, 1, 1, 0, 0, 0, 0, 0]]
    assert typical_row(features, (2, 10)) == 5 and typical_row(features, (3, 4)) == 3


def test_the_encoder_is_a_dinov2(tmp_path):
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dinov2")
    pictures = [Image.new("RGB", (64, 48), colour) for colour in ("red", "red", "blue")]
    red, again, blue = SceneEncoder(str(tmp_path / "dinov2"), "cpu").embed(pictures)
    assert red @ again == pytest.approx(1) and red @ blue < 0.99
    (tmp_path / "dinov2/model.safetensors").write_bytes(b"")
    with pytest.raises(EventcapError, match="cannot embed pictures"):
        SceneEncoder(str(tmp_path / "dinov2"), "cpu").embed(pictures)


@pytest.mark.parametrize(
    ("sentences", "scene", "expected"),
    [
        (
            ["pull", "tug", "heave"],
            {},
            [(0, 4, "tug"), (4, 9, "heave")],
        ),  # the last is too far from the first
        (["pull", "tug"], {"likeness": 0.2}, [(0, 1, "pull"), (1, 4, "tug")]),
        (["pull", "Pull"], {"likeness": 0.2}, [(0, 4, "Pull")]),
        (["pull", "pull"], {"stands_apart": True}, [(0, 1, "pull"), (1, 4, "pull")]),
        (["pull 1", "pull 2"], {}, [(0, 1, "pull 1"), (1, 4, "pull 2")]),
    ],
)
def test_neighbours_merge_if_they_look_alike_and_mean_the_same(sentences, scene, expected):
    def embed(texts):
        angles = [{"pull": 0, "tug": 0.6, "heave": 1.2}[text.split()[0]] for text in texts]
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)

    events = [Prediction(n**2, (n + 1) ** 2, sentence) for n, sentence in enumerate(sentences)]
    scenes = [Scene((each.start, each.end), [], [], **{"likeness": 0.9} | scene) for each in events]
    merged = merge_repeats(events, scenes, embed)
    assert [(each.start, each.end, each.sentence) for each in merged] == expected
