"""Finding pretrained models: on a loopback server that answers as the hub does, and in folders."""

import hashlib
import json
import shutil

import pytest
import transformers
from describer_cases import save_describer
from hub_server import COMMIT
from safetensors import safe_open
from video_cases import save_backbone

from eventcap.core.errors import EventcapError
from eventcap.models import hub as loader
from eventcap.models.describer.model import DEFAULT_DESCRIBER, Describer
from eventcap.models.describer.scenes import DEFAULT_ENCODER
from eventcap.models.language.captioner import LanguageCaptioner
from eventcap.models.language.settings import LanguageSettings
from eventcap.video.backbone import Extractor
from eventcap.video.speech import Transcriber

LATER = "b" * 40


def extraction(source, revision=None):
    return Extractor(str(source), 2, revision=revision).extraction


def test_a_download_is_announced_once_without_the_hubs_bars_and_then_needs_no_network(hub, capsys):
    save_backbone(hub.folder("maker/model"))
    capsys.readouterr()
    first = extraction("maker/model")
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Downloading maker/model (0 MB)")
    hub.requests.clear()
    assert extraction("maker/model") == first and not hub.requests and not capsys.readouterr().err


@pytest.mark.parametrize("nested", [False, True])
def test_a_config_chooses_no_code(tmp_path, monkeypatch, nested):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: pytest.fail())
    config = json.loads((file := save_describer(tmp_path) / "config.json").read_text())
    part = config["text_config"] if nested else config
    for name in ("attn", "experts"):
        for key in ("{}_implementation", "_{}_implementation", "_{}_implementation_internal"):
            part[key.format(name)] = "maker/kernel"
    file.write_text(json.dumps(config))
    loaded = loader.load_weights(transformers.AutoModelForImageTextToText, tmp_path).config
    for each in (loaded, loaded.text_config):
        assert each._attn_implementation == "sdpa" and each._experts_implementation != "maker/kernel"
    part["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    file.write_text(json.dumps(config))
    with pytest.raises(ValueError, match="quantized"):
        loader.load_weights(transformers.AutoModelForImageTextToText, tmp_path)


def test_the_recorded_the_pinned_and_the_cached_revision_win_over_a_later_one(hub, monkeypatch):
    save_backbone(hub.folder("maker/model"))
    first = extraction("maker/model")
    save_backbone(hub.folder("maker/model", LATER), seed=1)
    assert extraction("maker/model") == first and first.preprocessing["revision"] == COMMIT
    shutil.rmtree(hub.cache)
    assert extraction("maker/model").preprocessing["revision"] == LATER
    assert extraction("maker/model", COMMIT) == first
    assert extraction(f"maker/model@{COMMIT}").preprocessing == first.preprocessing
    monkeypatch.setitem(loader._PINS, "maker/model", COMMIT)
    assert extraction("maker/model") == first


def test_every_default_model_is_pinned():
    import eventcap

    defaults = {
        DEFAULT_DESCRIBER,
        DEFAULT_ENCODER,
        loader.DEFAULT_TRANSCRIBER,
        eventcap.extract.__kwdefaults__["backbone"],
    }
    assert defaults == loader._PINS.keys()


def test_each_failure_has_its_own_cause_and_remedy(hub, monkeypatch):
    def refused(source, message):
        with pytest.raises(EventcapError, match=f"{message}.*give --describer a folder"):
            _ = Describer(source).folder

    save_backbone(hub.folder("maker/gated"))
    refused("maker/gated", "it is gated. Accept its terms at huggingface.co/maker/gated")
    refused("maker/absent", "no such folder or public model. Check the name")
    refused(f"maker/gated@{LATER}", "does not have that revision")
    hub.shutdown()
    hub.server_close()
    refused("maker/model", "cannot be reached")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused("maker/model", "offline mode is on. Unset HF_HUB_OFFLINE")


def with_index(folder, name):
    with safe_open(folder / "model.safetensors", "pt") as file:
        index = {"metadata": {}, "weight_map": dict.fromkeys(file.keys(), name)}
    (folder / "model.safetensors").rename(folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("name", ["model.safetensors-00001-of-00001.safetensors", "part-1.safetensors"])
def test_the_index_names_the_weights_to_fetch_and_to_check(hub, name):
    with_index(folder := save_backbone(hub.folder("maker/model")), name)
    shutil.copy(folder / name, folder / "consolidated.safetensors")
    digests = b"".join(
        hashlib.sha256((folder / each).read_bytes()).digest() for each in ("config.json", name)
    )
    assert extraction("maker/model").preprocessing["sha256"] == hashlib.sha256(digests).hexdigest()
    assert [file.name for file in hub.cache.rglob("*.safetensors")] == [name]


def test_an_index_that_names_a_pickle_or_a_missing_file_is_refused(tmp_path):
    with_index(save_backbone(tmp_path / "pickle"), "weights.bin")
    with pytest.raises(EventcapError, match="does not list safetensors"):
        extraction(tmp_path / "pickle")
    with_index(save_backbone(tmp_path / "half"), "part.safetensors")
    (tmp_path / "half/part.safetensors").unlink()
    with pytest.raises(EventcapError, match=r"has no part\.safetensors"):
        extraction(tmp_path / "half")


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (lambda name: LanguageCaptioner.pretrained(name, LanguageSettings()), "no encoder and decoder"),
        (lambda name: Describer(name).folder, "not an image-text-to-text model"),
        (Transcriber, "Give --transcriber a Whisper model"),
        (extraction, "has no preprocessor_config"),
    ],
)
def test_a_model_of_another_kind_is_refused_before_its_weights(hub, load, cause):
    transformers.GPT2Config().save_pretrained(folder := hub.folder("maker/decoder"))
    (folder / "model.safetensors").write_bytes(b"weights")
    with pytest.raises(EventcapError, match=cause):
        load("maker/decoder")
    assert not any("model.safetensors" in path for path in hub.requests)


@pytest.mark.skipif(transformers.utils.is_torchvision_available(), reason="with torchvision, it loads")
def test_a_describer_that_needs_torchvision_is_refused_before_its_weights(hub):
    transformers.Lfm2VlConfig().save_pretrained(folder := save_describer(hub.folder("maker/lfm")))
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "Lfm2VlImageProcessorFast"}')
    (folder / "processor_config.json").write_text('{"processor_class": "Lfm2VlProcessor"}')
    with pytest.raises(EventcapError, match="it needs torchvision"):
        _ = Describer("maker/lfm").folder
    assert not any("model.safetensors" in path for path in hub.requests)


def test_a_folder_is_stored_by_name_and_checksum_and_is_never_looked_for_on_the_hub(hub, tmp_path):
    first = extraction(folder := save_backbone(tmp_path / "private/mine"))
    assert first.backbone == f"mine@sha256:{first.preprocessing['sha256'][:16]}"
    assert extraction(first.backbone) == first
    copy = shutil.copytree(folder, tmp_path / "elsewhere/mine")
    save_backbone(folder, seed=1)
    with pytest.raises(EventcapError, match=r"mine@sha256.* has changed.* Give --backbone a copy"):
        extraction(first.backbone)
    assert extraction(copy) == first == extraction(first.backbone) and not hub.requests
