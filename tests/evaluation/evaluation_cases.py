"""Small annotations and predictions, written out or drawn at random."""

import random
from itertools import combinations

from eventcap.core.types import Event, Prediction, Video

SUBJECTS = ["A man", "The woman", "Two dogs", "a guy", "Some kids", "He"]
VERBS = ["runs across", "is running on", "jumps over", "talks about", "speaks of", "can't see", "washes"]
OBJECTS = [
    "the field.",
    "a car",
    "an automobile (red)!",
    "the café's roof.",
    "1 1/2 cups",
    "a lot of dishes.",
]


def annotations(duration=100.0, **videos):
    """Each video is a list of (start, end, sentence)."""
    return {
        name: Video(name, duration, tuple(Event(start, end, (text,)) for start, end, text in events))
        for name, events in videos.items()
    }


def clips(**captions):
    return {
        name: Video(name, 9.0, (Event(0.0, 9.0, tuple(texts)),), True) for name, texts in captions.items()
    }


def predictions(**videos):
    return {name: [Prediction(*event) for event in events] for name, events in videos.items()}


def sentence(chance):
    return " ".join(chance.choice(part) for part in (SUBJECTS, VERBS, OBJECTS))


def random_videos(seed, ids):
    """Unsorted events on a coarse grid, so that equal starts and overlaps right at a threshold are common."""
    chance = random.Random(seed)
    return {
        name: [
            (*sorted(chance.sample(range(0, 101, 10), 2)), sentence(chance))
            for _ in range(chance.randint(1, 4))
        ]
        for name in ids
    }


def video_ids(count):
    return [f"v_{number:03}" for number in range(count)]


def annotation_file(videos):
    return {
        name: {
            "duration": 100,
            "timestamps": [[start, end] for start, end, _ in events],
            "sentences": [text for _, _, text in events],
        }
        for name, events in videos.items()
    }


def predictions_file(videos):
    results = {
        name: [{"sentence": text, "timestamp": [start, end]} for start, end, text in events]
        for name, events in videos.items()
    }
    return {"version": "VERSION 1.0", "results": results, "external_data": {"used": False}}


def best_matching_by_search(weights):
    """Try every one-to-one matching that keeps both orders."""
    rows, columns = range(len(weights)), range(len(weights[0]) if len(weights) else 0)
    return max(
        sum(weights[row][column] for row, column in zip(some_rows, some_columns, strict=True))
        for size in range(min(len(rows), len(columns)) + 1)
        for some_rows in combinations(rows, size)
        for some_columns in combinations(columns, size)
    )
