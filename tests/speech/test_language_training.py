"""A language model trains by the same rules as any other network."""

import runpy

import pytest
from helpers import ROOT, entry, make_shards, records
from speech_cases import CAPTIONS, story_shards, with_t5

import eventcap
from eventcap.launch.config import with_settings
from eventcap.launch.resolve import open_data
from eventcap.launch.schedule import fitted_settings
from eventcap.launch.stages import STAGES


@pytest.mark.parametrize("task", ["both", "captioning"])
def test_extra_losses_are_trained_and_validated(t5, stories, tmp_path, task):
    losses = [
        eventcap.Loss("contrastive", runpy.run_path(ROOT / "examples/extra_loss.py")["contrastive"]),
        eventcap.Loss("frames", lambda outputs: outputs["frames"][outputs["frame_mask"]].square().mean()),
        eventcap.Loss("rows", lambda outputs: outputs["token_logits"][:, 0, 0] * 0 + 1),
    ]
    val = story_shards(tmp_path, [CAPTIONS])
    config = with_t5(t5, stories, 1, val=val, finetune__task=task)
    [record] = records(eventcap.run_finetuning(config, tmp_path / "run", losses=losses).parent)
    assert all(
        record[f"{kind}_{name}"] > 0 for kind in ("loss", "val_loss") for name in ("contrastive", "frames")
    )
    assert record["loss_rows"] == record["val_loss_rows"] == 1  # each is divided by the number of rows


def test_the_limit_on_tokens_and_both_learning_rates_follow_the_data(t5, tmp_path):
    target = make_shards(tmp_path / "target", {"a": entry(events=[(0, 5, "Fry " * 60)])})
    more = make_shards(tmp_path / "more", {"b": entry()})

    def fit(**settings):
        settings |= {"language_model": str(t5), "finetune.task": "captioning"}
        config = eventcap.load_config(train=target, preset="small", settings=settings)
        data, both = (
            open_data(config),
            open_data(with_settings(config, {"train": [str(target), str(more)]}, "")),
        )
        changes = fitted_settings(config, {"pretrain": both.train, "finetune": data.train})
        config = with_settings(config, changes, "The test")
        tasks = [STAGES[stage].factory(config).make_task(data) for stage in ("pretrain", "finetune")]
        return config, [task.parameter_groups()[1].learning_rate for task in tasks]

    config, rates = fit()
    assert (config.language.max_tokens, config.finetune.learning_rate) == (60, 2e-4)
    assert rates == pytest.approx([6e-4, 6e-5])
    assert fit(**{"language.learning_rate": 6e-4})[1] == [6e-4, 6e-4]
