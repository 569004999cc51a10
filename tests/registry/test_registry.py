"""The registry, on a real SQLite store and a real `mlflow server`. Tests share models, and not names."""

import ast
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import mlflow
import numpy as np
import pytest
import requests
import yaml
from helpers import BIN, ROOT, free_port, records, run, tiny, two_ranks
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from servers import mlflow_server
from test_weakly import weak

import eventcap
from eventcap import Captioner, EventcapError
from eventcap.core.store.contents import content_checksum
from eventcap.launch.cli import main
from eventcap.models.folder import find_model
from eventcap.models.stored import StoredModel
from eventcap.registry.package import REQUIREMENTS


def command(*words):
    main([str(word) for word in words])


def run_id(folder):
    return json.loads((folder / "mlflow.json").read_text())["run_id"]


def versions(name):
    return mlflow.MlflowClient().search_model_versions(f"name = '{name}'")


def request_for(toy):
    """The validation videos, as they were before shards rounded them."""
    videos = json.loads((toy / "val.json").read_text())
    with h5py.File(toy / "features.h5") as file:
        return {name: {"features": file[name][:], "duration": videos[name]["duration"]} for name in videos}


def predicted(model, toy, folder, *flags):
    command("predict", model, toy / "val", "--out", folder / "predictions.json", *flags)
    results = json.loads((folder / "predictions.json").read_text())["results"]
    assert len({event["sentence"] for events in results.values() for event in events}) > 1
    return [{"events": results[name]} for name in request_for(toy)]


def load_pyfunc(address):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))  # MLflow puts the version's code on it
        return mlflow.pyfunc.load_model(address)


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def recipe(toy):
    return tiny(toy / "train", val=toy / "val", pretrain__steps=2, finetune__steps=60)


@pytest.fixture(scope="module")
def trained(recipe, tmp_path_factory):
    """`train`'s run folder. Its model is models:/toy/1."""
    return eventcap.run_recipe(recipe, tmp_path_factory.mktemp("trained"), register="toy").parent


@pytest.fixture(scope="module")
def pretrained(trained):
    return eventcap.register(f"runs:/{run_id(trained / 'pretrain')}/model", "start", alias="first")


@pytest.fixture(scope="module")
def pyfunc(trained):
    return load_pyfunc("models:/toy/1")


def test_a_version_records_where_it_came_from(trained, pyfunc):
    [version] = versions("toy")
    scores = json.loads((trained / "scores.json").read_text())
    identity = json.loads((trained / "run.json").read_text())["identity"]
    assert version.run_id == version.tags["parent_run"] == run_id(trained)
    assert [float(version.tags[f"score.{name}"]) for name in ("f1", "cider")] == [
        scores["f1"],
        scores["cider"],
    ]
    assert (version.tags["data.train"], version.tags["data.val"]) == (identity["train"], identity["val"])
    files = Path(version.source)
    assert (files / "config.yaml").read_text() == (trained / "config.yaml").read_text()
    assert not list(files.rglob("*.pkl")) and not (files / "code/eventcap/tests").exists()
    assert "features" in str(pyfunc.metadata.signature.inputs)
    assert "sentence" in str(pyfunc.metadata.signature.outputs)
    assert list(pyfunc.predict(pyfunc.input_example)[0]) == ["events"]
    pins = dict(line.split("==") for line in (files / "requirements.txt").read_text().splitlines())
    assert tuple(pins) == REQUIREMENTS and "+" not in pins["torch"]


def test_the_requirements_are_what_serving_imports():
    waiting, seen = ["eventcap.__init__", "eventcap.registry.pyfunc_model"], set()
    while waiting:
        module = waiting.pop()
        file = ROOT.joinpath(*module.split(".")[1:]).with_suffix(".py")
        if module not in seen and module.startswith("eventcap.") and file.is_file():
            for node in ast.parse(file.read_text()).body:
                waiting += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                waiting += [node.module] if isinstance(node, ast.ImportFrom) else []
        seen.add(module)
    packages = {module.partition(".")[0] for module in seen} - sys.stdlib_module_names - {"eventcap"}
    distributions = {"PIL": "pillow", "pydantic_core": "pydantic"}
    assert {distributions.get(name, name) for name in packages} == set(REQUIREMENTS)


def test_the_same_weights_are_one_version(recipe, trained, capsys):
    eventcap.run_recipe(recipe, trained, register="toy")
    capsys.readouterr()
    command("register", trained / "model", "--name", "toy", "--alias", "champion")
    assert capsys.readouterr().out == "models:/toy/1\n"
    assert len(versions("toy")) == 1
    assert eventcap.inspect("models:/toy@champion")["address"] == "models:/toy/1"


def test_every_address_stands_for_the_model(trained, toy, tmp_path):
    expected = predicted(trained, toy, tmp_path)
    for address in ("models:/toy/1", "models:/toy/latest", f"runs:/{run_id(trained / 'finetune')}/model"):
        assert predicted(address, toy, tmp_path) == expected
    video = request_for(toy)["val_0000"]
    video["features"] = video["features"].astype(np.float16)  # as `caption` reads a file
    events = Captioner.load(trained)(video["features"], duration=video["duration"])
    assert events == Captioner.load("models:/toy/1")(video["features"], duration=video["duration"])
    np.save(tmp_path / "one.npy", video["features"])
    found = eventcap.caption("models:/toy/1", tmp_path / "one.npy", duration=video["duration"], out=tmp_path)
    assert found == {"one": events}


def test_a_json_request_gets_what_predict_gives(trained, pyfunc, toy, tmp_path):
    """Through the scoring server's own handler. The servers take long to start, so their test is slow."""
    request = json.dumps({"inputs": list(request_for(toy).values())}, default=np.ndarray.tolist)
    answer = invocations(request, "application/json", pyfunc, pyfunc.metadata.get_input_schema())
    assert json.loads(answer.response) == {"predictions": predicted(trained, toy, tmp_path)}


def test_the_pyfunc_takes_spans_and_clips_as_predict_does(trained, pyfunc, toy, tmp_path):
    videos, annotations = request_for(toy), json.loads((toy / "val.json").read_text())
    given = [video | {"spans": annotations[name]["timestamps"]} for name, video in videos.items()]
    assert pyfunc.predict(given) == predicted(trained, toy, tmp_path, "--given-events")
    clips = [video | {"clip": True, "feature_space": "toy"} for video in videos.values()]
    assert pyfunc.predict(clips) == predicted(trained, toy, tmp_path, "--clip")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"features": "features.npy"}, "valid list"),
        ({"path": "holiday.mp4"}, "not permitted"),
        ({"video": "AAAA"}, "how its features are made"),
        ({"duration": None}, "in seconds"),
        ({"features": []}, "rows of 32 numbers"),
        ({"features": [[0] * 32, [0]]}, "rows of 32 numbers"),
        ({"features": [[float("nan")] * 32]}, "finite"),
        ({"features": [[1e6] * 32]}, "float16"),
        ({"duration": 0}, "greater than 0"),
        ({"spans": [[3, 2]]}, "start, end"),
        ({"spans": [[0, 2]], "clip": True}, "either"),
        ({"feature_space": "c3d"}, "reads 'toy'"),
    ],
)
def test_a_bad_request_is_refused(pyfunc, change, cause):
    with pytest.raises(MlflowException, match=cause):
        pyfunc.predict([{"features": [[0] * 32], "duration": 5} | change])


def test_ecsl_is_served_and_aligns(toy, tmp_path):
    eventcap.run_weakly(weak(toy / "train", 30), tmp_path / "run", register="weak")
    answers = load_pyfunc("models:/weak/1").predict(list(request_for(toy).values()))
    assert answers == predicted(tmp_path / "run", toy, tmp_path)
    assert eventcap.align("models:/weak/1", toy / "val") == eventcap.align(tmp_path / "run", toy / "val")


def test_models_that_only_start_a_training_say_so(trained, pretrained, toy, tmp_path):
    assert float(versions("start")[0].tags["score.loss"]) == records(trained / "pretrain")[-1]["val_loss"]
    flags = ("--train", toy / "train", "--preset", "tiny", "--steps", 1)
    command("concepts", *flags, "--out", tmp_path / "concepts", "--register", "tagger")
    for address, cause in (
        (pretrained, "only pretrained"),
        ("models:/tagger/1", "only gives concept features"),
    ):
        model = load_pyfunc(address)
        with pytest.raises(MlflowException, match=f"cannot caption.* {cause}"):
            model.predict(model.input_example)
    (tmp_path / "c.yaml").write_text("concept_model: models:/tagger/latest")
    command("pretrain", *flags, "--config", tmp_path / "c.yaml", "--out", tmp_path / "run")
    assert eventcap.load_config(file=tmp_path / "run/config.yaml").concept_model == Path("models:/tagger/1")
    assert eventcap.inspect(tmp_path / "run")["networks"]["pretrained"]["concept_model"]


def test_a_run_keeps_its_version_when_the_alias_moves(trained, pretrained, toy, tmp_path, monkeypatch):
    alias, out = "models:/moving@best", tmp_path / "run"
    flags = ("finetune", "--train", toy / "train", "--init", alias, "--batch-size", 8, "--out", out)
    eventcap.register(pretrained, "moving", alias="best")
    command(*flags, "--steps", 1)
    first = find_model(Path(f"runs:/{run_id(out)}/model"))
    assert eventcap.register("models:/toy/1", "moving", alias="best") == "models:/moving/2"
    assert content_checksum(find_model(Path(alias))) == content_checksum(trained / "model")

    eventcap.run_finetuning(tiny(toy / "train", 2, init=alias), out)
    # From another folder, the run still finds the store that it was logged to.
    with monkeypatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI")
        patch.chdir(tmp_path)
        command(*flags, "--steps", 3)
    assert len(records(out)) == 3 and [path.name for path in tmp_path.iterdir()] == ["run"]
    assert yaml.safe_load((out / "config.yaml").read_text())["init"] == "models:/moving/1"
    last = find_model(Path(f"runs:/{run_id(out)}/model"))
    assert content_checksum(last) == content_checksum(out / "model") != content_checksum(first)
    with pytest.raises(EventcapError, match="differs in init"):
        eventcap.run_finetuning(tiny(toy / "train", 3, init="models:/moving/2"), out)


def test_a_folder_of_runs_has_the_facts_of_the_one_that_made_its_model(trained, tmp_path, monkeypatch):
    """As a sweep's does. Nothing names the store but the folder's note."""
    client, store = mlflow.MlflowClient(), os.environ["MLFLOW_TRACKING_URI"]
    parent = client.create_run(client.get_experiment_by_name("eventcap").experiment_id).info.run_id
    shutil.copytree(trained, tmp_path / "trials/one")
    shutil.copytree(trained / "model", tmp_path / "model")
    (tmp_path / "mlflow.json").write_text(json.dumps({"run_id": parent, "default_uri": store}))
    with monkeypatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI")
        patch.chdir(tmp_path)
        eventcap.register(tmp_path, "swept")
    assert versions("swept")[0].tags == versions("toy")[0].tags | {"parent_run": parent}
    assert eventcap.inspect(f"runs:/{parent}/model")["method"] == "uedvc"
    assert Path(versions("swept")[0].source).is_relative_to(store.removeprefix("sqlite:///") + ".artifacts")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mlflow.json", "model", "trials"]


def test_a_bare_folder_is_registered_and_altered_files_are_refused(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    address = eventcap.register(shutil.copytree(trained / "model", tmp_path / "model"), "bare")
    [version] = versions("bare")
    assert version.tags.keys() == {"method", "model_checksum"}
    next(Path(version.source).rglob("*.safetensors")).write_bytes(b"altered")
    with pytest.raises(EventcapError, match="missing or altered"):
        eventcap.inspect(address)
    assert not [path for path in tmp_path.glob("eventcap-cache-*/models/*") if path.is_dir()]


def test_the_cache_downloads_once_and_mends_itself(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    downloads, download = [], StoredModel.download
    monkeypatch.setattr(StoredModel, "download", lambda *given: downloads.append(1) or download(*given))
    with ThreadPoolExecutor(4) as pool:
        [copy] = set(pool.map(find_model, [Path("models:/toy/1")] * 4))
    assert len(downloads) == 1
    next(copy.glob("*.safetensors")).unlink()
    killed = copy.with_name(f".{copy.name[:50]}.0123abcd.partial")
    killed.mkdir()
    (killed / ".writing").touch()
    assert content_checksum(find_model(Path("models:/toy/1"))) == content_checksum(trained / "model")
    assert len(downloads) == 2 and not killed.exists()


@pytest.fixture(scope="module")
def foreign(trained):
    """The id of a run that is not eventcap's. It is the source of models:/foreign/1."""
    client = mlflow.MlflowClient()
    info = client.create_run(client.get_experiment_by_name("eventcap").experiment_id).info
    client.create_registered_model("foreign")
    client.create_model_version("foreign", info.artifact_uri, info.run_id)
    return info.run_id


PRETRAIN = "pretrain --train {toy}/train --preset tiny --steps 1 --out run"
SILENT = "http://ann:hunter2@127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("words", "store", "cause"),
    [
        ("inspect models:/nobody/1", None, "no model named nobody"),
        ("inspect models:/toy/9", None, "no version 9. Its latest is 1"),
        ("inspect models:/toy@nobody", None, "no alias nobody"),
        ("inspect models:/toy", None, "not a model's address"),
        ("inspect models://ann:hunter2@127.0.0.1/toy/1", None, "not a model's address"),
        ("inspect runs:/0123/model", None, "no run 0123"),
        ("inspect runs:/{foreign}/model", None, "holds no eventcap model"),
        ("inspect models:/foreign/1", None, "not an eventcap model"),
        ("inspect models:/toy/1", "", "no MLflow store at"),
        ("inspect models:/toy/1", SILENT, "does not answer"),
        ("inspect models:/toy/1", "nosuch://ann:hunter2@127.0.0.1/db", "Cannot look up"),
        ("predict models:/start/1 {toy}/val --out p.json", None, "models:/start/1 cannot caption"),
        ("register nowhere --name toy", "", "does not exist"),
        ("register models:/toy/1 --name a/b", None, "cannot name"),
        ("register models:/toy/1 --name toy --alias latest", None, "cannot be an alias"),
        (f"{PRETRAIN} --register a@b", "", "cannot name"),
        (f"{PRETRAIN} --register toy", SILENT, "does not answer"),
        (f"{PRETRAIN} --init models:/toy@nobody", None, "no alias nobody"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(
    toy, pretrained, foreign, tmp_path, monkeypatch, capsys, words, store, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    if store is not None:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", store.format(port=free_port()))
    with pytest.raises(SystemExit):
        command(*words.format(toy=toy, foreign=foreign).split())
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and "hunter2" not in line and list(tmp_path.iterdir()) == []


LOAD = """
import json, sys, mlflow
answers = mlflow.pyfunc.load_model("models:/served@champion").predict(json.load(sys.stdin))
print(json.dumps([answers, sys.modules["eventcap"].__file__]))
"""


@pytest.mark.slow
def test_mlflow_loads_and_serves_what_predict_gives(trained, toy, mlflow_store, tmp_path, monkeypatch):
    paths = filter(None, [str(ROOT / "tests/loopback_only"), os.environ.get("PYTHONPATH")])
    env = {
        "PYTHONPATH": os.pathsep.join(paths),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "HOSTS_NAMED": str(tmp_path / "hosts"),
        "TMPDIR": str(tmp_path),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # its workers take long to start
    }
    backend = shutil.copy(mlflow_store.removeprefix("sqlite:///"), tmp_path)  # a new one takes seconds
    serving = ("models", "serve", "--model-uri", "models:/served@champion", "--env-manager", "local")
    store = ("server", "--backend-store-uri", f"sqlite:///{backend}")
    with mlflow_server(*store, folder=tmp_path / "store", env=env) as uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.replace("//", "//ann:hunter2@"))
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "served")
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        config = tiny(toy / "train", 2, init=trained)
        eventcap.run_finetuning(config, tmp_path / "run", register="served")
        command("register", tmp_path / "run", "--name", "served", "--alias", "champion")
        assert versions("served")[0].source.startswith("mlflow-artifacts:")
        expected = predicted(tmp_path / "run", toy, tmp_path)
        assert predicted("models:/served@champion", toy, tmp_path) == expected

        videos = [video | {"features": video["features"].tolist()} for video in request_for(toy).values()]
        done = run(sys.executable, "-c", LOAD, input=json.dumps(videos), cwd=tmp_path, env=os.environ | env)
        answers, code = json.loads(done.stdout)
        assert answers == expected and code.endswith("code/eventcap/__init__.py")

        with mlflow_server(*serving, folder=tmp_path / "serving", env=env) as url:
            answer = requests.post(f"{url}/invocations", json={"inputs": videos}, timeout=60)
            assert answer.json() == {"predictions": expected}
            (file := tmp_path / "request.json").write_text(json.dumps(videos))
            for inputs in (str(file), [str(file)], [{"features": str(file), "duration": 5}]):
                assert (
                    requests.post(f"{url}/invocations", json={"inputs": inputs}, timeout=60).status_code
                    == 400
                )
    assert {"127.0.0.1"} <= set((tmp_path / "hosts").read_text().split()) <= {"127.0.0.1", "::1", "localhost"}
    written = [file for name in ("run", "store") for file in (tmp_path / name).rglob("*") if file.is_file()]
    assert not [file for file in (*written, Path(backend)) if b"hunter2" in file.read_bytes()]


@pytest.mark.slow
def test_two_ranks_start_from_an_address_and_register_once(pretrained, toy, tmp_path):
    flags = ("--train", toy / "train", "--init", "models:/start@first", "--steps", 2, "--register", "ranks")
    two_ranks("finetune.py", *flags, "--out", tmp_path / "run", env=os.environ | {"TMPDIR": str(tmp_path)})
    [version] = versions("ranks")
    assert version.tags["trained.init"] == pretrained and version.run_id == run_id(tmp_path / "run")
