"""A tiny T5, and videos whose events can be told apart only by ear or only by eye."""

import numpy as np
import torch
from helpers import tiny, write_hdf5, write_json

import eventcap

SAID = {
    "Fry the onions!": "Now we fry the onions in the pan.",
    "Pour some Water.": "Please pour the water into a glass.",
}
SHOWN = {"A red light, on.": (220, 30, 30), "It turns Blue.": (30, 30, 220)}
CAPTIONS = [*SAID, *SHOWN]
SECONDS = 4  # of each event


def write_t5(folder, width=32, layers=2, **sizes):
    """A T5 with random weights, whose tokenizer can spell any ASCII text and knows the captions' words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, T5Config, T5ForConditionalGeneration

    text = " ".join([*CAPTIONS, *SAID.values(), "Describe the event. Before: During: After:"])
    pieces = [
        "<pad>",
        "</s>",
        "<unk>",
        "▁",
        *map(chr, range(33, 127)),
        *sorted({f"▁{w}" for w in text.split()}),
    ]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    markers = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **markers).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"d_kv": 16, "d_ff": 64, "num_heads": 2} | sizes
    config = T5Config(vocab_size=len(pieces) + 3, d_model=width, num_layers=layers, **sizes)
    T5ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def story(order):
    """The annotations, features and speech of a video that has the captions in this order."""
    spans = [[SECONDS * place, SECONDS * (place + 1)] for place in range(len(order))]
    annotations = {"duration": SECONDS * len(order), "timestamps": spans, "sentences": list(order)}
    features = np.repeat([np.divide(SHOWN.get(each, (128,) * 3), 255) for each in order], SECONDS, axis=0)
    speech = [
        {"start": start, "end": end, "text": SAID[each]}
        for each, (start, end) in zip(order, spans, strict=True)
        if each in SAID
    ]
    return annotations, features.astype(np.float32), speech


def write_stories(folder, orders):
    """Write annotations.json, features.h5 and speech.json, and return their paths."""
    stories = {f"video{number}": story(order) for number, order in enumerate(orders)}
    annotations, features, speech = (
        {name: each[part] for name, each in stories.items()} for part in range(3)
    )
    annotations, speech = (
        write_json(folder / "annotations.json", annotations),
        write_json(folder / "speech.json", speech),
    )
    return annotations, write_hdf5(folder / "features.h5", features), speech


def story_shards(folder, orders):
    annotations, features, speech = write_stories(folder, orders)
    return eventcap.prepare(annotations, features=features, speech=speech, out=folder / "shards")


def with_t5(t5, train, steps=4, **settings):
    """A quick config. The T5 is random, so it learns fast and its embeddings train too."""
    quick = {"language__learning_rate": 0.01, "language__train_embeddings": True, "language__max_tokens": 12}
    quick |= {"pretrain__precision": "float32", "finetune__precision": "float32"}  # alike on every CPU
    quick["accept"] = ["val-overlap"]  # every set of stories numbers its videos from 0
    return tiny(train, steps, language_model=str(t5), **quick | settings)
