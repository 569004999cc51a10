"""The describer's vision-language model with LoRA layers: its loss on given captions, and its own."""

import inspect
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import peft
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from eventcap.core.tensors import Tensors
from eventcap.finetune.adapt.picture_cache import CachingModel
from eventcap.finetune.adapt.settings import AdaptSettings
from eventcap.models.describer.adapter import SCALE, AdaptedDescriber, Adapter
from eventcap.models.describer.backend import Prompt, Undescribed
from eventcap.models.describer.question import Question
from eventcap.models.describer.vision_language import VisionLanguageModel
from eventcap.models.hub import explained

_IGNORED = -100
_MOST_TOKENS = 200  # of a caption; the rest of a longer one is not learned
_LEAST_WEIGHT = 0.1  # of a word in the loss, so that names and jargon are still learned


@dataclass(frozen=True)
class Rows(Tensors):
    video_ids: Sequence[str]
    pictures: Sequence[list[bytes]]  # each row's JPEG files
    answers: Tensor  # (rows, tokens), padded on the right with `_IGNORED`


class Student:
    def __init__(self, describer: AdaptedDescriber, settings: AdaptSettings, seed: int) -> None:
        assert settings.cache, "a run chooses its cache before it trains"
        dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
        self._unadapted = base = CachingModel(
            describer.folder, describer.source, describer.question, describer.device, dtype, 1
        )
        base.cache_in(settings.cache, describer.base)
        # Asked as for --prompt, the adapted model's answers are left as it writes them.
        self.question = Question(describer.question.text(1, speech=""))
        self._adapted, self._gamma = base.asking(self.question), settings.tailr_gamma
        self._failure = f"Cannot adapt {describer.source}", "Choose another --describer."

        with explained(*self._failure):
            self._before_answer, self._end = self._answer_frame()
            self.frozen_weights = sum(weight.numel() for weight in base.model.parameters())
            self._names = _upper_linear_layers(base.model, settings.layers)
            config = peft.LoraConfig(
                r=settings.rank, lora_alpha=SCALE * settings.rank, target_modules=self._names
            )
            torch.manual_seed(seed)
            peft.get_peft_model(base.model, config).eval()
        self._layers: list[Any] = list(map(base.model.get_submodule, self._names))
        # This is all that the loop trains, shards and checkpoints.
        self.adapter = nn.ModuleList(
            nn.ModuleDict({"down": layer.lora_A["default"], "up": layer.lora_B["default"]})
            for layer in self._layers
        )
        # The share of the adapter that is saved. Each validation chooses it, and training uses the whole.
        self.adapter.register_buffer("strength", torch.ones(()))

    def learned(self, state: dict[str, Tensor]) -> Adapter:
        """The adapter in a state of `self.adapter`. It is empty before training, when every B is 0."""
        pairs = {
            name: (state[f"{n}.down.weight"], state[f"{n}.up.weight"] * state["strength"])
            for n, name in enumerate(self._names)
        }
        return pairs if any(up.any() for _, up in pairs.values()) else {}

    def rows(
        self, video_ids: Sequence[str], pictures: Sequence[list[bytes]], captions: Sequence[str]
    ) -> Rows:
        tokenizer, answers = self._adapted.processor.tokenizer, []
        for caption in captions:
            text = self._before_answer + caption.encode(errors="replace").decode()
            tokens = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
            answers.append(torch.tensor([*tokens, self._end][:_MOST_TOKENS]))
        return Rows(video_ids, pictures, nn.utils.rnn.pad_sequence(answers, True, _IGNORED))

    def loss(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The loss, summed over the answers' tokens, and their logits.

        In training, a word counts for less if the model finds it unlikely (TaiLr). Such words mostly tell of
        what the picture does not show, and would teach the model to make things up.
        """
        present = rows.answers != _IGNORED
        logits = self._logits(rows)[present]
        losses = F.cross_entropy(logits.float(), rows.answers[present], reduction="none")
        if self.adapter.training and self._gamma:
            likely = losses.detach().neg().exp()
            losses = losses * (likely / (self._gamma + (1 - self._gamma) * likely)).clamp(min=_LEAST_WEIGHT)
        return losses.sum(), logits

    def captions(self, pictures: Sequence[list[bytes]], strength: float) -> list[str]:
        """What `caption` would write for each event, which is nothing if it would refuse the answer.

        `strength` is the share of the adapter to use, and 0 stands for the unadapted describer.
        """
        model = self._adapted if strength else self._unadapted
        try:
            self._scale(strength)
            return [answer.text for answer in model.generate(self._prompts(pictures, model))]
        except Undescribed:
            return [self.captions([each], strength)[0] for each in pictures] if len(pictures) > 1 else [""]
        finally:
            self._scale(1)

    def _scale(self, strength: float) -> None:
        for layer in self._layers:
            layer.set_scale("default", strength)

    def _prompts(self, pictures: Sequence[list[bytes]], model: VisionLanguageModel) -> list[Prompt]:
        decoded = [[Image.open(io.BytesIO(jpeg), formats=["JPEG"]) for jpeg in own] for own in pictures]
        return [Prompt(list(own), model.question.text(len(own), speech="")) for own in decoded]

    def _logits(self, rows: Rows) -> Tensor:
        """Those of the answers alone, since the vocabulary is large: (rows, tokens, vocabulary)."""
        model, length = self._adapted.model, rows.answers.shape[1]
        inputs = self._adapted.inputs(self._prompts(rows.pictures, self._adapted))
        if model.config.is_encoder_decoder:
            return model(**inputs, labels=rows.answers).logits
        if "input_ids" not in inputs:  # a pure captioner has no prompt
            first = torch.full_like(rows.answers[:, :1], model.config.get_text_config().bos_token_id)
            inputs |= {"input_ids": first, "attention_mask": torch.ones_like(first)}
        # The padding follows the answers, so no token that counts attends to it.
        written = rows.answers[:, :-1].masked_fill(rows.answers[:, :-1] == _IGNORED, self._end)
        following = {"input_ids": written, "attention_mask": torch.ones_like(written)}
        following |= {name: torch.zeros_like(written) for name in inputs if name.endswith("token_type_ids")}
        inputs |= {name: torch.cat([inputs[name], more], dim=1) for name, more in following.items()}
        options = {"logits_to_keep": length, "use_cache": False}
        accepted = inspect.signature(model.forward).parameters
        return model(**inputs, **{k: v for k, v in options.items() if k in accepted}).logits[:, -length:]

    def _answer_frame(self) -> tuple[str, int]:
        """What the chat template puts before an answer, such as a space, and the token that ends one."""
        processor, ends = self._adapted.processor, self._adapted.ends
        if not processor.chat_template:
            own = getattr(self._adapted.model.config.get_text_config(), "sep_token_id", None)
            return "", ends[0] if own is None else own
        turns = [
            {"role": role, "content": [{"type": "text", "text": text}]}
            for role, text in (("user", "QUESTION"), ("assistant", "ANSWER"))
        ]
        asked = processor.apply_chat_template(turns[:1], add_generation_prompt=True)
        before, _, after = processor.apply_chat_template(turns).partition("ANSWER")
        closing = processor.tokenizer.encode(after, add_special_tokens=False)
        space = " " * (before == f"{asked} ")
        return space, next((token for token in closing if token in ends), ends[0])


def _upper_linear_layers(model: Any, share: float) -> list[str]:
    """The linear layers in the top of the language model. The backward pass need not go any lower."""
    stacks = (each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList))
    encoder = set(model.get_encoder("image").modules()) if model.get_encoder("image") is not model else ()
    blocks = next((stack for stack in stacks if stack not in encoder), nn.ModuleList())
    upper = set(blocks[-math.ceil(share * len(blocks)) :].modules())
    names = [name for name, each in model.named_modules() if each in upper and isinstance(each, nn.Linear)]
    if not names:
        raise ValueError("its language model has no stack of linear layers")
    return names
