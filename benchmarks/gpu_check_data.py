"""The made-up videos and the tiny language model that gpu_check.py trains."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

import eventcap

_SENTENCES = (
    "a man runs on the beach",
    "the dog jumps into a river",
    "two children dance",
    "some chef cuts the onions with a knife",
)
_FEATURE_WIDTH = 32
_VIDEOS = {"train": 48, "val": 32}


def toy_shards(folder: Path, split: str) -> Path:
    """Videos whose events show so plainly in their features that a few steps lower every loss."""
    shards = folder / split
    if shards.exists():
        return shards
    looks = np.random.default_rng(0).standard_normal((len(_SENTENCES), _FEATURE_WIDTH))
    rng, videos = np.random.default_rng(_VIDEOS[split]), {}
    with h5py.File(folder / f"{split}.h5", "w") as file:
        for number in range(_VIDEOS[split]):
            kinds = rng.permutation(len(_SENTENCES))[: rng.integers(2, 4)]
            lengths = rng.integers(5, 11, len(kinds))
            rows = np.repeat(looks[kinds], lengths, axis=0)
            file[f"{split}{number}"] = (rows + 0.3 * rng.standard_normal(rows.shape)).astype(np.float32)
            videos[f"{split}{number}"] = _video(lengths, [_SENTENCES[kind] for kind in kinds])
    (folder / f"{split}.json").write_text(json.dumps(videos))
    return eventcap.prepare(
        folder / f"{split}.json", features=folder / f"{split}.h5", out=shards, feature_space="toy"
    )


def write_timing_annotations(file: Path, videos: int) -> Path:
    """Random captions of about ActivityNet's sizes: 3.5 events in two minutes, and 13.5 words each."""
    rng, annotations = np.random.default_rng(0), {}
    for number in range(videos):
        lengths = rng.integers(10, 60, rng.integers(2, 6))
        words = (rng.integers(5000, size=rng.integers(6, 22)) for _ in lengths)
        annotations[f"video{number}"] = _video(lengths, [" ".join(f"w{n}" for n in each) for each in words])
    file.write_text(json.dumps(annotations))
    return file


def _video(lengths: np.ndarray, sentences: list[str]) -> dict[str, Any]:
    """A video in ActivityNet's layout, whose events follow each other and last `lengths` seconds."""
    ends = lengths.cumsum()
    timestamps = np.stack([ends - lengths, ends], axis=1).tolist()
    return {"duration": int(ends[-1]), "timestamps": timestamps, "sentences": sentences}


def tiny_language_model(folder: Path) -> Path:
    """A T5 with random weights, whose tokenizer knows the captions' words and can spell any others."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

    model = folder / "t5"
    if model.exists():
        return model
    markers = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    words = sorted({f"▁{word}" for sentence in _SENTENCES for word in sentence.split()})
    pieces = [*markers.values(), "▁", *map(chr, range(33, 127)), *words]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **markers).save_pretrained(model)
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_heads": 2, "num_layers": 1}
    config = T5Config(vocab_size=len(pieces), feed_forward_proj="gated-gelu", **sizes)
    T5ForConditionalGeneration(config).save_pretrained(model)
    return model
