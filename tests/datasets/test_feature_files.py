"""Features as other extractors store them."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from eventcap.core.errors import EventcapError
from eventcap.datasets.features.read import FeatureReader

ROWS = np.arange(6.0).reshape(3, 2)


def read(*paths):
    with FeatureReader(paths, "ab") as reader:
        assert not reader.missing()
        return [reader.read(name, Counter()).tolist() for name in "ab"]


def test_streams_named_by_a_suffix_are_joined(tmp_path):
    for name in "ab":
        for suffix, array in {"rgb": ROWS, "flow": -ROWS, "fps": 25, "timestamps_ms": np.arange(3)}.items():
            np.save(tmp_path / f"{name}_{suffix}.npy", array)
    assert read(tmp_path) == [np.hstack([ROWS, -ROWS]).tolist()] * 2


def test_pytorch_files_and_axes_of_size_one(tmp_path):
    tensors = {"a": torch.tensor(ROWS).bfloat16()[:, None], "b": torch.tensor(ROWS)[..., None, None]}
    torch.save(tensors, tmp_path / "all.pth")
    (folder := tmp_path / "each").mkdir()
    torch.save(tensors["a"], folder / "a.pt")
    torch.save({"features": tensors["b"], "times": torch.arange(3)}, folder / "b.pt")
    for paths in ([tmp_path / "all.pth"], [folder], sorted(folder.iterdir())):
        assert read(*paths) == [ROWS.tolist()] * 2


@pytest.mark.parametrize("name", ["all.pkl", "all.pt"])
def test_a_pickle_is_refused_with_how_to_convert_it(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps({"a": ROWS}, protocol=2))
    with pytest.raises(EventcapError, match=rf"{name} .*pickle.*numpy\.savez"):
        read(tmp_path / name)


def test_files_of_different_videos_are_one_set(tmp_path):
    paths = [tmp_path / f"{name}.npz" for name in ("rgb_train", "flow_train", "rgb_val", "flow_val")]
    for path, name, sign in zip(paths, "aabb", (1, -1, 1, -1), strict=True):
        np.savez(path, **{name: sign * ROWS})
    assert read(paths[0], paths[2]) == [ROWS.tolist()] * 2
    assert read(*paths) == [np.hstack([ROWS, -ROWS]).tolist()] * 2
