import gc
import json
import shutil
import sys
from contextlib import suppress
from importlib import import_module
from itertools import permutations

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import entry, make_shards, records, tiny, two_ranks, write_json
from speech_cases import CAPTIONS, SAID, SHOWN, story, story_shards, with_t5, write_stories

import eventcap
from eventcap.core.distributed.world import join_world
from eventcap.core.errors import EventcapError, RunStopped
from eventcap.core.types import Prediction
from eventcap.inference.serving import ServedModel, Video
from eventcap.launch.cli import main
from eventcap.launch.resolve import open_data
from eventcap.launch.stages import STAGES
from eventcap.models.decoding.sequences import Description
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.folder import load_model
from eventcap.models.language.captioner import LanguageCaptioner
from eventcap.models.language.rows import BEFORE, DURING, Row, Rows, event_prompt
from eventcap.models.language.settings import LanguageSettings

ANNOTATIONS, FEATURES, SPEECH = story(CAPTIONS)
BY_EAR_SWAPPED = [*list(SAID)[::-1], *SHOWN]
BY_EYE_SWAPPED = [*SAID, *list(SHOWN)[::-1]]


@pytest.fixture(scope="module")
def run(tmp_path_factory, t5, stories):
    """`train`, from a copy of the T5 that is then deleted, so that every test shows the model to be whole."""
    folder = tmp_path_factory.mktemp("language")
    copy, val = shutil.copytree(t5, folder / "tiny-t5"), story_shards(folder, [CAPTIONS])
    eventcap.run_recipe(
        with_t5(copy, stories, 80, val=val, pretrain__steps=2, accept=["val-overlap"]), folder / "run"
    )
    shutil.rmtree(copy)
    return folder / "run"


def sentences(events):
    return [event.sentence for event in events]


def weights(model):
    return safetensors.torch.load_file(model / "language.safetensors")


def test_one_model_detects_and_describes_by_ear_and_by_eye(run):
    captioner = eventcap.Captioner.load(run)
    events = captioner(FEATURES, duration=16, speech=SPEECH)
    assert sentences(events) == CAPTIONS
    assert np.allclose([[event.start, event.end] for event in events], ANNOTATIONS["timestamps"], atol=1)
    assert sentences(captioner(FEATURES, duration=16, speech=story(BY_EAR_SWAPPED)[2])) == BY_EAR_SWAPPED
    assert sentences(captioner(story(BY_EYE_SWAPPED)[1], duration=16, speech=SPEECH)) == BY_EYE_SWAPPED
    assert sentences(captioner(FEATURES, duration=16, speech=[], span=(12, 16))) == CAPTIONS[3:]


def test_a_detected_event_keeps_the_span_scorers_probability(run, monkeypatch):
    def confidences(of_caption, **given):
        monkeypatch.setattr(Description, "confidence", of_caption)
        return [event.confidence for event in captioner(FEATURES, duration=16, speech=SPEECH, **given)]

    captioner = eventcap.Captioner.load(run)
    assert confidences(0.25) == confidences(1.0)
    assert confidences(0.25, span=(0, 4)) == [0.25]


def test_predict_and_serving_agree_and_the_folder_holds_no_pickle(run):
    [predicted] = json.loads((run / "predictions.json").read_text())["results"].values()
    [served] = ServedModel(run / "model")([Video(features=FEATURES, duration=16, speech=SPEECH)])
    assert [event["sentence"] for event in predicted] == sentences(served.events) == CAPTIONS
    assert {file.suffix for file in (run / "model").iterdir()} == {".json", ".safetensors"}
    assert str(run.parent) not in (run / "model/config.json").read_text()
    assert eventcap.inspect(run)["reads"] == ["frames", "speech"]


@pytest.mark.parametrize("decoding", [{"beam_size": 3}, {"samples": 4}])
def test_beams_and_samples_reach_the_same_captions(run, decoding):
    [events] = eventcap.predict(run, run.parent / "shards", given_events=True, **decoding).values()
    assert sentences(events) == CAPTIONS


def test_a_long_video_keeps_its_speech_through_the_windows(run):
    _, features, speech = story([*list(SHOWN) * 5, *BY_EAR_SWAPPED])
    [event] = eventcap.Captioner.load(run)(features, duration=56, speech=speech, span=(40, 44))
    assert event.sentence == BY_EAR_SWAPPED[0]


def test_training_one_job_keeps_the_other_network(run, stories, tmp_path):
    for task, kept in (("detection", "language"), ("captioning", "detector")):
        model = eventcap.run_finetuning(tiny(stories, 1, init=run, finetune__task=task), tmp_path / task)
        for name in ("language", "detector"):
            same = (model / f"{name}.safetensors").read_bytes() == (
                run / f"model/{name}.safetensors"
            ).read_bytes()
            assert same == (name == kept)


@pytest.mark.slow
def test_a_registered_model_is_served(run, monkeypatch):
    import mlflow.pyfunc

    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow puts the version's code on it
    eventcap.register(run, "hears")
    request = {"features": FEATURES.tolist(), "duration": 16.0, "speech": SPEECH}
    [answer] = mlflow.pyfunc.load_model("models:/hears/1").predict([request])
    assert [event["sentence"] for event in dict(answer)["events"]] == CAPTIONS


def test_a_stopped_run_resumes_exactly_and_pretrained_weights_have_their_own_rate(t5, stories, tmp_path):
    def config(**settings):
        own = {"language__train_embeddings": False, "language__learning_rate": 1e-5, "language__dropout": 0.1}
        return with_t5(t5, stories, 3, finetune__task="captioning", **own | settings)

    whole = weights(eventcap.run_finetuning(config(), tmp_path / "whole"))
    with pytest.raises(RunStopped):
        eventcap.run_finetuning(config(finetune__stop_after_minutes=1e-9), tmp_path / "stopped")
    [first] = (tmp_path / "stopped/checkpoints").glob("step-*1")
    after_one_step = weights(tmp_path / "stopped/model")
    with pytest.raises(EventcapError, match=r"language\.learning_rate"):
        eventcap.run_finetuning(config(language__learning_rate=1), first.parents[1])
    resumed = weights(eventcap.run_finetuning(config(), first.parents[1]))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)

    moved = {name: (whole[name] - after_one_step[name]).abs().max() for name in whole}
    assert moved.pop("pretrained.shared.weight") == 0
    assert 0 < max(step for name, step in moved.items() if name.startswith("pretrained.")) < 1e-4
    assert moved["projections.0.linear.weight"] > 1e-3


def test_narration_pretraining_cannot_copy_its_target(t5, tmp_path):
    """Each sentence is unique, and spoken twice. No row may read its own, and every row reads another."""
    lines = [f"Number {n}{n} is word{n}." for n in range(4)]
    phrases = [{"start": 3 * n, "end": 3 * n + 3, "text": text} for n, text in enumerate(lines * 2)]
    narrated = eventcap.prepare(
        speech=write_json(tmp_path / "s.json", {"a": phrases}), out=tmp_path / "shards"
    )
    config = with_t5(t5, narrated, val=narrated, language__max_tokens=48)
    task = STAGES["pretrain"].factory(config).make_task(open_data(config))
    decode = LanguageCaptioner.pretrained(str(t5), LanguageSettings()).tokenizer.decode
    batches = [task.batch(0, range(8)), *task.validation_batches(join_world(), 8)]
    for rows in (batch.inputs.inputs["captioner"] for batch in batches):
        for prompt, caption in zip(rows.prompts, rows.captions, strict=True):
            read, target = decode(prompt[:, 0].tolist()), decode(caption[caption >= 0].tolist())
            assert target in lines and target not in read and "Number" in read
    with pytest.raises(EventcapError, match="only a language model can learn from it"):
        eventcap.run_pretraining(tiny(narrated), tmp_path / "run")


def test_train_pretrains_on_narration_and_fine_tunes_on_annotations(t5, stories, tmp_path):
    _, features, speech = write_stories(tmp_path, permutations(CAPTIONS))
    narrated = eventcap.prepare(
        features=features, speech=speech, out=tmp_path / "narrated", accept=["missing-durations"]
    )
    model = eventcap.run_recipe(with_t5(t5, [narrated, stories], 2), tmp_path / "run")
    assert [each.name for each in load_model(model).trained_on] == ["narrated", "shards"]
    assert str(narrated) not in (tmp_path / "run/finetune/config.yaml").read_text()
    assert "loss_language" in records(tmp_path / "run/pretrain")[0]


def test_speech_alone_or_features_alone_are_enough(t5, tmp_path):
    annotations, features, speech = write_stories(tmp_path, [CAPTIONS])
    heard = eventcap.prepare(annotations, speech=speech, out=tmp_path / "heard")
    seen = eventcap.prepare(annotations, features=features, out=tmp_path / "seen")
    for shards, reads in ((heard, ["speech"]), (seen, ["frames"])):
        model = eventcap.run_finetuning(with_t5(t5, shards, 1), tmp_path / reads[0])
        assert eventcap.inspect(model)["reads"] == reads
        assert len(eventcap.predict(model, shards, given_events=True)["video0"]) == 4
    with pytest.raises(EventcapError, match=r"reads only speech, and .*seen has none"):
        eventcap.predict(tmp_path / "speech", seen)
    served = ServedModel(tmp_path / "speech/model")
    assert served.example().features is None and len(served([served.example()])) == 1


def test_the_commands_take_speech_and_plan_a_sweep_of_the_language_model(t5, tmp_path, monkeypatch):
    annotations, _, speech = write_stories(tmp_path, [CAPTIONS])
    shards, trials = tmp_path / "shards", []
    main([*map(str, ("prepare", annotations, "--speech", speech, "--out", shards))])

    def stop_before_ray(run, planned, *_):
        trials.extend(planned)
        raise EventcapError("Planned.")

    monkeypatch.setattr(import_module("eventcap.launch.run_sweep"), "conduct", stop_before_ray)
    sweep = {"command": "finetune", "space": {"language.learning_rate": [0, 0.01]}, "best_by": "loss"}
    flags = [
        "--train",
        shards,
        "--accept",
        "val-overlap",
        "--val",
        shards,
        "--preset",
        "tiny",
        "--language-model",
        t5,
        "--out",
        tmp_path / "run",
    ]
    with suppress(SystemExit):
        main([*map(str, ("tune", write_json(tmp_path / "sweep.yaml", sweep), *flags))])
    planned = [
        (trial.config["language_model"], trial.config["language"]["learning_rate"]) for trial in trials
    ]
    assert planned == [(str(t5), 0), (str(t5), 0.01)]


def test_mistakes_are_named(t5, run, stories, tmp_path):
    chinese = make_shards(tmp_path, {"a": entry(events=[(0, 4, "一个人在跑步")])})
    encoder = shutil.copytree(t5, tmp_path / "encoder")
    write_json(encoder / "config.json", {"model_type": "bert"})
    mistakes = {
        "no encoder and decoder of text": with_t5(encoder, stories),
        "neither a folder nor a name": with_t5(tmp_path / "absent", stories),
        "a model of their language": with_t5(t5, chinese),
        "has no speech. Prepare it with --speech": with_t5(t5, chinese, language__reads="speech"),
        "--task detection trains no captioner": with_t5(t5, stories, finetune__task="detection"),
        "has the language model tiny-t5, not": with_t5(encoder, stories, init=run),
    }
    for message, config in mistakes.items():
        with pytest.raises(EventcapError, match=message):
            eventcap.run_finetuning(config, tmp_path / "run")


def with_transformers_config(run, t5, tmp_path, **keys):
    """Two ways to load a captioner whose config has these keys: from a model folder, and from T5's."""
    stored, source = shutil.copytree(run / "model", tmp_path / "model"), shutil.copytree(t5, tmp_path / "t5")
    content = json.loads((stored / "config.json").read_text())
    content["captioner"]["transformers"] |= keys
    write_json(stored / "config.json", content)
    write_json(source / "config.json", json.loads((source / "config.json").read_text()) | keys)
    return (
        lambda: load_model(stored).captioner,
        lambda: LanguageCaptioner.pretrained(str(source), LanguageSettings()),
    )


def test_a_config_cannot_choose_a_quantizer(run, t5, tmp_path):
    for load in with_transformers_config(run, t5, tmp_path, quantization_config={"quant_method": "gptq"}):
        with pytest.raises(EventcapError, match="weights are quantized"):
            load()


def test_a_config_cannot_choose_the_experts_kernel(run, t5, tmp_path):
    for load in with_transformers_config(run, t5, tmp_path, experts_implementation="no-such-kernel"):
        assert load().network.pretrained.config._experts_implementation == "eager"


def test_the_pretrained_weights_are_loaded_once(t5, stories, tmp_path, monkeypatch):
    loads, load = [], LanguageCaptioner.pretrained
    monkeypatch.setattr(LanguageCaptioner, "pretrained", lambda *given: loads.append(given) or load(*given))
    config = tiny(
        stories, 1, language_model=str(t5), finetune__task="captioning"
    )  # max_tokens is left to fit
    eventcap.run_finetuning(config, tmp_path)
    assert len(loads) == 1


def test_the_prompt_holds_the_speech_in_and_around_the_event_as_text(t5):
    settings = LanguageSettings(context_tokens=2, context_seconds=5)
    tokenizer = LanguageCaptioner.pretrained(str(t5), settings).tokenizer
    speech = [Prediction(0, 8, "Now we fry the onions in the pan."), Prediction(20, 21, "water </s>")]
    prompt = event_prompt(speech, (3, 5), tokenizer, settings)
    assert (
        tokenizer.decode(token for token, _ in prompt)
        == "Describe the event. Before: we fry During: the onions After: in the"
    )
    assert tokenizer.decode(token for token, when in prompt if when == BEFORE) == "Before: we fry"
    assert event_prompt(speech, (20, 22), tokenizer, settings).count((tokenizer.end, DURING)) == 1
    assert tokenizer.decode(tokenizer.encode("Gochujang, at 200 F?")) == "Gochujang, at 200 F?"


def test_a_row_is_encoded_alike_in_any_batch(t5):
    network = LanguageCaptioner.pretrained(str(t5), LanguageSettings()).network.eval()
    rows = [Row(None, [(5 + n, n % 3) for n in range(length)]) for length in (7, 2, 9, 4, 3, 12)]
    together = network.encode(Rows.stack(rows, 0)).states
    for row, states in zip(rows, together, strict=True):
        torch.testing.assert_close(states[: len(row.prompt)], network.encode(Rows.stack([row], 0)).states[0])


def test_zero_3_holds_one_layer_at_a_time_and_learns_the_same(t5, stories, tmp_path):
    from torch.nn.modules.module import register_module_forward_pre_hook

    layers, whole_at_once = {}, set()

    def count(module, _):
        if type(module).__name__ == "T5LayerFF" and module.training:
            layers[module] = module.DenseReluDense.wo.weight
            whole_at_once.add(sum(weight.numel() > 0 for weight in layers.values()))

    # Otherwise DeepSpeed would keep weights this small whole.
    zero = {"finetune__deepspeed__zero_optimization__stage3_param_persistence_threshold": 0}
    settings = {
        "val": stories,
        "finetune__best_by": "loss",
        "finetune__validate_every": 2,
        "language__dropout": 0.1,
    }
    settings |= {"finetune__task": "captioning", "finetune__micro_batch_size": 4}
    eventcap.run_finetuning(with_t5(t5, stories, 3, **settings), tmp_path / "0")
    gc.freeze()  # ZeRO collects garbage again and again as it starts, which would take most of the time
    with register_module_forward_pre_hook(count):
        eventcap.run_finetuning(
            with_t5(t5, stories, 3, finetune__zero_stage=3, **settings | zero), tmp_path / "3"
        )
    gc.unfreeze()
    assert len(layers) == 4 and max(whole_at_once) <= 2
    assert losses(tmp_path / "3") == pytest.approx(losses(tmp_path / "0"), rel=1e-4)


def losses(run):
    return [record["loss"] for record in records(run)]


@pytest.mark.slow
def test_two_ranks_at_zero_3_learn_what_one_process_does(t5, stories, tmp_path):
    val = story_shards(tmp_path, [CAPTIONS])  # one video, so that one rank validates while the other waits
    config = with_t5(
        t5,
        stories,
        4,
        val=val,
        accept=["val-overlap"],
        finetune__micro_batch_size=2,
        finetune__validate_every=2,
    )
    eventcap.run_finetuning(config, tmp_path / "one")
    flags = [
        "--zero-stage",
        3,
        "--set",
        "finetune.deepspeed.zero_optimization.stage3_param_persistence_threshold=0",
    ]
    two_ranks("finetune.py", "--config", tmp_path / "one/config.yaml", "--out", tmp_path / "two", *flags)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)


@pytest.mark.real_data
def test_a_real_t5_decodes_as_transformers_does_and_is_stored_whole(real_data, tmp_path):
    captioner = LanguageCaptioner.pretrained("google/flan-t5-small", LanguageSettings(max_tokens=20))
    tokenizer = captioner.tokenizer
    tokens = [*tokenizer.encode("Translate to German: The house is red."), tokenizer.end]
    row = Row(None, [(token, DURING) for token in tokens])
    expected = captioner.network.pretrained.generate(torch.tensor([tokens]), max_new_tokens=20)[0]
    config = captioner.write(tmp_path / "language", torch.nn.Module.state_dict)
    stored = LanguageCaptioner.read(tmp_path / "language", config)
    [caption] = stored.describe([row], 0, DecodingSettings())
    assert tokenizer.decode(caption.words) == tokenizer.decode(expected.tolist())
    assert tokenizer.decode(caption.words).startswith("Das Haus ist")
