import pytest
import torch
import transformers

from eventcap.models.describer.packing import pack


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
    inputs = {"input_ids": torch.tensor([[1, 1, 1, 1, 5, 6]]), "pixel_values": torch.randn(1, 1, 3, 32, 32)}
    with torch.inference_mode():
        exact = model(**inputs).logits
        pack(model)
        error = (model(**inputs).logits - exact).norm() / exact.norm()
    assert 1e-3 < error < 0.05
