"""Checking that features come from the same extractor as a model's, or as other data's."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from eventcap.core.errors import EventcapError, name_some
from eventcap.core.types import Extraction, FeatureSpace
from eventcap.datasets.frames import Features
from eventcap.datasets.speech.features import with_speech

# Features this many standard deviations from the training mean are refused. MSR-VTT's own stay within 3.
_FAR = 10
_ROWS_COMPARED = 64


def find_space(space: FeatureSpace, known: Sequence[FeatureSpace], any_name: bool) -> FeatureSpace | None:
    """The known space that is `space`. With `any_name`, the first of the same width will do."""
    alike = [each for each in known if each == space] or [
        each for each in known if any_name and each.width == space.width
    ]
    return alike[0] if alike else None


def match_space(
    space: FeatureSpace, known: Sequence[FeatureSpace], holder: str, user: str, any_name: bool
) -> FeatureSpace:
    """As `find_space`, but no match is an error. `holder` has the features, and `user` the known spaces."""
    if found := find_space(space, known, any_name):
        return found
    if find_space(space, known, any_name=True):
        remedy = "If the extractor is the same, pass --ignore-feature-space."
    elif with_speech(space) not in map(with_speech, known):
        remedy = "Prepare the shards from the same extractor's features."
    elif space.uses_speech:
        remedy = "To train without the speech, pass --set use_speech=false."
    else:
        remedy = "Prepare the shards with --speech."
    raise EventcapError(
        f"{holder} holds features from {space}, but {user} has {name_some(map(str, known))}. {remedy}"
    )


def same_extraction(space: FeatureSpace, other: FeatureSpace) -> bool:
    """Whether `extract` made both in the same way. Any other name is only the user's word."""
    names = [each.extraction and space_name(each.extraction) for each in (space, other)]
    return names[0] is not None and names[0] == names[1]


def how_unlike(features: Features, mean: Features, std: Features) -> str | None:
    """How a video's features differ from a training set's, if one extractor cannot have made both."""
    rows = features[:: len(features) // _ROWS_COMPARED + 1].astype(np.float64)
    if not rows.any():  # zeros stand in for missing features
        return None
    if (distance := _root_mean_square(rows - mean) / _root_mean_square(std)) > _FAR:
        return f"lie {distance:,.0f} standard deviations from"
    if (smaller := _root_mean_square(np.hypot(mean, std)) / _root_mean_square(rows)) > _FAR:
        return f"are {smaller:,.0f} times smaller than"
    return None


def _root_mean_square(values: Features) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def space_name(extraction: Extraction) -> str:
    """A name such as siglip-1a2b3c4d, which depends on what is computed and not on the backbone's path."""
    decisive = {key: value for key, value in extraction.preprocessing.items() if key != "revision"}
    digest = hashlib.sha256(json.dumps([decisive, float(extraction.frame_rate)], sort_keys=True).encode())
    return f"{decisive.get('model_type')}-{digest.hexdigest()[:8]}"
