"""What two ranks do for test_cluster_ranks.py, all in one launch, since starting them takes longest."""

import gc
import os
import signal
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from cluster_runs import Uneven, fit_uneven, signalled_in_step, small
from helpers import write_json

import eventcap
from eventcap.core.distributed.world import join_world
from eventcap.core.errors import EventcapError, RunStopped
from eventcap.inference.predictor import Predictor

STAGES = (0, 1, 2, 3)
TIMEOUT_SECONDS = 16
OFFLOADING = {
    "zero_optimization": {
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu"},
        "reduce_bucket_size": 100,
        "stage3_param_persistence_threshold": 0,  # or weights this small would never be shared out
    }
}
SHARED_OUT = {"zero_optimization": {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 200}}


def main(toy, folder):
    world, outcomes = join_world(), {}
    for library in ("deepspeed", "mlflow"):
        import_module(library)
    gc.freeze()  # ZeRO collects garbage again and again as it starts, which would take most of the time

    def attempt(name, action, second_rank_in=None):
        with second_rank_in if second_rank_in and world.rank == 1 else nullcontext():
            try:
                action(folder / name)
                outcomes[name] = "done"
            except (EventcapError, RunStopped) as error:
                outcomes[name] = f"{type(error).__name__}: {error}"
        write_json(folder / f"rank{world.rank}.json", outcomes)

    def at(stage):
        config = small(toy, zero_stage=stage, deepspeed=SHARED_OUT)

        def pretrain(out):
            eventcap.run_pretraining(config, out)

        attempt(f"one-two-{stage}", pretrain)
        attempt(f"two-one-{stage}", pretrain, signalled_in_step(4))
        attempt(f"uneven-{stage}", lambda out: fit_uneven(out, zero_stage=stage, deepspeed=SHARED_OUT))
        attempt(f"nan-{stage}", lambda out: fit_uneven(out, Uneven(poisoned_row=6), zero_stage=stage))
        fp16 = {"precision": "fp16", "zero_stage": stage}
        attempt(f"fp16-{stage}", lambda out: fit_uneven(out, Uneven(loss_factor=20), **fp16))

    with patch("eventcap.training.reduction._BUCKET_SIZE", 8):  # so that ranks finish their buckets unequally
        for stage in STAGES:
            at(stage)

    def offloaded(out):
        fit_uneven(out, zero_stage=3, deepspeed=OFFLOADING)

    attempt("offloaded", offloaded, signalled_in_step(3))
    attempt("offloaded", offloaded)
    attempt("recipe", lambda out: eventcap.run_recipe(small(toy, 3, zero_stage=3, deepspeed=SHARED_OUT), out))
    with patch.object(Predictor, "predict", autospec=True, side_effect=Predictor.predict) as predicting:
        eventcap.predict(folder / "recipe", toy / "val", out=folder / "predicted.json", batch_size=2)
    outcomes["videos predicted"] = sum(len(call.args[1]) for call in predicting.call_args_list)
    attempt("disagreeing", lambda out: fit_uneven(out, seed=world.rank))

    # In the middle of a step, so that the other rank waits in DeepSpeed's own group.
    class Freezing(Uneven):
        def loss(self, inputs):
            if world.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            return super().loss(inputs)

    attempt("stopped", lambda out: fit_uneven(out, Freezing(), timeout_minutes=TIMEOUT_SECONDS / 60))
    os._exit(0)  # so only the watchdog can end the other rank


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
