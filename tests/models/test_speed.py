"""What makes it fast changes no result, and holds on a device. Nothing here is timed."""

import pickle

import numpy as np
import pytest
import torch
from helpers import DESIGNS, WORDS, example, network, records, tiny
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import eventcap
from eventcap.core.tensors import Bundle
from eventcap.launch.resolve import open_data
from eventcap.models.start import starting_model
from eventcap.models.uedvc.lanes import AttentionMask, CacheIndex, Packing, plan_attention
from eventcap.models.uedvc.losses import row_losses, useful_operations
from eventcap.models.uedvc.planner import Planner
from eventcap.models.uedvc.rows import UNSEEN, Rows, inside
from eventcap.models.uedvc.transformer import OUTSIDE_EVENT, Attention, add_with_dropout
from eventcap.pretrain.causal_rows import CausalRows
from eventcap.pretrain.masking import three_modality_row, two_modality_row
from eventcap.pretrain.task import Pretraining
from eventcap.training.engine import Engine

VIDEOS = [example(), example(frames=7, spans=[(1, 7)], words=[(14, 15, 16)], seed=1)]
LAYOUTS = {
    "three": lambda video, rng: three_modality_row(video, rng, rate=0.3, vocabulary_size=WORDS),
    "two": lambda video, rng: two_modality_row(video, rng, rate=0.3),
    "joint": CausalRows(all_targets=True, mask_rate=0.15).joint,
}


def rows_for(layout):
    return Rows.stack([LAYOUTS[layout](video, np.random.default_rng(0)) for video in VIDEOS])


@given(st.integers(1, 40), st.integers(1, 50), st.booleans(), st.integers(0, 10**6))
def test_lanes_and_groups_equal_each_slot_attending_on_its_own(blocks, slots, in_order, seed):
    torch.manual_seed(seed)
    present = torch.rand(blocks, slots) < torch.rand(blocks, 1)
    asking = present & (torch.rand(blocks, slots) < 0.8)
    present[0, 0] = asking[0, 0] = True
    order = torch.randint(4, present.shape).masked_fill(torch.rand(present.shape) < 0.2, UNSEEN)
    horizon, sees_itself = torch.randint(4, present.shape), torch.rand(present.shape) < 0.5
    frames = torch.arange(5) < torch.tensor([[5], [1], [3]])
    rows, spans = torch.randint(3, (blocks,)), torch.randint(6, (blocks, 2)).sort().values
    rows = rows.sort().values if in_order else rows
    queries, own_table = torch.randn(blocks, slots, 4), torch.randn(blocks, slots, 8)
    frame_table = torch.randn(3, 5, 8)

    packing = Packing(on_cpu=True)
    mask = AttentionMask(*(each.numpy() for each in (present, order, horizon, sees_itself)))
    index = CacheIndex.empty(3).extended(AttentionMask.of_frames(frames.numpy()), packing)
    index = index.shared_by(rows.numpy()).extended(mask, packing)
    focus = np.array([*spans.numpy().T, frames.sum(dim=1)[rows].numpy()])
    attention = Attention(plan_attention(mask, asking.numpy(), index, packing, focus), heads=2)
    found = attention(queries[asking], torch.cat([frame_table[frames], own_table[present]]))

    keys, values = torch.cat([frame_table[rows], own_table], dim=1).unflatten(2, (2, 2, 2)).unbind(2)
    logits = torch.einsum("bshd,bkhd->bshk", queries.unflatten(2, (2, 2)), keys) / 2**0.5
    logits[:, :, 0, :5] += OUTSIDE_EVENT * ~inside(spans, 5)[:, None]
    sees = (order[:, None] <= horizon[..., None]) | torch.diag_embed(sees_itself)
    sees = torch.cat([frames[rows, None].expand(-1, slots, -1), sees & present[:, None]], dim=2)
    weights = logits.masked_fill(~sees[:, :, None], -torch.inf).softmax(dim=3)
    assert_close(found, torch.einsum("bshk,bkhd->bshd", weights, values).flatten(2)[asking])


def losses_and_gradients(model, rows):
    torch.manual_seed(0)
    losses, outputs = row_losses(model, rows, 0.1, with_states=True)
    gradients = torch.autograd.grad(sum(losses.values()), list(model.parameters()), materialize_grads=True)
    return losses, outputs, gradients


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("design", DESIGNS)
def test_rounded_sizes_change_no_loss_no_output_and_no_dropout(design, layout):
    model, rows = network(design, dropout=0.1).train(), rows_for(layout)
    rounded = Planner(model.settings, rows, model.device, half=True).planned()
    assert len(rounded.plan.content.video.frames) == 32 > rows.present.sum()
    assert_close(losses_and_gradients(model, rounded), losses_and_gradients(model, rows))


def test_a_cpu_trains_in_bf16_on_nearly_the_gradients_of_float32():
    model, rows = network(), rows_for("joint")
    with torch.autocast("cpu", torch.bfloat16):
        *_, half = losses_and_gradients(model, rows)
    *_, full = losses_and_gradients(model, rows)
    half, full = (torch.cat([gradient.flatten() for gradient in each]) for each in (half, full))
    assert (half - full).norm() < 0.03 * full.norm()


def test_dropout_drops_its_share_keeps_the_mean_and_follows_the_seed():
    def dropped(seed):
        torch.manual_seed(seed)
        branch = torch.ones(500, 400, requires_grad=True)
        out = add_with_dropout(torch.full_like(branch, 7), branch, 0.2) - 7
        assert_close(torch.autograd.grad(out.sum(), branch)[0], out.detach())
        return out

    assert dropped(0).unique().tolist() == [0, 1.25] and dropped(0).mean().item() == pytest.approx(
        1, abs=0.005
    )
    assert dropped(0).equal(dropped(0)) and not dropped(0).equal(dropped(1))


class OnlyCopiesCross(TorchDispatchMode):
    """torch would let a host tensor index a device's, and copy it with a wait."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor) and x.ndim]
        assert len({tensor.device for tensor in tensors}) <= 1, function
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("design", DESIGNS)
def test_a_pass_reads_nothing_back_from_the_device(design, layout):
    """The meta device holds no values, so whatever would make the host wait for a GPU fails on it."""
    model = network(design, dropout=0.1, feature_noise=0.1).train().to("meta")
    with OnlyCopiesCross():
        sum(
            row_losses(model, rows_for(layout).to(model.device), 0.1, with_states=True).losses.values()
        ).backward()
    assert model.video.input(0).projection.weight.grad.is_meta


@pytest.mark.parametrize("preset", ["tiny", "paper"])
def test_a_batch_comes_planned_and_reaches_the_device_in_at_most_three_copies(toy, preset, monkeypatch):
    config, copies = tiny(toy / "train", preset=preset), []
    data = open_data(config)
    task = Pretraining(starting_model(config, data.train, "pretrained"), data, config.pretrain, 0)
    task.module.to("meta").train()
    batches = [pickle.loads(pickle.dumps(task.batch(step, range(8)))) for step in range(4)]  # as from workers

    class Counting(OnlyCopiesCross):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = super().__torch_dispatch__(function, types, arguments, options)
            copies[-1] += function is torch.ops.aten._to_copy.default and result.device != arguments[0].device
            return result

    monkeypatch.delattr(Planner, "__init__")  # so that any planning fails
    for batch in batches:
        copies.append(0)
        with Counting():
            task.total(task.loss(batch.inputs.to(task.module.device))).backward()
    assert set(copies) <= {2, 3}


def test_a_bundle_gives_back_its_tensors_of_any_type_and_shape():
    content = torch.tensor([True, False, True]), (torch.arange(6).view(2, 3).T, None, 7), torch.ones(0, 2)
    assert_close(Bundle.of(content).content, content)


def test_the_engine_reads_nothing_back_until_the_step_is_queued(toy, tmp_path, monkeypatch):
    """From the loss on, that is: the test above covers the pass before it."""
    real_step, reads = Engine.queue_step, []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function is torch.ops.aten._local_scalar_dense.default and arguments[0].is_floating_point():
                reads.append(arguments[0])
            return function(*arguments, **(options or {}))

    def watched(*arguments):
        with Watching():
            shares, applied = real_step(*arguments)
            shares.sum().item()  # which shows that a read would be seen
        return shares, applied

    monkeypatch.setattr(Engine, "queue_step", watched)
    eventcap.run_finetuning(tiny(toy / "train", 3, finetune__micro_batch_size=4), tmp_path)
    assert len(reads) == 3
    assert all(record["gflop_per_second"] > 0 and record["utilisation"] > 0 for record in records(tmp_path))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("design", ["base", "paper"])
def test_the_useful_operations_are_most_of_those_that_torch_counts(design, layout):
    model, rows = network(design, width=128, feedforward=512), rows_for(layout)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses the fused one
        sum(row_losses(model, rows, 0).losses.values()).backward()
    assert 0.93 < useful_operations(model, rows, WORDS) / counter.get_total_flops() <= 1


def test_compiled_training_follows_eager_training_on_one_graph(toy, tmp_path):
    stats = torch._dynamo.utils.counters["stats"]
    before = stats["unique_graphs"]
    for name in ("eager", "compiled"):
        config = tiny(toy / "train", 8, val=toy / "val", pretrain__compile=name == "compiled")
        eventcap.run_pretraining(config, tmp_path / name)
    eager, compiled = ([r["loss"] for r in records(tmp_path / name)] for name in ("eager", "compiled"))
    assert compiled == pytest.approx(eager, rel=1e-4) and stats["unique_graphs"] == before + 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU, and `make gpu-test`")
@pytest.mark.parametrize("compile_", [False, True])
def test_on_a_gpu_bf16_follows_float32_and_no_step_waits(toy, tmp_path, monkeypatch, compile_):
    eventcap.run_finetuning(tiny(toy / "train", 6), tmp_path / "float32")
    real_step = Engine.queue_step

    def strict(self, step, batches):
        torch.cuda.set_sync_debug_mode("error" if step else "default")  # the first one compiles
        try:
            return real_step(self, step, batches)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Engine, "queue_step", strict)
    config = tiny(toy / "train", 6, finetune__precision="bf16", finetune__compile=compile_)
    eventcap.run_finetuning(config, tmp_path / "bf16")
    full, half = ([r["loss"] for r in records(tmp_path / name)] for name in ("float32", "bf16"))
    assert half == pytest.approx(full, rel=0.03)
