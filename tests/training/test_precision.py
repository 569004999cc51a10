"""Which kernels each precision uses. Fake CUDA tensors stand in for a GPU."""

import os

import pytest
import torch
from helpers import tiny
from torch import nn
from torch._subclasses import FakeTensorMode

import eventcap
from eventcap import EventcapError
from eventcap.core.memory import steady_memory
from eventcap.core.precision import LSTM, computing_in
from eventcap.models.concept_tagger import ConceptNetwork, ConceptNetworkSettings
from eventcap.models.ecsl.network import ECSL
from eventcap.models.ecsl.settings import EcslSettings
from eventcap.training.engine import Engine


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.bfloat16, (False, {torch.float32})), (torch.float16, (True, {torch.float16}))],
)
def test_on_a_gpu_an_lstm_leaves_autocast_under_bf16_but_not_under_fp16(monkeypatch, dtype, expected):
    def what_torch_gets(_, inputs, memory):
        return torch.is_autocast_enabled("cuda"), {tensor.dtype for tensor in (inputs, *memory)}

    lstm = LSTM(3, 3)
    with FakeTensorMode():
        states = torch.empty(1, 2, 3, dtype=dtype, device="cuda")
    monkeypatch.setattr(nn.LSTM, "forward", what_torch_gets)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    with torch.autocast("cuda", dtype):
        assert lstm(states, (states, states)) == expected
        assert torch.is_autocast_enabled("cuda")


def test_no_network_has_one_of_torchs_own_lstms():
    networks = ECSL(EcslSettings(width=8), 4, 9, 3), ConceptNetwork(ConceptNetworkSettings(width=8), 4, 3)
    for network in networks:
        assert {type(module) for module in network.modules() if isinstance(module, nn.RNNBase)} == {LSTM}


def test_a_gpu_that_only_emulates_bf16_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(EventcapError, match="has no bf16"), computing_in("bf16", torch.device("cuda")):
        pass


@pytest.mark.parametrize(
    ("precision", "users_cache", "uses_onednn"),
    [("float32", None, False), ("float32", "64", True), ("bf16", None, True)],
)
def test_float32_trains_without_onednn_unless_its_cache_was_sized(
    toy, tmp_path, monkeypatch, precision, users_cache, uses_onednn
):
    real_step, enabled = Engine.step, []

    def watched(*arguments):
        enabled.append(torch.backends.mkldnn.enabled)
        return real_step(*arguments)

    monkeypatch.setattr(Engine, "step", watched)
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    if users_cache:
        monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", users_cache)
    eventcap.run_pretraining(tiny(toy / "train", 1, pretrain__precision=precision), tmp_path)
    assert enabled == [uses_onednn] and torch.backends.mkldnn.enabled


def test_bf16_trains_with_small_kernel_caches(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    with steady_memory("bf16"):
        assert os.environ == {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}
    assert not os.environ
