"""Which pretrained backbones are accepted, and what names their features."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from video_cases import noise, save_backbone

from eventcap.core.errors import EventcapError
from eventcap.datasets.features.spaces import space_name
from eventcap.video import pretrained as pretrained_backbone
from eventcap.video.backbone import Extractor

SEPARATE, JOINT = "preprocessor_config.json", "processor_config.json"


def extracted(source):
    """The name of the feature space, and the features of two pictures."""
    extractor = Extractor(str(source), frame_rate=2)
    return space_name(extractor.extraction), extractor.from_pictures(map(Image.fromarray, noise(2))).tolist()


def save_clip(folder, files, mean=0.5):
    """A CLIP folder whose preprocessing is in the given files. transformers 5 writes the joint one alone."""
    (save_backbone(folder, "clip") / SEPARATE).unlink()
    images = transformers.CLIPImageProcessorPil(size=16, crop_size=16, image_mean=[mean] * 3)
    if JOINT in files:
        transformers.CLIPProcessor(images, transformers.CLIPTokenizer()).save_pretrained(folder)
    if SEPARATE in files:
        images.save_pretrained(folder)
    assert {path.name for path in folder.glob("*processor_config.json")} == set(files)
    return folder


def save_mae(folder, **settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTMAEConfig(**sizes, image_size=16, patch_size=8, **settings)
    transformers.ViTMAEModel(config).save_pretrained(save_backbone(folder))
    return folder


def test_a_backbone_with_random_output_is_refused(tmp_path):
    with pytest.raises(EventcapError, match=r"mae as a backbone: its output is random.* Choose another"):
        extracted(save_mae(tmp_path / "mae"))


def test_the_check_for_random_output_allows_for_bf16s_rounding(tmp_path):
    Extractor(str(save_mae(tmp_path / "shuffled", mask_ratio=0.0)), 2, precision="bf16")
    with pytest.raises(EventcapError, match="its output is random"):
        Extractor(str(save_mae(tmp_path / "masked")), 2, precision="bf16")


@pytest.mark.parametrize("crops", [False, True])
def test_pictures_are_shrunk_beforehand_only_where_that_changes_no_pixel(tmp_path, crops):
    folder, size = save_backbone(tmp_path), {"height": 16, "width": 16}
    if crops:  # this one shrinks to a larger size than it states
        transformers.PoolFormerImageProcessorPil(size=size, crop_size=size, crop_pct=0.5).save_pretrained(
            folder
        )
    backbone = pretrained_backbone.PretrainedBackbone(str(folder), 1, None, "auto")
    picture = Image.fromarray(noise(1)[0][:40])
    assert np.array_equal(backbone._pixels(picture), backbone._processor(picture)["pixel_values"])
    assert (backbone._shrink_to is None) == crops


def test_random_draws_that_only_change_the_rounding_are_accepted(tmp_path):
    folder = save_mae(tmp_path, mask_ratio=0.0)  # it still shuffles the patches, whose mean is then taken
    assert np.allclose(extracted(folder)[1], extracted(folder)[1], atol=2e-3)


def test_trying_a_backbone_leaves_the_callers_random_numbers_alone(tmp_path):
    folder = save_backbone(tmp_path)
    before = torch.get_rng_state()
    extracted(folder)
    assert torch.equal(torch.get_rng_state(), before)


def test_both_ways_to_save_clip_give_the_same_features_and_name(hub, tmp_path):
    expected = extracted(save_clip(tmp_path / "separate", [SEPARATE]))
    assert extracted(save_clip(hub.folder("maker/clip"), [JOINT])) == extracted("maker/clip") == expected
    name, features = extracted(save_clip(tmp_path / "darker", [JOINT], mean=0.9))
    assert name != expected[0] and features != expected[1]


def test_a_hub_model_with_both_files_keeps_its_released_features_and_name(hub, tmp_path):
    folder = save_clip(tmp_path / "separate", [SEPARATE])
    shutil.copy(folder / SEPARATE, save_clip(hub.folder("maker/clip"), [JOINT], mean=0.9))
    files = (hashlib.sha256((folder / name).read_bytes()) for name in ("config.json", "model.safetensors"))
    released = {
        "image_processor": json.loads((folder / SEPARATE).read_text()),
        "model_type": "clip",
        "sha256": hashlib.sha256(b"".join(file.digest() for file in files)).hexdigest(),
    }
    digest = hashlib.sha256(json.dumps([released, 2.0], sort_keys=True).encode()).hexdigest()
    assert extracted("maker/clip") == extracted(folder)
    assert extracted(folder)[0] == extracted(hub.folder("maker/clip"))[0] == f"clip-{digest[:8]}"


def test_a_folder_without_preprocessing_is_refused(tmp_path):
    with pytest.raises(EventcapError, match=f"has no {SEPARATE} or {JOINT}"):
        extracted(save_clip(tmp_path, []))
