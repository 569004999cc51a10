"""Users' own losses and networks."""

import runpy
import sys

import pytest
import safetensors.torch
import torch
from helpers import ROOT, entry, make_shards, records, tiny
from torch import nn

import eventcap
from eventcap import EventcapError, Loss

EventCounter = runpy.run_path(ROOT / "examples/own_task.py")["EventCounter"]
contrastive = runpy.run_path(ROOT / "examples/extra_loss.py")["contrastive"]


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(ROOT / "examples" / name, run_name="__main__")
    assert len((ROOT / "examples" / name).read_text().splitlines()) < 60


def test_the_example_of_an_extra_loss_lowers_it(toy, tmp_path, monkeypatch):
    run_example(monkeypatch, "extra_loss.py", toy / "train", tmp_path, 10)
    first, *_, last = records(tmp_path)
    ours = first["loss_captioning"] + 0.2 * first["loss_detection"]
    assert first["loss"] == pytest.approx(ours + 0.1 * first["loss_contrastive"])
    watched = Loss("contrastive", contrastive, weight=0)
    config = eventcap.load_config(file=tmp_path / "config.yaml")
    without = eventcap.run_finetuning(config, tmp_path / "without", losses=[watched]).parent
    assert last["loss_contrastive"] < records(without)[-1]["loss_contrastive"]
    assert len(eventcap.predict(tmp_path, toy / "val")) == 9


@pytest.mark.parametrize(
    ("stage", "preset"), [("finetuning", "tiny"), ("pretraining", "paper"), ("finetuning", "paper")]
)
def test_a_loss_is_told_whose_states_it_has(tmp_path, stage, preset):
    # Each caption has as many words as its event has seconds, and there is a frame a second.
    spans = {"a": [(0, 2), (4, 9)], "b": [(1, 4)], "c": [(0, 1), (2, 8), (6, 10)]}
    videos = {name: entry(events=[(s, e, "go " * (e - s)) for s, e in each]) for name, each in spans.items()}
    captioned = []

    def watch(outputs):
        found = [outputs["event_spans"][outputs["event_rows"] == row].tolist() for row in range(8)]
        assert found == [[list(span) for span in spans[name]] for name in outputs["video_ids"]]
        seconds = outputs["event_spans"][outputs["caption_events"]].diff()[:, 0]
        markers = outputs["text_mask"].sum(dim=1) - seconds
        assert set(markers.tolist()) <= {1, 2} and len(markers.unique()) <= 1
        assert outputs["text"].any(dim=2).equal(outputs["text_mask"])
        captioned.append(len(seconds) > 0)
        return contrastive(outputs)

    config = tiny(make_shards(tmp_path, videos), 10, preset)
    run = getattr(eventcap, f"run_{stage}")(config, tmp_path / "run", losses=[Loss("watch", watch)]).parent
    assert [record["loss_watch"] > 0 for record in records(run)] == captioned
    assert set(captioned) == ({True} if preset == "tiny" else {True, False})


def test_the_example_s_loss_works_for_ecsl(toy, tmp_path):
    config = tiny(toy / "train", weakly__steps=1, weakly__batch_size=4)
    run = eventcap.run_weakly(config, tmp_path, losses=[Loss("ours", contrastive)]).parent
    assert records(run)[0]["loss_ours"] > 0


def test_a_missing_output_is_named(toy, tmp_path):
    config = tiny(toy / "train", 1, finetune__task="detection")
    with pytest.raises(
        EventcapError, match=r"^A loss .* outputs\['text'\], which this batch lacks.* event_spans"
    ):
        eventcap.run_finetuning(config, tmp_path, losses=[Loss("contrastive", contrastive)])


def test_the_example_of_an_own_task_learns_and_resumes(toy, tmp_path, monkeypatch, capsys):
    for steps in (20, 30):
        run_example(monkeypatch, "own_task.py", toy / "train", tmp_path, steps)
    assert "at step 20 of 30" in capsys.readouterr().err
    assert records(tmp_path)[-1]["loss_count"] < records(tmp_path)[0]["loss_count"] / 2
    EventCounter(32).load_state_dict(safetensors.torch.load_file(tmp_path / "model/network.safetensors"))
    with pytest.raises(EventcapError, match=r"'EventCounter'.* subclass eventcap\.Network"):
        eventcap.predict(tmp_path, toy / "val")


class Probe(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.direction = nn.Parameter(torch.ones(width))

    def forward(self, outputs):
        return ((outputs["frames"] @ self.direction).square() * outputs["frame_mask"]).sum() / 1000


@pytest.mark.parametrize(("stage", "width"), [("concepts", 32), ("pretraining", 64), ("weakly", 32)])
def test_a_loss_with_weights_of_its_own_is_trained_and_resumed(toy, tmp_path, stage, width):
    def train(out, steps, weight=1.0):
        schedule = {"steps": steps, "decay": "none", "batch_size": 4}
        settings = {f"{s}.{k}": v for s in ("concepts", "pretrain", "weakly") for k, v in schedule.items()}
        config = eventcap.load_config(train=toy / "train", preset="tiny", settings=settings)
        getattr(eventcap, f"run_{stage}")(
            config, tmp_path / out, losses=[Loss("probe", probe := Probe(width), weight)]
        )
        return probe.direction

    assert not torch.equal(train("resumed", 1), torch.ones(width))
    assert torch.equal(train("resumed", 2), train("whole", 2))
    with pytest.raises(EventcapError, match=r"differs in losses\.probe"):
        train("whole", 3, weight=2.0)


@pytest.mark.parametrize("zero_stage", [0, 2])
def test_parts_of_a_network_learn_at_their_own_rates(toy, tmp_path, zero_stage):
    def moved(out, **rates):
        torch.manual_seed(0)
        network = EventCounter(32)
        before = [weight.clone() for weight in (network.encoder.bias, network.head.bias)]
        config = tiny(toy / "train", 1, val=toy / "val", pretrain__zero_stage=zero_stage)
        eventcap.run_task(network, config, tmp_path / out, losses={"count": 1}, learning_rates=rates)
        return [
            (a - b).abs().max().item()
            for a, b in zip(before, (network.encoder.bias, network.head.bias), strict=True)
        ]

    # Adam's first step moves a weight by its learning rate, which the preset has at 0.003.
    assert moved("slow", encoder=1e-4) == pytest.approx([1e-4, 3e-3], rel=0.01)
    assert moved("frozen", encoder=0) == pytest.approx([0, 3e-3], rel=0.01)


def test_each_loss_has_its_weight_in_the_settings(toy, tmp_path):
    config = tiny(toy / "train", 1, pretrain__lambda=1, pretrain__mlm_weight=2, pretrain__mvfr_weight=0.5)
    [record] = records(eventcap.run_pretraining(config, tmp_path).parent)
    assert record["loss"] == pytest.approx(2 * record["loss_mlm"] + 0.5 * record["loss_mvfr"])
    with pytest.raises(EventcapError, match="a name of its own"):
        eventcap.run_pretraining(config, tmp_path / "other", losses=[Loss("mlm", sum)])
