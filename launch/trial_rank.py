"""A rank of a sweep's trial. It runs what `eventcap COMMAND --config FILE --out TRIAL` would."""

import json
import os
from contextlib import suppress

from eventcap.core.distributed.lifeline import hold_lifeline
from eventcap.launch.config import Config
from eventcap.launch.exit_status import exit_status
from eventcap.launch.recipe import run_recipe
from eventcap.launch.stages import run_finetuning, run_weakly
from eventcap.training.tracking import under_run
from eventcap.tune.trial import Trial

_TRAINERS = {"train": run_recipe, "finetune": run_finetuning, "weakly": run_weakly}


def main() -> None:
    order = json.loads(hold_lifeline())
    trial = Trial.model_validate(order["trial"])
    with suppress(OSError):  # another node may lack it. The config's paths are absolute in any case.
        os.chdir(order["working_folder"])
    with exit_status([trial.command]), under_run(order["mlflow_run"]):
        _TRAINERS[trial.command](Config.parse(trial.config, trial.name), trial.folder)


if __name__ == "__main__":
    main()
