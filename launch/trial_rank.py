"""A rank of a sweep's trial. It runs what `eventcap COMMAND --config FILE --out TRIAL` would."""

import json
import os
from contextlib import suppress
from functools import partial

from eventcap.core.console import record_messages_in
from eventcap.core.distributed.parent_pipe import watch_parent_pipe
from eventcap.launch.config import Config
from eventcap.launch.exit_status import exit_status
from eventcap.launch.recipe import run_recipe
from eventcap.launch.stages import STAGES
from eventcap.launch.training import run_stage
from eventcap.training.tracking import under_run
from eventcap.tune.trial import Trial


def main() -> None:
    request = json.loads(watch_parent_pipe())
    trial = Trial.model_validate(request["trial"])
    record_messages_in(trial.messages)
    with suppress(OSError):  # this node may lack the folder, and the config's paths are absolute anyway
        os.chdir(request["working_folder"])
    with exit_status([trial.command]), under_run(request["mlflow_run"]):
        train = partial(run_stage, trial.command) if trial.command in STAGES else run_recipe
        train(Config.parse(trial.config, trial.name), trial.folder)


if __name__ == "__main__":
    main()
