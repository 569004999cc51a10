"""What a rank says when it cannot talk to the others. NCCL's errors are laid out as torch raises them."""

import pytest
import torch.distributed as dist

from eventcap.core.distributed.world import explaining_lost_contact
from eventcap.core.errors import EventcapError

USAGE = "ncclInvalidUsage: This usually reflects invalid usage of NCCL library."
SYSTEM = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed."
CUDA = "ncclUnhandledCudaError: Call to CUDA function failed."
REMOTE = "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting."


def nccl_error(kind, last_error):
    return dist.DistBackendError(
        "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93, unhandled error (run with "
        f"NCCL_DEBUG=INFO for details), NCCL version 2.28.9\n{kind}\nLast error:\n{last_error}"
    )


def explained(error):
    with pytest.raises(EventcapError) as caught, explaining_lost_contact():
        raise error
    return str(caught.value)


@pytest.mark.parametrize(
    ("kind", "cause", "diagnosis"),
    [
        (USAGE, "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "Two ranks share one"),
        (USAGE, "Multiple Ranks are using the same GPU/Partition", "Two ranks share one"),
        (SYSTEM, "Bootstrap : no socket interface found", "NCCL has failed on this rank"),
        (SYSTEM, "Connect to 10.0.0.2<4711> failed : Connection timed out", "NCCL has failed on this rank"),
        (CUDA, "Cuda failure 2 'out of memory'", "NCCL has failed on this rank"),
        (REMOTE, "socketProgress: Connection closed by remote peer n1<4711>", "Another rank has failed"),
    ],
)
def test_an_error_of_nccl_gives_its_cause(kind, cause, diagnosis):
    message = explained(nccl_error(kind, cause))
    assert message.startswith(diagnosis) and message.endswith(f"({cause})")


def test_without_a_last_error_its_kind_is_given():
    assert explained(nccl_error(SYSTEM, "")).endswith(f"({SYSTEM})")


def test_an_error_of_gloo_points_to_the_other_rank():
    message = explained(RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer. Check it."))
    assert message.startswith("Another rank has failed") and message.endswith("(Connection closed by peer)")


def test_other_errors_pass():
    with pytest.raises(RuntimeError, match="shapes"), explaining_lost_contact():
        raise RuntimeError("The shapes do not match.")
