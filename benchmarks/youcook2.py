"""How good is a pretrained language model as the captioner, on YouCook2's speech and on MSR-VTT's features?

    python benchmarks/youcook2.py DATA --out FOLDER [--rows given found clips] [--trial]

DATA holds youcook2/ (yc2_annotations_trainval.json, segment_speech.json and timed_speech.json) and msrvtt/
(videodatainfo.json and features.h5). The checkpoint and the decoding are chosen on videos held out from the
training split, and each validation split is scored once. The same command, run again, resumes.

- given: YouCook2's validation segments, described from their speech.
- found: its validation videos in timed_speech.json, whose events the model finds. It needs the row `given`.
- clips: MSR-VTT's clips from their features, beside the word-level captioner.

segment_speech.json has speech only inside the annotated segments, which gives their boundaries away. So only
the captioner trains on it, and nothing is detected from it.
"""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

import eventcap
from eventcap.core.files import read_records
from eventcap.core.types import Precision, Prediction
from eventcap.datasets.annotations.predictions import write_predictions
from eventcap.datasets.annotations.read import read_annotations
from eventcap.datasets.shards.read import Shards
from eventcap.datasets.speech.phrases import words_between
from eventcap.evaluation.report import Report

Row = Literal["given", "found", "clips"]

_HELD_OUT, _HELD_OUT_TIMED = 100, 40  # training videos; the timed ones are among the 100
_BATCH_SIZE = 16
_DECODINGS: list[dict[str, Any]] = [{"beam_size": 1}, {"beam_size": 4}]
_CONFIDENCES = (0.0, 0.05, 0.1, 0.2)
_FIRST_WORDS = 12
_PUBLISHED = {"corpus_cider": 106.0, "corpus_bleu_4": 8.55, "corpus_meteor": 16.93}  # Hessel et al. 2019
_TRIAL_VIDEOS, _TRIAL_STEPS = 3, 2


def main(
    data: Path,
    /,
    *,
    out: Path,
    rows: tuple[Row, ...] = ("given", "found", "clips"),
    language_model: str = "google/flan-t5-small",
    epochs: float = 2,
    precision: Precision | Literal["auto"] = "auto",
    trial: bool = False,
) -> None:
    """Args:
    epochs: The YouCook2 captioner's passes over its captions.
    precision: Of training.
    trial: Run a few steps on a few videos, without Java, only to see that everything works.
    """
    bench = _Benchmark(data, out, language_model, precision, trial)
    tables = []
    if "given" in rows or "found" in rows:
        captioner, decoding = bench.train_captioner(epochs)
        tables += [bench.given(captioner, decoding)] if "given" in rows else []
        tables += [bench.found(captioner, decoding)] if "found" in rows else []
    tables += [bench.clips()] if "clips" in rows else []
    if trial:
        tables.insert(0, "This was a trial, so its scores mean nothing.")
    (out / "results.md").write_text(text := "\n\n".join(tables) + "\n")
    print(text)


@dataclass(frozen=True)
class _Benchmark:
    data: Path
    out: Path
    language_model: str
    precision: str
    trial: bool

    def train_captioner(self, epochs: float) -> tuple[Path, dict[str, Any]]:
        """Train with the default settings, and choose how to decode."""
        train, held_out, _ = self._youcook2("segment")
        loop = {"task": "captioning", "best_by": "corpus_cider", "decay": "linear", "batch_size": _BATCH_SIZE}
        loop |= {"epochs": epochs, "validate_every": 600}
        settings = {f"finetune.{name}": value for name, value in loop.items()}
        run = self._train("captioner", train, held_out, settings | {"language_model": self.language_model})
        return run, self._choose(run, held_out, _DECODINGS, "corpus_cider", given_events=True)

    def given(self, captioner: Path, decoding: dict[str, Any]) -> str:
        train, _, val = self._youcook2("segment")
        report = self._score(captioner, val, train, given_events=True, **decoding)
        copied = self._evaluate(self._first_words(val), val, train, given_events=True)
        rivals = {f"The speech's first {_FIRST_WORDS} words": copied.scores}
        rivals["Hessel et al. 2019, from other transcripts"] = _PUBLISHED
        log = read_records(captioner / "metrics.jsonl")
        minutes = sum(record["seconds"] - record.get("validation_seconds", 0) for record in log) / 60
        title = f"YouCook2, given segments; {len(log):,} steps in {minutes:.0f} minutes"
        return _table(f"{title}; {decoding}", list(_PUBLISHED), report, rivals)

    def found(self, captioner: Path, decoding: dict[str, Any]) -> str:
        train, held_out, val = self._youcook2("timed")
        run = self._train("detector", train, held_out, {"init": captioner, "finetune.task": "detection"})
        options = [decoding | {"min_confidence": each} for each in _CONFIDENCES]
        chosen = self._choose(run, held_out, options, "cider" if self.trial else "soda_c")
        title = f"YouCook2, events found by the model; {chosen}"
        return _table(title, ["soda_c", "cider", "f1"], self._score(run, val, train, **chosen), {})

    def clips(self) -> str:
        annotations, features = self.data / "msrvtt/videodatainfo.json", self.data / "msrvtt/features.h5"
        training, val_ids = (
            _shuffled(read_annotations(annotations, split)) for split in ("train", "validate")
        )
        splits = training[_HELD_OUT:], training[:_HELD_OUT], val_ids
        train, held_out, val = self._prepare("msrvtt", annotations, splits, features=features)
        reports = {}
        language = {"language_model": self.language_model, "finetune.epochs": 1}
        for name, settings in (("language", language), ("words", {})):
            run = self._train(f"msrvtt-{name}", train, held_out, settings)
            chosen = self._choose(run, held_out, [*_DECODINGS, {"samples": 32}], "cider")
            reports[name] = self._score(run, val, train, **chosen)
        rivals = {"The word-level captioner": reports["words"].scores}
        return _table(
            "MSR-VTT's clips, from features alone", ["cider", "bleu_4"], reports["language"], rivals
        )

    def _youcook2(self, kind: Literal["segment", "timed"]) -> list[Path]:
        """Shards of the training, held-out and validation videos that one file of speech has."""
        folder = self.data / "youcook2"
        annotations = folder / "yc2_annotations_trainval.json"
        timed = json.loads((folder / "timed_speech.json").read_text()).keys()
        training, val = (
            _shuffled(read_annotations(annotations, split)) for split in ("training", "validation")
        )
        # The captioner must not have trained on the videos that choose the detector's settings.
        held_out = [name for name in training if name in timed][:_HELD_OUT_TIMED]
        held_out += [name for name in training if name not in timed][: _HELD_OUT - _HELD_OUT_TIMED]
        splits = [name for name in training if name not in held_out], held_out, val
        kept = [[name for name in ids if kind == "segment" or name in timed] for ids in splits]
        return self._prepare(kind, annotations, kept, speech=folder / f"{kind}_speech.json")

    def _prepare(
        self, name: str, annotations: Path, splits: Iterable[list[str]], **inputs: Any
    ) -> list[Path]:
        folders = [self.out / "shards" / f"{name}-{split}" for split in ("train", "held-out", "val")]
        for folder, ids in zip(folders, splits, strict=True):
            if not (folder / "manifest.json").exists():
                folder.parent.mkdir(parents=True, exist_ok=True)
                listing = folder.with_suffix(".txt")
                listing.write_text("\n".join(ids[: _TRIAL_VIDEOS if self.trial else None]) + "\n")
                eventcap.prepare(annotations, split=str(listing), out=folder, **inputs)
        return folders

    def _train(self, name: str, train: Path, held_out: Path, settings: dict[str, Any]) -> Path:
        settings = {"finetune.precision": self.precision, "finetune.meteor": False} | settings
        if self.trial:
            settings |= {"finetune.steps": _TRIAL_STEPS, "finetune.epochs": None}
        run = self.out / name
        eventcap.run_finetuning(
            eventcap.load_config(train=train, val=held_out, preset="small", settings=settings, out=run), run
        )
        return run

    def _choose(
        self, run: Path, held_out: Path, options: list[dict[str, Any]], score: str, given_events: bool = False
    ) -> dict[str, Any]:
        """The options of `predict` with the best score on the held-out videos."""

        def merit(option: dict[str, Any]) -> float:
            report = self._score(run, held_out, None, given_events, meteor=score == "soda_c", **option)
            print(f"Held-out {score} {report.scores[score]:.1f} with {option}", flush=True)
            return report.scores[score]

        return max(options[: 1 if self.trial else None], key=merit)

    def _score(
        self,
        run: Path,
        shards: Path,
        train: Path | None,
        given_events: bool = False,
        meteor: bool = True,
        **options: Any,
    ) -> Report:
        file = (
            self.out
            / "predictions"
            / "-".join([run.name, shards.name, *(f"{k}={v}" for k, v in options.items()), "all.json"])
        )
        if not file.exists():
            eventcap.predict(run, shards, out=file, given_events=given_events, **options)
        return self._evaluate(file, shards, train, given_events, meteor)

    def _evaluate(
        self, file: Path, shards: Path, train: Path | None, given_events: bool, meteor: bool = True
    ) -> Report:
        return eventcap.evaluate(
            file,
            references=shards,
            train=train or (),
            given_events=given_events,
            meteor=meteor and not self.trial,
        )

    def _first_words(self, val: Path) -> Path:
        """The predictions of a rival that copies the start of each segment's speech."""
        predictions = {
            first.video.id: [
                Prediction(
                    e.start,
                    e.end,
                    " ".join(words_between(first.speech, e.start, e.end).split()[:_FIRST_WORDS]),
                )
                for e in first.original.events
            ]
            for first, *_ in Shards([val]).all_references()
        }
        write_predictions(predictions, file := self.out / "predictions/first-words.json")
        return file


def _shuffled(ids: Iterable[str]) -> list[str]:
    ordered = sorted(ids)
    return random.Random(0).sample(ordered, len(ordered))


def _table(title: str, names: list[str], report: Report, others: dict[str, Any]) -> str:
    """The model's scores with their 95% intervals, above those of `evaluate`'s rivals and of `others`."""
    names = [name for name in names if name in report.scores]
    ours = [
        "{:.2f} ({:.1f} to {:.1f})".format(report.scores[name], *report.intervals[name]) for name in names
    ]
    rivals = {
        name.replace("_", " ").capitalize(): each.scores for name, each in report.rivals.items()
    } | others
    lines = [["", *names], ["---"] * (1 + len(names)), ["The language model", *ours]]
    lines += [[rival, *(f"{scores[name]:.2f}" for name in names)] for rival, scores in rivals.items()]
    return f"{title}; {report.videos} videos\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    tyro.cli(main)
