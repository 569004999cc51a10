import pytest
import torch
import transformers

from eventcap.models.describer.packing import pack
from eventcap.models.describer.token_merging import MergingLayer


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="only x86 has the kernels")
def test_a_packed_describer_computes_nearly_the_same():
    torch.manual_seed(0)
    size = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.SmolVLMConfig(
        vision_config=size | {"image_size": 32, "patch_size": 8},
        text_config=size | {"model_type": "llama", "vocab_size": 300, "pad_token_id": 0},
        image_token_id=1,
        pad_token_id=0,
    )
    model = transformers.SmolVLMForConditionalGeneration(config).eval()
    model.model.vision_model.embeddings.position_embedding.weight.data.zero_()
    picture = torch.randn(1, 1, 3, 32, 32)
    picture[..., :16, :] = 1  # eight patches repeat each other
    inputs = {"input_ids": torch.tensor([[1, 1, 1, 1, 5, 6]]), "pixel_values": picture}
    with torch.inference_mode():
        exact = model(**inputs).logits
        pack(model)
        error = (model(**inputs).logits - exact).norm() / exact.norm()
    assert 1e-3 < error < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_merging_equal_patches_changes_nothing_and_saves_their_work(dtype):
    torch.manual_seed(0)
    config = transformers.SmolVLMVisionConfig(hidden_size=32, intermediate_size=32, num_attention_heads=4)
    layer = transformers.SmolVLMVisionTransformer(config).encoder.layers[0].to(dtype)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    patches, lengths = torch.randn(2, 64, 32, dtype=dtype), []
    patches[0, :32], patches[1, 32:] = patches[0, 0].clone(), patches[1, 40].clone()
    exact = layer(patches, None)
    layer.mlp.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    error = (MergingLayer(layer)(patches, None) - exact).norm() / exact.norm()
    assert error < 2 * torch.finfo(dtype).eps + 1e-6 and lengths == [44, 44]
