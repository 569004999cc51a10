"""What each slot may see, and that the fast layouts compute what the plain ones do."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import DESIGNS, WORDS, causal, example, network
from torch import nn
from torch.testing import assert_close

from eventcap.datasets.text import END, MASK, START
from eventcap.launch.config import load_config
from eventcap.models.uedvc.network import UEDVC
from eventcap.models.uedvc.planner import Planner
from eventcap.models.uedvc.reader import Reader
from eventcap.models.uedvc.rows import (
    NO_TARGET,
    Block,
    EventToken,
    Row,
    Rows,
    caption_event,
    event_sequence,
    left_to_right,
    masked,
)
from eventcap.pretrain.causal_rows import CausalRows
from eventcap.pretrain.masking import three_modality_row, two_modality_row, word_sequence

CAUSAL = CausalRows(all_targets=True, mask_rate=0.15)
every_design = pytest.mark.parametrize("design", DESIGNS)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def read_captions(model, *rows):
    batch = Rows.stack(rows)
    return Reader(model, batch, batch.events is not None).captions(batch.captions)[0]


def read_events(model, *rows):
    batch = Rows.stack(rows)
    outputs, _ = Reader(model, batch, for_events=True).events(batch.events)
    stops = [] if outputs.stop_logits is None else [outputs.stop_logits[:, None]]
    return torch.cat([*stops, outputs.frame_logits], dim=1)


def pretraining_row(video, seed=0):
    return three_modality_row(video, np.random.default_rng(seed), rate=0.4, vocabulary_size=WORDS)


def unchanged(before, after):
    """For each target, whether its outputs stayed the same."""
    return ((before - after).abs().amax(dim=1) < 1e-6).tolist()


@every_design
def test_a_word_sees_earlier_words_and_no_later_one(design):
    model = network(design)
    before, after = (
        read_captions(model, causal(model).captioning(example(words=[words]), None)).word_logits
        for words in ([5, 6, 7, 8], [5, 6, 15, 8])
    )
    assert unchanged(before, after) == [True, True, True, False, False]


@every_design
def test_an_event_sees_earlier_events_and_no_later_one(design):
    before, after = (
        read_events(network(design), CAUSAL.detection(example(spans=[(0, 4), second, (9, 12)]), None))
        for second in ((3, 9), (5, 7))
    )
    assert unchanged(before, after) == [True, True, False, False]


@every_design
def test_a_mask_beside_a_slot_equals_the_papers_mask_in_its_place(design):
    model, video = network(design), example(words=[(5, 6, 7, 8)])

    def in_place(sequence, position, mask):
        slots = [left_to_right(slot) for slot in sequence]
        return [masked(slot, mask) if slot.position == position else slot for slot in slots]

    event = [caption_event(0, video.spans[0])]
    rows = [
        Row(video.features, [Block(event, in_place(word_sequence([5, 6, 7, 8]), n, MASK))])
        for n in range(1, 6)
    ]
    assert_close(
        read_captions(model, *rows).word_logits,
        read_captions(model, CAUSAL.captioning(video, None)).word_logits,
    )

    sequence = event_sequence(video.spans)
    rows = [Row(video.features, events=Block(in_place(sequence, n, EventToken.MASK))) for n in range(1, 5)]
    assert_close(read_events(model, *rows), read_events(model, CAUSAL.detection(video, None)))


@every_design
def test_a_caption_sees_no_other_caption_and_no_other_event(design):
    model, video = network(design), example()
    other = example(spans=[(0, 4), (1, 2), (9, 12)], words=[(5, 6, 7, 8), (17, 18), (11, 12, 13)])
    before, after = (
        read_captions(model, causal(model).joint(each, None)).word_logits for each in (video, other)
    )
    assert unchanged(before, after) == [True] * 5 + [False] * 3 + [True] * 4

    row = pretraining_row(video)
    changed = replace(row, captions=[*row.captions[:2], pretraining_row(other, seed=1).captions[1]])
    before, after = read_captions(model, row), read_captions(model, changed)
    words = sum(slot.target != NO_TARGET for block in row.captions[:2] for slot in block.words)
    frames = sum(len(block.queries) for block in row.captions[:2])
    assert words and frames
    assert_close(before.word_logits[:words], after.word_logits[:words])
    assert_close(before.features[:frames], after.features[:frames])


@every_design
def test_detection_sees_no_caption(design):
    model, video = network(design), example()
    assert_close(
        read_events(model, CAUSAL.joint(video, None)), read_events(model, CAUSAL.detection(video, None))
    )


@every_design
def test_what_pretraining_masks_is_out_of_sight(design):
    model, row = network(design), pretraining_row(example())
    features = row.features.copy()
    features[row.hidden_frames] += 5
    before, after = read_captions(model, row), read_captions(model, replace(row, features=features))
    assert_close(before.features, after.features)
    assert_close(before.word_logits, after.word_logits)

    def mefm(spans):
        return two_modality_row(example(spans=spans), np.random.default_rng(0), rate=0.15)

    spans = [(0, 4), (3, 9), (9, 12)]
    [hidden] = [slot.position - 1 for slot in mefm(spans).events.events if slot.target != NO_TARGET]
    for moved in range(3):
        others = [(1, 2) if number == moved else span for number, span in enumerate(spans)]
        assert unchanged(read_events(model, mefm(spans)), read_events(model, mefm(others))) == [
            moved == hidden
        ]


@every_design
def test_a_hidden_frame_is_restored_with_the_captions_help(design):
    rows = [
        pretraining_row(example(spans=[(0, 12)], words=[words])) for words in (range(5, 11), range(11, 17))
    ]
    assert not any(unchanged(*(read_captions(network(design), row).features for row in rows)))


@every_design
def test_shared_rows_equal_their_captions_run_one_at_a_time(design):
    model = network(design)
    videos = [example(), example(frames=5, spans=[(0, 5), (1, 2)], words=[(14,), range(5, 12)], seed=1)]
    for rows in (
        [pretraining_row(video) for video in videos],
        [causal(model).captioning(video, None) for video in videos],
    ):
        together = read_captions(model, *rows)
        alone = [
            read_captions(model, replace(row, captions=[block])) for row in rows for block in row.captions
        ]
        assert_close(together.word_logits, torch.cat([each.word_logits for each in alone]))
        assert_close(together.features, torch.cat([each.features for each in alone]))


@pytest.mark.parametrize("design", ["paper", "shared_only"])
def test_the_network_equals_stock_transformer_layers_over_one_sequence(design):
    """The paper's model written plainly: [frames | event | words] through nn.TransformerEncoderLayer."""
    model, row = network(design), pretraining_row(example(spans=[(2, 10)], words=[(5, 6, 7, 8, 9)]))
    batch = Rows.stack([row])
    blocks, frames = batch.captions, len(row.features)
    plan = Planner(model.settings, batch, model.device).planned().plan.content

    def stock(encoder, states, blocked=None):
        for ours in encoder.layers:
            layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
            layer.self_attn.in_proj_weight = ours.query_key_value.weight
            layer.self_attn.in_proj_bias = ours.query_key_value.bias
            layer.self_attn.out_proj, layer.norm1 = ours.attention_out, ours.attention_norm
            layer.norm2, layer.linear1, _, layer.linear2 = ours.feedforward
            states = layer(states, blocked)
        return states

    video = stock(model.video_encoder, model.video(batch, plan.video)[None])
    event = stock(model.event_encoder, model.event(plan.captions.events, video[0])[None])
    sequence = torch.cat(
        [video, event, stock(model.text_encoder, model.text(plan.captions.words)[None])], dim=1
    )
    blocked = torch.zeros(sequence.shape[1], sequence.shape[1], dtype=torch.bool)
    blocked[:frames, frames:] = model.settings.shared_frames
    [states] = model.final_norm(stock(model.cross_encoder, sequence, blocked))

    outputs = read_captions(model, row)
    assert_close(outputs.word_logits, model.text.logits(states[frames + 1 :][blocks.words.asked[0]]))
    if design == "paper":
        assert_close(outputs.features, model.video.input(0).regress(states[row.hidden_frames]))


@pytest.mark.parametrize("positions", [True, False])
def test_frame_order_matters_only_with_frame_positions(positions):
    model, video = network("paper", frame_positions=positions), example()
    reversed_video = replace(video, features=video.features[::-1])
    before, after = (read_events(model, CAUSAL.detection(each, None)) for each in (video, reversed_video))
    assert torch.allclose(before, after, atol=1e-5) != positions


def test_event_focus_makes_words_depend_more_on_their_events_frames():
    def reliance_on_event(focus):
        model = network("shared_only", event_focus=focus)
        batch = Rows.stack([CAUSAL.captioning(example(spans=[(0, 3)], words=[(5, 6)]), None)])
        with torch.enable_grad():
            batch.features.requires_grad_()
            Reader(model, batch).captions(batch.captions)[0].word_logits.square().sum().backward()
        pull = batch.features.grad[0].norm(dim=1)
        return pull[:3].mean() / pull[3:].mean()

    assert reliance_on_event(True) > 2 * reliance_on_event(False)


def test_the_paper_preset_has_the_papers_size_and_base_has_every_change():
    paper, base = (load_config(train="any", preset=preset).model for preset in ("paper", "base"))
    with torch.device("meta"):
        assert sum(weight.numel() for weight in UEDVC(paper, [500], 5751).parameters()) == pytest.approx(
            25e6, rel=0.02
        )
    assert all(getattr(base, change) and not getattr(paper, change) for change in DESIGNS["paper"])


@pytest.mark.parametrize("all_targets", [True, False])
def test_with_next_word_each_words_slot_has_the_following_word_as_its_target(all_targets):
    rows = CausalRows(all_targets, mask_rate=0.5, next_word=True)
    [block] = rows.captioning(example(words=[(5, 6, 7)]), np.random.default_rng(0)).captions
    assert [slot.token for slot in block.words] == [START, 5, 6, 7]
    asked = {slot.token: slot.target for slot in block.words if slot.target != NO_TARGET}
    every = {START: 5, 5: 6, 6: 7, 7: END}
    assert asked == every if all_targets else asked and asked.items() < every.items()
