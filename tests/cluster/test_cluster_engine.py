"""Half precision, ZeRO and a user's DeepSpeed config, in one process."""

import pytest
import torch
import yaml
from cluster_runs import Uneven, fit_uneven, loss_gap, model_bytes, signalled_in_step, small, weights
from helpers import records, write_json

import eventcap
from eventcap.core.errors import EventcapError, RunStopped
from eventcap.core.precision import LossScale
from eventcap.launch.cli import main


@pytest.mark.parametrize("train", [eventcap.run_pretraining, eventcap.run_finetuning])
def test_half_precision_follows_float32_and_keeps_float32_weights(toy, tmp_path, train):
    train(small(toy, 4, val=False), tmp_path / "float32")
    for precision, stage in (("bf16", 0), ("fp16", 3)):
        train(small(toy, 4, val=False, precision=precision, zero_stage=stage), tmp_path / precision)
        pairs = list(zip(records(tmp_path / precision), records(tmp_path / "float32"), strict=True))
        if any(half.get("fp16_skipped") for half, _ in pairs):
            pairs = pairs[:1]
        assert all(0 < abs(half["loss"] / full["loss"] - 1) < 0.01 for half, full in pairs)
        matrix = weights(tmp_path / precision)["text.embedding"]
        assert matrix.dtype == torch.float32
        assert (matrix != matrix.half()).float().mean() > 0.9  # not half-precision values, widened


@pytest.mark.parametrize("stage", [0, 2])
def test_fp16_skips_a_step_that_overflows_and_resumes_at_its_scale(tmp_path, stage):
    def train(out):
        fit_uneven(out, Uneven(loss_factor=20), precision="fp16", zero_stage=stage)

    train(tmp_path / "whole")
    first = records(tmp_path / "whole")[0]
    assert (first["fp16_skipped"], first["fp16_scale"]) == (1, 2**15)
    for step in (1, 6):
        with signalled_in_step(step), pytest.raises(RunStopped):
            train(tmp_path / "broken")
        untouched = Uneven().module.state_dict()["heads.1.weight"]
        assert torch.equal(weights(tmp_path / "broken")["heads.1.weight"], untouched) == (step == 1)
    train(tmp_path / "broken")
    assert model_bytes(tmp_path / "broken") == model_bytes(tmp_path / "whole")


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_an_lstm_learns_in_half_precision_what_it_does_in_float32(tmp_path, half):
    """A gradient that was clipped before it was unscaled would be too small even for Adam."""
    for precision in ("float32", half):
        fit_uneven(tmp_path / precision, Uneven(loss_factor=1e-4), precision=precision, clip_norm=1e-5)
    torch.testing.assert_close(weights(tmp_path / half), weights(tmp_path / "float32"), atol=5e-3, rtol=0)


def test_the_loss_scale_halves_and_doubles():
    assert LossScale(value=8, steady_steps=999).after(overflow=True) == LossScale(value=4)
    assert LossScale(value=8, steady_steps=999).after(overflow=False) == LossScale(value=16)
    assert LossScale(value=8).after(overflow=False) == LossScale(value=8, steady_steps=1)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_gradient_that_is_not_finite_stops_the_run_though_the_loss_is(tmp_path, stage):
    class Kinked(Uneven):
        def loss(self, inputs):
            return {"fit": (0 * super().loss(inputs)["fit"]).sqrt()}

    with pytest.raises(EventcapError, match="gradient is not finite at step 1, on the videos row0, row1"):
        fit_uneven(tmp_path, Kinked(), zero_stage=stage)


def test_a_run_may_change_its_zero_stage_and_leaves_a_plain_module(tmp_path):
    fit_uneven(tmp_path / "whole")
    for step, stage in ((2, 3), (4, 0), (6, 1)):
        with signalled_in_step(step), pytest.raises(RunStopped):
            fit_uneven(tmp_path / "broken", zero_stage=stage)
    task = fit_uneven(tmp_path / "broken", zero_stage=3)
    assert loss_gap(tmp_path / "broken", tmp_path / "whole") < 1e-5
    torch.testing.assert_close(dict(task.module.state_dict()), weights(tmp_path / "whole"))


def test_zero_3_leaves_torch_as_it_was_for_the_runs_after_it(tmp_path):
    with signalled_in_step(2), pytest.raises(RunStopped):
        fit_uneven(tmp_path, zero_stage=3)
    assert torch.nn.functional.linear is torch._C._nn.linear


def pretrain(toy, tmp_path, content, *flags):
    file = write_json(tmp_path / "deepspeed.json", content)
    training = ("--train", toy / "train", "--preset", "tiny", "--steps", 1, "--batch-size", 4)
    main(
        list(map(str, ("pretrain", *training, "--deepspeed-config", file, *flags, "--out", tmp_path / "run")))
    )


def test_a_users_deepspeed_config_reaches_deepspeed(toy, tmp_path, monkeypatch):
    import deepspeed

    content = {
        "train_batch_size": 4,
        "gradient_accumulation_steps": "auto",
        "bf16": {"enabled": True},
        "fp16": {"enabled": False, "hysteresis": 2},
        "zero_optimization": {"stage": 2, "allgather_bucket_size": 4096, "reduce_bucket_size": "auto"},
    }
    made, initialize = [], deepspeed.initialize
    monkeypatch.setattr(deepspeed, "initialize", lambda **given: made.append(initialize(**given)) or made[0])
    pretrain(toy, tmp_path, content)
    assert (made[0][0].zero_optimization_stage(), made[0][0].zero_allgather_bucket_size()) == (2, 4096)
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["pretrain"]
    assert (stored["precision"], stored["zero_stage"], stored["deepspeed"]) == ("bf16", 2, content)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ({"train_batch_size": 32}, (), "train_batch_size to 32, against 4 from --batch-size"),
        ({"gradient_accumulation_steps": 2}, (), "gradient_accumulation_steps to 2, against 1"),
        ({"gradient_clipping": 5}, (), "against 1.0 from clip_norm"),
        ({"zero_optimization": {"stage": 2}}, ("--zero-stage", 1), "against 1 from --zero-stage"),
        ({"zero_optimization": {"stage": 4}}, (), "zero_stage"),
        ({"bf16": {"enabled": False}}, ("--precision", "bf16"), "from --precision bf16"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, (), "fp16.enabled to True"),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, (), "fp16.loss_scale to 128"),
        ({"optimizer": {"type": "Lamb"}}, (), "The optimiser is AdamW"),
        ({"zero_optimisation": {"stage": 2}}, (), "cannot set zero_optimisation.stage"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, (), "nvme"),
        ({"zero_optimization": {"reduce_bucket_size": "big"}}, (), "DeepSpeed refuses its config"),
        ([], (), "should hold a JSON object"),
    ],
)
def test_a_deepspeed_config_that_conflicts_is_an_error(toy, tmp_path, capsys, content, flags, cause):
    with pytest.raises(SystemExit) as stop:
        pretrain(toy, tmp_path, content, *flags)
    *_, line = capsys.readouterr().err.splitlines()  # DeepSpeed refuses only after the run is announced
    assert stop.value.code == 1 and line.startswith("error: ") and cause in line
