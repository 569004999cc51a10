"""Very small runs, ways to break into them, and what to compare afterwards."""

import json
import os
import signal
from contextlib import contextmanager
from dataclasses import dataclass

import mlflow
import pytest
import torch
import yaml
from helpers import records, tiny
from safetensors.torch import load_file, save_file
from torch import nn

from eventcap.core.distributed.world import join_world
from eventcap.training.engine import Engine
from eventcap.training.loop import fit
from eventcap.training.run_folder import RunFolder
from eventcap.training.settings import LoopSettings
from eventcap.training.task import Batch, ForwardPass, Task


def small(toy, steps=8, val=True, **loop):
    """UEDVC with dropout, on four micro-batches a step. `loop` holds settings of both stages."""
    loop = {"micro_batch_size": 2, "validate_every": 1000} | loop
    settings = {
        f"{stage}.{name}": value for stage in ("pretrain", "finetune") for name, value in loop.items()
    }
    sizes = {"model.width": 16, "model.feedforward": 32, "model.cross_layers": 1, "model.dropout": 0.1}
    return tiny(toy / "train", steps, val=toy / "val" if val else None, **sizes, **settings)


def config_file(config, path):
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return path


@contextmanager
def during_step(number, action):
    """Call `action` as step `number` (from 1) begins."""
    real_step = Engine.step

    def step(self, step, batches):
        if step + 1 == number:
            action()
        return real_step(self, step, batches)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "step", step)
        yield


def signalled_in_step(number, which=signal.SIGUSR1):
    return during_step(number, lambda: os.kill(os.getpid(), which))


def steps_logged(run):
    log = run / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def loss_gap(run, other):
    """The largest difference in any loss of any step. Both runs must have each step once."""
    ours, theirs = records(run), records(other)
    assert [r["step"] for r in ours] == [r["step"] for r in theirs] == list(range(1, len(theirs) + 1))
    assert [r.keys() for r in ours] == [r.keys() for r in theirs]
    return max(abs(a[key] - b[key]) for a, b in zip(ours, theirs, strict=True) for key in a if "loss" in key)


def model_bytes(run):
    return next((run / "model").glob("*.safetensors")).read_bytes()


def weights(run):
    return load_file(next((run / "model").glob("*.safetensors")))


def mlflow_store(run):
    return mlflow.MlflowClient(json.loads((run / "mlflow.json").read_text())["default_uri"])


def mlflow_runs(run):
    client, name = mlflow_store(run), "/".join(run.parts[-2:])
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return [found for found in client.search_runs(experiments) if found.info.run_name == name]


@dataclass(frozen=True)
class _Numbers:
    values: torch.Tensor  # (rows, 3, 5)
    head: int

    def to(self, device):
        return self


class Uneven(Task):
    """All that makes a task hard on ZeRO.

    Micro-batches of one step use different heads, one head is never used, a weight is read outside its
    module, another is frozen, and only the first rank has anything to validate.
    """

    def __init__(self, poisoned_row=None, loss_factor=1.0):
        torch.manual_seed(0)
        heads = nn.ModuleList(nn.Linear(7, 1) for _ in range(4))
        self.module = nn.ModuleDict({"lstm": nn.LSTM(5, 7, batch_first=True), "heads": heads})
        heads[0].bias.requires_grad = False
        self.loss_weights, self.best_by = {"fit": loss_factor}, "loss"
        self._poisoned_row = poisoned_row

    def batch(self, step, rows):
        seeds = [torch.Generator().manual_seed(100 * step + row) for row in rows]
        values = torch.stack([torch.randn(3, 5, generator=seed) for seed in seeds])
        if step == 2 and self._poisoned_row in rows:
            values[0] = torch.nan
        inputs, source = _Numbers(values, (step + rows[0]) % 3), ("even", "odd@2")[step % 2]
        return Batch("any", [f"row{row}" for row in rows], 0, {"fit": len(rows)}, inputs, source)

    def forward(self, inputs):
        return ForwardPass(self._losses(inputs), {})

    def _losses(self, inputs):
        head = self.module["heads"][inputs.head]
        states = self.module["lstm"](inputs.values)[0][:, -1]
        predicted = (head(states) + states @ head.weight.T)[:, 0]
        return {"fit": (predicted - inputs.values.mean(dim=(1, 2))).square().sum()}

    def validation_batches(self, world, size):
        return iter([self.batch(99, range(n, n + 2)) for n in (0, 2, 4)] if world.leads else [])

    def save_model(self, folder, state_of):
        folder.mkdir(exist_ok=True)
        save_file(state_of(self.module), folder / "uneven.safetensors")


def fit_uneven(out, task=None, seed=0, **loop):
    defaults = {"steps": 8, "batch_size": 8, "micro_batch_size": 2, "learning_rate": 0.03, "clip_norm": 0.3}
    run, task = RunFolder(out, "uneven", {}, {"seed": seed}), task or Uneven()
    fit(task, LoopSettings(**defaults | {"precision": "float32"} | loop), run, join_world(), seed)
    return task
