"""Video files and backbones that the tests make for themselves."""

from fractions import Fraction

import av
import numpy as np
import torch

CODECS = {".webm": "libvpx", ".avi": "mpeg4", ".gif": "gif"}


def grey(level, height=32, width=48):
    return np.full((height, width, 3), level, np.uint8)


def ramp(count=20, first=20):
    """Frame n has the brightness first + 10n, so a picture tells which frame it is."""
    return [grey(first + 10 * number) for number in range(count)]


def noise(count, side=64):
    return list(np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8))


def write_video(path, frames, rate=10, times=None, sound=0.0, tag=None, aspect=None, options=None):
    """`times` are the frames' own, in seconds. `sound` is seconds of Opus, and `tag` a display rotation."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tick = Fraction(1, 1000 if times else rate)
    with av.open(str(path.absolute()), "w", options=options) as container:
        stream = container.add_stream(CODECS.get(path.suffix.lower(), "h264"), rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "gray" if path.suffix == ".gif" else "yuv420p"
        stream.codec_context.time_base = tick
        if tag:
            stream.set_display_rotation(*tag)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        audio = container.add_stream("libopus", 48000, layout="mono") if sound else None
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = round(times[number] / tick) if times else number, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, int(48000 * sound)), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return path


def save_backbone(folder, kind="siglip", seed=0, side=16):
    """A real architecture at a toy size, with random weights, saved as the hub would hold it."""
    import transformers as hub

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 16, "patch_size": 8}
    text = sizes | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
    model = {
        "siglip": lambda: hub.SiglipModel(hub.SiglipConfig(vision_config=vision, text_config=text)),
        "clip": lambda: hub.CLIPModel(
            hub.CLIPConfig(vision_config=vision, text_config=text, projection_dim=8)
        ),
        "classifier": lambda: hub.ViTForImageClassification(hub.ViTConfig(**vision)),
        "text": lambda: hub.BertModel(hub.BertConfig(**sizes, vocab_size=8)),
    }[kind]()
    model.save_pretrained(folder)
    hub.SiglipImageProcessorPil(size={"height": side, "width": side}).save_pretrained(folder)
    return folder
