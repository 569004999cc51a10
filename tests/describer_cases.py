"""Vision-language models at a toy size, with random weights, saved as the hub would hold them."""

import json

import torch

WORDS = ["A", *(f"word{number}" for number in range(40))]
SPECIAL = ["<pad>", "<end>", "<unk>", "<image>", "<fake_token_around_image>", "<global-img>"]
QWEN_SPECIAL = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }} {% endfor %}<end> {% endfor %}"
)


def save_describer(folder, kind="smolvlm", seed=0):
    import tokenizers
    import transformers as hub

    ids = {word: number for number, word in enumerate(SPECIAL + QWEN_SPECIAL + WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hub.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", unk_token="<unk>"
    )
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL[3:] + QWEN_SPECIAL})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 16, "patch_size": 8, "initializer_range": 0.5}
    text = sizes | {"vocab_size": len(ids), "num_key_value_heads": 2, "initializer_range": 0.5}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    image, settings = "<image>", {}
    if kind == "smolvlm":
        config = hub.SmolVLMConfig(
            vision_config=vision, text_config=text, image_token_id=ids[image], scale_factor=1, pad_token_id=0
        )
        pictures = hub.SmolVLMImageProcessorPil(max_image_size={"longest_edge": 16})
        settings = {"image_seq_len": 4, "processor_class": "SmolVLMProcessor"}
    elif kind == "llava":
        vision["model_type"] = "clip_vision_model"
        config = hub.LlavaConfig(vision_config=vision, text_config=text, image_token_index=ids[image])
        pictures = hub.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        settings = {"patch_size": 8, "num_additional_image_tokens": 1, "processor_class": "LlavaProcessor"}
        settings["vision_feature_select_strategy"] = "default"
    elif kind == "qwen2_vl":  # its processor has a part for video
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
        config = hub.Qwen2VLConfig(
            vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
            text_config=text,
            image_token_id=ids["<|image_pad|>"],
            vision_start_token_id=ids["<|vision_start|>"],
        )
        pictures = hub.Qwen2VLImageProcessorPil()
        image = "<|vision_start|><|image_pad|><|vision_end|>"
    else:  # BLIP takes no prompt
        text |= {"sep_token_id": 1, "encoder_hidden_size": 16}
        config = hub.BlipConfig(vision_config=vision, text_config=text)
        pictures, image = hub.BlipImageProcessorPil(size={"height": 16, "width": 16}), None

    torch.manual_seed(seed)
    hub.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    pictures.save_pretrained(folder)
    if settings:
        (folder / "processor_config.json").write_text(json.dumps(settings))
    if image:
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", image))
    return folder
