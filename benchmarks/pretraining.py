"""What pretraining is worth, as tables. The same command, run again, resumes.

    python benchmarks/pretraining.py recipe alone tasks keeping --transfer DIR --msrvtt DIR --out FOLDER

The DIR of --transfer holds train.json, val_1.json, features.h5 and extra.txt,
which lists the clips of --msrvtt that none of its videos contains. No run sees the videos it is scored on.
"""

import json
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Literal

import tyro

import eventcap
from eventcap.models.folder import load_as, save_model
from eventcap.models.uedvc.model import UedvcModel

Study = Literal["recipe", "alone", "tasks", "keeping"]
Scores = dict[str, float]

_COLUMNS = {"seconds": "CPU s", "recall": "Recall", "precision": "Precision", "f1": "F1", "cider": "CIDEr"}
_MASKED = {"pretrain.generative": 0, "pretrain.lambda": 0.5, "model.next_word": False}


@dataclass(frozen=True)
class Run:
    """A run of the preset `small`, on the first `videos` labelled videos and the first `clips` extra ones."""

    videos: int = 100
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
        return ",".join([command, f"videos={self.videos}", f"clips={self.clips}", *settings])


_ALONE = Run(clips=0, pretrains=False)
_FULL = {"finetune.steps": 50, "finetune.learning_rate": 2e-3}  # as fine-tuning alone has them
_STUDIES: dict[Study, dict[str, Run]] = {
    "recipe": {"`train`, with the extra clips": Run(), "Fine-tuning alone": _ALONE},
    "alone": {
        f"{steps} steps": replace(_ALONE, settings={"finetune.steps": steps})
        for steps in (15, 30, 40, 70, 100, 200, 500)
    },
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
}


@dataclass(frozen=True)
class Benchmark:
    studies: tyro.conf.Positional[tuple[Study, ...]]
    out: Path
    transfer: Path
    """100 labelled videos, and the videos that are scored."""
    msrvtt: Path
    """The extra clips' videodatainfo.json and features.h5."""
    seeds: int = 3

    def report(self, study: Study) -> None:
        runs = _STUDIES[study]
        results = {label: [self._scores(run, n) for n in range(self.seeds)] for label, run in runs.items()}
        print(f"\n| Run | {' | '.join(_COLUMNS.values())} |\n{'|---' * (1 + len(_COLUMNS))}|")
        for label, seeds in results.items():
            cells = (_cell([each[name] for each in seeds]) for name in _COLUMNS)
            print(f"| {label} | {' | '.join(cells)} |", flush=True)

    def _scores(self, run: Run, seed: int) -> Scores:
        folder = self._run_folder(run, seed)
        if (result := folder / "result.json").exists():
            return json.loads(result.read_text())
        if run.ending:
            self._scores(Run(), seed)
        data = self.transfer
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
        train = [self._shards(data, "train", run.videos)]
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

    def _shards(self, data: Path, split: str, videos: int | None = None) -> Path:
        """The shards of a split, or of its first `videos`."""
        names = list(json.loads((data / f"{split}.json").read_text()))
        if len(names) < (videos or 0):
            raise SystemExit(f"{data / split}.json has {len(names)} videos, and this study needs {videos}.")
        return self._prepared(f"{data.resolve().name}-{split}", data / f"{split}.json", names[:videos])

    def _extra_shards(self, clips: int) -> Path:
        names = (self.transfer / "extra.txt").read_text().split()
        return self._prepared("extra", self.msrvtt / "videodatainfo.json", names[:clips])

    def _prepared(self, label: str, annotations: Path, names: list[str]) -> Path:
        shards = self.out / "shards" / f"{label}-{len(names)}"
        if not shards.exists():
            shards.parent.mkdir(parents=True, exist_ok=True)
            (chosen := shards.with_suffix(".txt")).write_text("\n".join(names))
            features = annotations.with_name("features.h5")
            eventcap.prepare(annotations, features=features, split=str(chosen), out=shards)
        return shards


def _cell(values: list[float]) -> str:
    """The mean over the seeds, and their range."""
    return f"{mean(values):.1f}" + (f" ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else "")


if __name__ == "__main__":
    benchmark = tyro.cli(Benchmark, description=__doc__)
    for each in benchmark.studies:
        benchmark.report(each)
