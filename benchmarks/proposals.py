"""EC-SL's training pass, forward and backward, against a plain loop over the proposals.

    python benchmarks/proposals.py SHARDS [--preset NAME] [--batch-size N] [--repeats N]

Every sentence gets the nine windows of the paper's first epoch. A time is the least of the repeats.
"""

import time
from functools import partial

import torch
import tyro
from torch import Tensor

import eventcap
from eventcap.launch.training import open_data
from eventcap.models.ecsl.captioner import confidence
from eventcap.models.ecsl.grouping import windows
from eventcap.models.ecsl.network import ECSL, Videos
from eventcap.weakly.objective import Choice, choose, losses
from eventcap.weakly.rows import UntimedRows
from eventcap.weakly.task import FIRST_WINDOWS, WeakSupervision


def together(network: ECSL, rows: UntimedRows, proposals: Tensor) -> tuple[Videos, Choice]:
    videos = network.encode(rows.features)
    return videos, choose(network, videos, rows.sentences, proposals)


def one_by_one(network: ECSL, rows: UntimedRows, proposals: Tensor, share: bool) -> tuple[Videos, Choice]:
    """A pass with gradients for each proposal, from which the winners are picked."""
    videos, words, states, scores = network.encode(rows.features), rows.sentences.words, [], []
    for number, spans in enumerate(proposals.split(1, dim=1)):
        if number and not share:
            videos = network.encode(rows.features)
        states.append(network.read(videos, rows.sentences, spans))
        scores.append(confidence(network.captioner.log_probabilities(states[-1], words), words))
    winners = torch.arange(len(words)), torch.cat(scores, dim=1).argmax(dim=1)
    return videos, Choice(proposals[winners], torch.cat(states, dim=1)[winners][:, None])


WAYS = {
    "Together": together,
    "Plain loop": partial(one_by_one, share=False),
    "Loop that encodes once": partial(one_by_one, share=True),
}


def main(shards: str, /, *, preset: str = "paper", batch_size: int = 32, repeats: int = 3) -> None:
    settings = {"weakly.batch_size": batch_size, "weakly.network.dropout": 0}
    config = eventcap.load_config(train=shards, preset=preset, settings=settings)
    task = WeakSupervision(open_data(config), config.weakly, preset, config.seed)
    batch, network = task.batch(0, range(batch_size)), task.model.module
    spans = torch.tensor(windows(network.settings.frames, FIRST_WINDOWS)).expand(batch.captions, -1, 2)

    seconds: dict[str, list[float]] = {name: [] for name in WAYS}
    totals = {}
    for _ in range(repeats):
        for name, way in WAYS.items():
            network.zero_grad()
            started = time.process_time()
            videos, choice = way(network, batch.inputs, spans)
            sums, _ = losses(network, videos, batch.inputs, choice, task.concept_weights, config.weakly)
            totals[name] = task.total({key: sums[key] / count for key, count in batch.targets.items()})
            totals[name].backward()
            seconds[name].append(time.process_time() - started)

    print("| Way | CPU s | Times as long | Loss |\n|---|---|---|---|")
    for name, each in seconds.items():
        ratio = min(each) / min(seconds["Together"])
        print(f"| {name} | {min(each):.2f} | {ratio:.1f} | {totals[name].item():.5f} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
