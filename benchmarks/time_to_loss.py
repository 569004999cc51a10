"""Training time to one validation loss: `small` against the paper's recipe at the same size.

    python benchmarks/time_to_loss.py TRAIN_SHARDS VAL_SHARDS --out FOLDER

Both learn captioning from scratch, on eventcap's engine, and each run has a whole schedule of its own.
The paper's loss at its best learning rate is the target. `small` gets the fewest steps that reach it.
Times are of the training steps alone, in CPU seconds where there is no GPU. The same command, run again,
skips the runs that are done.
"""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import tyro

import eventcap
from eventcap.core.console import say
from eventcap.core.distributed.world import join_world
from eventcap.datasets.sampling.examples import Examples
from eventcap.datasets.shards.read import Shards
from eventcap.finetune.task import Finetuning
from eventcap.launch.config import Config, with_settings
from eventcap.launch.resolve import open_data, precisions
from eventcap.models.start import starting_model
from eventcap.models.uedvc.losses import row_losses, row_targets
from eventcap.models.uedvc.network import UedvcNetwork
from eventcap.models.uedvc.rows import Rows
from eventcap.pretrain.causal_rows import CausalRows
from eventcap.training.engine import Engine, OptimizerState
from eventcap.training.loader import BatchPlan, load_steps

_SIZES = ("width", "heads", "feedforward", "cross_layers", "max_frames", "max_words", "max_vocabulary")


class Run(NamedTuple):
    loss: float
    seconds: float
    preset: str
    steps: int
    learning_rate: float


def main(
    train: str,
    val: str,
    /,
    *,
    out: Path,
    paper_steps: int = 2000,
    paper_rate: float | None = None,
    first_steps: int = 250,
    captions: int = 32,
    learning_rate: float = 4e-3,
    decay: str = "cosine",
) -> None:
    """Args:
    paper_rate: The paper's best learning rate at `paper_steps`, if known. It saves that recipe's search.
    first_steps: Of `small`, whose learning rate is chosen at this length.
    captions: A step, for both. A row of `small` holds all of a video's.
    learning_rate: Where the search starts. It halves or doubles for as long as the loss falls.
    decay: The schedule of `small`.
    """
    out.mkdir(parents=True, exist_ok=True)
    sizes = eventcap.load_config(train=train, preset="small").model.model_dump(include=set(_SIZES))
    data = "-".join(Shards([each]).checksum[:8] for each in (train, val))
    counts = Shards([train]).manifests[0]
    runs: list[Run] = []

    def run(preset: str, steps: int, rate: float) -> Run:
        batch_size = captions if preset == "paper" else round(captions * counts.videos / counts.captions)
        loop = {"steps": steps, "learning_rate": rate, "batch_size": batch_size}
        loop["decay"] = "cosine" if preset == "paper" else decay
        config = eventcap.load_config(
            train=train, val=val, preset=preset, settings={"model": sizes, "finetune": loop}
        )
        file = out / f"{preset}-{steps}-{batch_size}-{rate:g}-{loop['decay']}-{data}.json"
        if not file.exists():
            file.write_text(json.dumps([*_train(config), preset, steps, rate]))
        runs.append(Run(*json.loads(file.read_text())))
        say(str(runs[-1]))
        return runs[-1]

    def at_best_rate(preset: str, steps: int, rate: float) -> Run:
        best = first = run(preset, steps, rate)
        for factor in (0.5, 2):
            while (other := run(preset, steps, best.learning_rate * factor)).loss < best.loss:
                best = other
            if best is not first:
                break
        return best

    if paper_rate:
        target = run("paper", paper_steps, paper_rate)
    else:
        target = at_best_rate("paper", paper_steps, learning_rate)
        # A target that it reaches long before its end would flatter us.
        while (sooner := run("paper", target.steps // 2, target.learning_rate)).loss <= target.loss:
            target = sooner
    ours = at_best_rate("small", first_steps, learning_rate)
    while ours.loss > target.loss and ours.seconds < target.seconds:
        ours = run("small", round(1.1 * ours.steps), ours.learning_rate)
    while (sooner := run("small", round(ours.steps / 1.1), ours.learning_rate)).loss <= target.loss:
        ours = sooner

    print("| Preset | Steps | Learning rate | Seconds | Validation loss |\n" + "|---" * 5 + "|")
    for each in runs:
        print("| {2} | {3} | {4:g} | {1:.0f} | {0:.3f} |".format(*each))
    outcome = f"does in {ours.seconds:.0f} s: {target.seconds / ours.seconds:.1f} times as fast"
    print(
        f"\nThe paper's recipe reaches {target.loss:.3f} in {target.seconds:.0f} s. "
        f"small {outcome if ours.loss <= target.loss else 'does not'}."
    )


def _train(config: Config) -> tuple[float, float]:
    world, data = join_world(), open_data(config)
    settings = with_settings(config, precisions(config, ["finetune"], world), "The benchmark").finetune
    model = starting_model(config, data.train, "captioner")
    task = Finetuning(model, "captioning", replace(data, val=None), settings, config.seed)
    plan = BatchPlan.make(settings, world)
    engine = Engine(task, settings, plan, world, config.seed, OptimizerState())
    clock = time.process_time if world.device.type == "cpu" else time.perf_counter
    started = clock()
    for step, batches in enumerate(load_steps(task, range(settings.steps), plan.rows(), 0, world.device)):
        engine.step(step, batches)
    seconds = clock() - started
    engine.release()

    network = model.networks["captioner"]
    assert data.val
    examples = Examples(data.val, network.vocabulary, config.model.max_frames, config.model.max_words)
    return _loss_a_word(network, examples), seconds


@torch.no_grad()
def _loss_a_word(network: UedvcNetwork, examples: Examples) -> float:
    """Of every word and end marker, without smoothing, whatever share of them training masked."""
    module, total, words = network.module.eval(), 0.0, 0
    layout = CausalRows(True, 1, module.settings.next_word).captioning
    videos = range(len(examples.shards))
    for first in videos[::16]:
        rows = Rows.stack([layout(examples.whole(video), None) for video in videos[first : first + 16]])
        total += row_losses(module, rows.to(module.device), label_smoothing=0).losses["words"].item()
        words += row_targets(rows, module.settings)["words"]
    return total / words


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
