"""Each loss against plain arithmetic on the network's own outputs."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import DESIGNS, WORDS, causal, example, network

from eventcap.models.uedvc.losses import row_losses, row_targets, word_loss
from eventcap.models.uedvc.reader import Reader
from eventcap.models.uedvc.rows import NO_TARGET, EventToken, Rows
from eventcap.pretrain.causal_rows import CausalRows
from eventcap.pretrain.masking import three_modality_row, two_modality_row

# The second video is shorter, so padding would show in a sum.
VIDEOS = [example(), example(frames=7, spans=[(1, 7)], words=[(14, 15, 16)], seed=1)]
CAUSAL = CausalRows(all_targets=True, mask_rate=0.15)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def lay_out(layout, **options):
    rng = np.random.default_rng(0)
    return [layout(video, rng, **options) for video in VIDEOS]


def cross_entropy(logit, label):
    chance = 1 / (1 + math.exp(-logit))
    return -math.log(chance if label else 1 - chance)


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("layout", ["mlm", "captioning"])
def test_eq_1_and_eq_7(layout, smoothing):
    rows = (
        lay_out(three_modality_row, rate=0.5, vocabulary_size=WORDS)
        if layout == "mlm"
        else lay_out(CAUSAL.captioning)
    )
    model, batch = network(), Rows.stack(rows)
    logits = Reader(model, batch).captions(batch.captions)[0].word_logits.tolist()
    words = [s.target for row in rows for block in row.captions for s in block.words if s.target != NO_TARGET]

    expected = 0
    for scores, word in zip(logits, words, strict=True):
        surprise = [math.log(sum(map(math.exp, scores))) - score for score in scores]
        expected += (1 - smoothing) * surprise[word] + smoothing * sum(surprise) / WORDS
    assert row_losses(model, batch, smoothing).losses["words"].item() == pytest.approx(expected, rel=1e-5)
    assert row_targets(batch, model.settings)["words"] == len(words)


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_word_loss_has_the_value_and_gradient_of_torchs_cross_entropy(dtype, smoothing):
    logits = torch.randn(4, WORDS, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
    words = torch.tensor([3, NO_TARGET, 0, WORDS - 1])
    options = {"ignore_index": NO_TARGET, "label_smoothing": smoothing, "reduction": "sum"}
    with torch.enable_grad():
        losses = word_loss(logits, words, smoothing), F.cross_entropy(logits.float(), words, **options)
        gradients = [torch.autograd.grad(3 * loss, logits) for loss in losses]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*gradients)


def test_eq_3():
    rows = lay_out(three_modality_row, rate=0.5, vocabulary_size=WORDS)
    model, batch = network(), Rows.stack(rows)
    model.video.input(0).mean.fill_(1)
    model.video.input(0).std.fill_(2)
    predicted = Reader(model, batch).captions(batch.captions)[0].features.numpy()
    originals = [row.features[s.position] for row in rows for block in row.captions for s in block.queries]

    expected = sum(np.mean((p - (r - 1) / 2) ** 2) for p, r in zip(predicted, originals, strict=True))
    assert row_losses(model, batch, 0).losses["frames"].item() == pytest.approx(expected, rel=1e-5)
    assert row_targets(batch, model.settings)["frames"] == len(originals) > 3


@pytest.mark.parametrize("design", ["base", "paper"])
@pytest.mark.parametrize("layout", ["mefm", "detection"])
def test_eq_5_and_eq_6(layout, design):
    rows = lay_out(two_modality_row, rate=0.5) if layout == "mefm" else lay_out(CAUSAL.detection)
    model, batch = network(design), Rows.stack(rows)
    outputs, _ = Reader(model, batch, for_events=True).events(batch.events)
    asked = [
        (video, s)
        for video, row in zip(VIDEOS, rows, strict=True)
        for s in row.events.events
        if s.target != NO_TARGET
    ]

    terms = []
    for (video, slot), logits in zip(asked, outputs.frame_logits.tolist(), strict=True):
        ends = slot.target == EventToken.END
        frames = () if ends else range(*video.spans[slot.position - 1])  # the paper's end is all zeros
        if not (ends and design == "base"):
            terms.append(sum(cross_entropy(logits[n], n in frames) for n in range(len(video.features))))
    losses, counts = row_losses(model, batch, 0).losses, row_targets(batch, model.settings)
    assert losses["events"].item() == pytest.approx(sum(terms), rel=1e-5)
    assert counts["events"] == len(terms)

    if design == "base":
        stops = zip(outputs.stop_logits.tolist(), asked, strict=True)
        expected = sum(cross_entropy(logit, slot.target == EventToken.END) for logit, (_, slot) in stops)
        assert losses["stops"].item() == pytest.approx(expected, rel=1e-5)
        assert counts["stops"] == len(asked)


@pytest.mark.parametrize("design", DESIGNS)
def test_every_weight_is_trained_by_some_loss(design):
    model = network(design)
    with torch.enable_grad():
        for rows in (
            lay_out(three_modality_row, rate=0.5, vocabulary_size=WORDS),
            lay_out(causal(model).joint),
        ):
            sum(row_losses(model, Rows.stack(rows), 0.1).losses.values()).backward()
    assert [
        name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()
    ] == []
