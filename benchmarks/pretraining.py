"""What pretraining is worth, as tables and a plot. The same command, run again, resumes.

    python benchmarks/pretraining.py recipe extra tasks keeping --transfer DIR --msrvtt DIR --out FOLDER
    python benchmarks/pretraining.py alone labels --transfer DIR --more-labels DIR --msrvtt DIR --out FOLDER
    python benchmarks/pretraining.py same-data stability --stitched DIR --simulated DIR --out FOLDER

Each DIR of videos holds train.json, val_1.json and features.h5. That of --transfer also holds extra.txt,
which lists the clips of --msrvtt that none of its videos contains. No run sees the videos it is scored on.
"""

import json
import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Literal

import tyro
from matplotlib.figure import Figure

import eventcap
from eventcap.core.files import read_records
from eventcap.models.folder import load_as, save_model
from eventcap.models.uedvc.model import UedvcModel

Study = Literal["recipe", "alone", "labels", "extra", "tasks", "keeping", "same-data", "stability"]
Scores = dict[str, float]

_LABELLED_VIDEOS, _TRANSFER_VIDEOS = (25, 100, 400), 100
_COLUMNS = {"seconds": "CPU s", "recall": "Recall", "precision": "Precision", "f1": "F1", "cider": "CIDEr"}
_MASKED = {"pretrain.generative": 0, "pretrain.lambda": 0.5, "model.next_word": False}


@dataclass(frozen=True)
class Run:
    """A run of the preset `small`, on the first `videos` labelled videos and the first `clips` extra ones."""

    videos: int | None = 100  # None is all of --stitched, in place of --transfer
    clips: int = 650
    pretrains: bool = True
    settings: dict[str, object] = field(default_factory=dict)
    # Another way to fine-tune the pretrained model of the plain `Run()`, whose CPU time is then left out.
    ending: Literal["fine-tuned", "replayed", "averaged"] | None = None

    @property
    def name(self) -> str:
        """The same run has the same folder in every study, and so is trained once."""
        command = self.ending or ("train" if self.pretrains else "finetune")
        settings = (f"{name}={value}" for name, value in sorted(self.settings.items()))
        return ",".join([command, f"videos={self.videos or 'stitched'}", f"clips={self.clips}", *settings])


_ALONE = Run(clips=0, pretrains=False)
_FULL = {"finetune.steps": 50, "finetune.learning_rate": 2e-3}  # as fine-tuning alone has them
_STUDIES: dict[Study, dict[str, Run]] = {
    "recipe": {"`train`, with the extra clips": Run(), "Fine-tuning alone": _ALONE},
    "alone": {
        f"{videos} videos, {steps} steps": replace(_ALONE, videos=videos, settings={"finetune.steps": steps})
        for videos, lengths in {25: [30], 100: [15, 30, 40, 70, 100, 200, 500], 400: [60]}.items()
        for steps in lengths
    },
    "labels": {
        f"{videos} videos, {'with' if run.pretrains else 'without'} pretraining": replace(run, videos=videos)
        for run in (Run(), _ALONE)
        for videos in _LABELLED_VIDEOS
    },
    "extra": {"No extra clips": _ALONE} | {f"{n} extra clips": Run(clips=n) for n in (80, 160, 325, 650)},
    "tasks": {
        "No pretraining": _ALONE,
        "MLM": Run(settings=_MASKED | {"pretrain.lambda": 1, "pretrain.mvfr": False}),
        "MLM, MVFR": Run(settings=_MASKED | {"pretrain.lambda": 1}),
        "MEFM": Run(settings=_MASKED | {"pretrain.lambda": 0}),
        "MLM, MVFR, MEFM": Run(settings=_MASKED),
        "Half masked, half generative": Run(settings={"pretrain.generative": 0.5}),
        "Generative, λ = 3/4": Run(settings={"pretrain.lambda": 0.75}),
        "Generative": Run(),
        "Generative, clips not stitched": Run(settings={"stitch": False}),
        "Generative, concepts": Run(settings={"train_concepts": True}),
        "Generative, concepts averaged over folds": Run(
            settings={"train_concepts": True, "concepts.network.average_folds": True}
        ),
    },
    "keeping": {
        "Gently: 32 steps at a tenth of the rate": Run(ending="fine-tuned"),
        "Not at all": Run(
            settings={"finetune.steps": 1, "finetune.learning_rate": 1e-6}, ending="fine-tuned"
        ),
        "In full: 50 steps at the full rate": Run(settings=_FULL, ending="fine-tuned"),
        "In full, then averaged with the pretrained weights": Run(settings=_FULL, ending="averaged"),
        "In full, with the clips replayed": Run(settings=_FULL, ending="replayed"),
    },
    "same-data": {"`train`": Run(None, 0), "Fine-tuning alone": Run(None, 0, pretrains=False)},
}


@dataclass(frozen=True)
class Benchmark:
    studies: tyro.conf.Positional[tuple[Study, ...]]
    out: Path
    seeds: int = 3
    transfer: Path | None = None
    """100 labelled videos, and the videos that are scored."""
    more_labels: Path | None = None
    """400 labelled videos of the same kind, for `alone` and `labels`."""
    msrvtt: Path | None = None
    """The extra clips' videodatainfo.json and features.h5."""
    stitched: Path | None = None
    """A large labelled set, for `same-data`."""
    simulated: Path | None = None
    """The videos on which `stability` trains the preset `base`."""

    def report(self, study: Study) -> None:
        if study == "stability":
            self._report_stability()
            return
        runs = _STUDIES[study]
        results = {label: [self._scores(run, n) for n in range(self.seeds)] for label, run in runs.items()}
        print(f"\n| Run | {' | '.join(_COLUMNS.values())} |\n{'|---' * (1 + len(_COLUMNS))}|")
        for label, seeds in results.items():
            cells = (_cell([each[name] for each in seeds]) for name in _COLUMNS)
            print(f"| {label} | {' | '.join(cells)} |", flush=True)
        if study == "labels":
            curves = [[results[k] for k in runs if runs[k].pretrains == each] for each in (True, False)]
            _plot(*curves, self.out / "labels.png")

    def _scores(self, run: Run, seed: int) -> Scores:
        folder = self._run_folder(run, seed)
        if (result := folder / "result.json").exists():
            return json.loads(result.read_text())
        if run.ending:
            self._scores(Run(), seed)
        data = self._folder("transfer" if run.videos else "stitched")
        started = time.process_time()  # a resumed run counts only its last stretch
        model = self._averaged(run, seed) if run.ending == "averaged" else self._train(run, seed, data)
        seconds = time.process_time() - started
        predictions = folder / "predictions.json"
        eventcap.predict(model, self._shards(data, "val_1"), out=predictions)
        scores = eventcap.evaluate(predictions, references=data / "val_1.json", meteor=False).scores
        result.write_text(json.dumps({"seconds": seconds, **scores}))
        return json.loads(result.read_text())

    def _run_folder(self, run: Run, seed: int) -> Path:
        return self.out / f"{run.name},seed={seed}"

    def _train(self, run: Run, seed: int, data: Path) -> Path:
        labelled = self._folder("more_labels") if (run.videos or 0) > _TRANSFER_VIDEOS else data
        train = [self._shards(labelled, "train", run.videos)]
        if run.clips and run.ending != "fine-tuned":
            train.append(self._extra_shards(run.clips))
        init = self._run_folder(Run(), seed) / "pretrain" if run.ending else None
        settings = {"seed": seed, "stitch": len(train) > 1} | run.settings
        config = eventcap.load_config(train=train, init=init, preset="small", settings=settings)
        command = eventcap.run_recipe if run.pretrains and not init else eventcap.run_finetuning
        return command(config, self._run_folder(run, seed))

    def _averaged(self, run: Run, seed: int) -> Path:
        """The mean of the weights before and after fine-tuning."""
        self._scores(tuned := replace(run, ending="fine-tuned"), seed)
        model = load_as(UedvcModel, self._run_folder(tuned, seed))
        start = load_as(UedvcModel, self._run_folder(Run(), seed) / "pretrain")
        [after], [before] = model.networks.values(), start.networks.values()
        for weight, earlier in zip(after.module.parameters(), before.module.parameters(), strict=True):
            weight.data[: len(earlier)].lerp_(earlier.data, 0.5)  # fine-tuning may have added words
        save_model(model, folder := self._run_folder(run, seed) / "model")
        return folder

    def _report_stability(self) -> None:
        train, folder = self._shards(self._folder("simulated"), "train"), self.out / "base"
        settings = {"pretrain": {"steps": 1000, "batch_size": 8}}  # a CPU would take hours over batches of 64
        config = eventcap.load_config(train=train, preset="base", settings=settings)
        eventcap.run_pretraining(config, folder)  # which stops with an error at a loss that is not finite
        losses = [record["loss"] for record in read_records(folder / "metrics.jsonl")]
        print("\n| Steps | Mean loss | Highest loss |\n|---|---|---|")
        for first in range(0, len(losses), 100):
            part = losses[first : first + 100]
            print(f"| {first + 1} to {first + len(part)} | {mean(part):.2f} | {max(part):.2f} |")

    def _shards(self, data: Path, split: str, videos: int | None = None) -> Path:
        """The shards of a split, or of its first `videos`."""
        names = list(json.loads((data / f"{split}.json").read_text()))
        if len(names) < (videos or 0):
            raise SystemExit(f"{data / split}.json has {len(names)} videos, and this study needs {videos}.")
        return self._prepared(f"{data.resolve().name}-{split}", data / f"{split}.json", names[:videos])

    def _extra_shards(self, clips: int) -> Path:
        names = (self._folder("transfer") / "extra.txt").read_text().split()
        return self._prepared("extra", self._folder("msrvtt") / "videodatainfo.json", names[:clips])

    def _prepared(self, label: str, annotations: Path, names: list[str]) -> Path:
        shards = self.out / "shards" / f"{label}-{len(names)}"
        if not shards.exists():
            shards.parent.mkdir(parents=True, exist_ok=True)
            (chosen := shards.with_suffix(".txt")).write_text("\n".join(names))
            features = annotations.with_name("features.h5")
            eventcap.prepare(annotations, features=features, split=str(chosen), out=shards)
        return shards

    def _folder(self, flag: str) -> Path:
        if (folder := getattr(self, flag)) is None:
            raise SystemExit(f"This study needs --{flag.replace('_', '-')} DIR.")
        return folder


def _cell(values: list[float]) -> str:
    """The mean over the seeds, and their range."""
    return f"{mean(values):.1f}" + (f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else "")


def _plot(pretrained: list[list[Scores]], alone: list[list[Scores]], file: Path) -> None:
    """Draw each score against the number of labelled videos, and say how many labels pretraining saves."""
    figure = Figure(figsize=(7.6, 3), layout="constrained")
    for panel, score in zip(figure.subplots(1, 2), ("cider", "f1"), strict=True):
        means = []
        for label, curve in (("Pretrained on extra clips", pretrained), ("Fine-tuning alone", alone)):
            values = [[each[score] for each in seeds] for seeds in curve]
            means.append([mean(each) for each in values])
            panel.plot(_LABELLED_VIDEOS, means[-1], marker="o", label=label)
            panel.fill_between(_LABELLED_VIDEOS, list(map(min, values)), list(map(max, values)), alpha=0.2)
        panel.set(xscale="log", xlabel="Labelled videos", ylabel=_COLUMNS[score])
        panel.set_xticks(_LABELLED_VIDEOS, map(str, _LABELLED_VIDEOS))
        panel.minorticks_off()
        enough = (n for n, value in zip(_LABELLED_VIDEOS, means[0], strict=True) if value >= means[1][-1])
        fewest, most = min(enough, default=math.inf), _LABELLED_VIDEOS[-1]
        needed = f"{fewest} videos" if fewest <= most else "more videos than were tried"
        print(f"To reach the {_COLUMNS[score]} of {most} videos alone, a pretrained model needs {needed}.")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, dpi=110)
    print(f"The plot is {file}.")


if __name__ == "__main__":
    benchmark = tyro.cli(Benchmark, description=__doc__)
    for each in benchmark.studies:
        benchmark.report(each)
