"""An image-text-to-text model of transformers, which runs in this process."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers

from eventcap.core.errors import EventcapError
from eventcap.models.describer.backend import Answer, Prompt, Undescribed
from eventcap.models.describer.question import Question
from eventcap.models.describer.steering import Agreement, Brevity, rare_words
from eventcap.models.describer.thumbnails import is_blank, shows_writing
from eventcap.models.hub import LOCAL_AND_SAFE, explained, load_weights

_BATCH_SIZE, _BATCH_PICTURES = 8, 12  # the most events that are described together, and their most pictures
# One picture of a long event often misleads. Each costs over two CPU seconds, so shorter events get no more.
_LONG_EVENT = 60  # seconds
# The default question's answer is begun for the model. By itself, a small one begins with "The image shows",
# takes a slide about bees for a photo of a bee, and sees a person in a blank picture.
_START, _READING_START, _BLANK_START = "A", "A screen with the text", "A blank"
# The confidence is about 0.7 where the model reads a text, and 0.2 where it invents one.
_LEAST_LEGIBLE = 0.45
_MOST_TOKENS = 200


class VisionLanguageModel:
    most_pictures = 3  # of one event
    shares_context = True  # among the prompts of one call, which are of one video
    longest_side = 512  # some models would spend thousands of tokens on a larger picture

    def __init__(
        self,
        folder: Path,
        name: str,
        question: Question,
        device: torch.device | str,
        dtype: torch.dtype,
        beam_size: int,
    ) -> None:
        self._name, self.question, self._beam_size = name, question, beam_size
        self.processor = load_processor(folder, name)
        with _explained(name):
            self.model = load_weights(transformers.AutoModelForImageTextToText, folder, dtype=dtype)
            self.model.to(device)
        tokenizer = self.processor.tokenizer
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
        ends = self.model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id, tokenizer.sep_token_id]
        self.ends = [token for token in dict.fromkeys(ends) if token is not None]

    @property
    def _begins_answers(self) -> bool:
        return self.question.is_default and bool(self.processor.chat_template)

    def pictures_for(self, seconds: float) -> int:
        return self.most_pictures if seconds > _LONG_EVENT and self.processor.chat_template else 1

    def asking(self, question: Question) -> Self:
        (other := copy.copy(self)).question = question
        return other

    def inputs(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        """The model's arguments, on its device and padded on the left."""
        return dict(self._processed(prompts).to(self.model.device, self.model.dtype))

    def generate(self, prompts: Iterable[Prompt]) -> list[Answer]:
        answers, remaining, agreement = [], iter(prompts), None
        while batch := list(islice(remaining, _BATCH_SIZE)):
            begun, found = [self._begun(prompt) for prompt in batch], dict[int, Answer]()
            for group in _equally_long(begun):
                if self.shares_context and self._begins_answers:
                    agreement = Agreement(self._rare_words, len(group), earlier=agreement)
                found |= dict(zip(group, self._answers([begun[n] for n in group], agreement), strict=True))
            for number, prompt in enumerate(batch):
                if begun[number].start == _READING_START and found[number].confidence < _LEAST_LEGIBLE:
                    [found[number]] = self._answers([prompt._replace(start=_START)], None)
                answers.append(found[number])
        return answers

    def _begun(self, prompt: Prompt) -> Prompt:
        """The prompt with its answer's first words.

        Writing or a blank picture is shown alone, and without the speech, which the model would claim to see.
        """
        if not self._begins_answers:
            return prompt
        picture, silent = prompt.pictures[len(prompt.pictures) // 2], self.question.text(1, "")
        if all(is_blank(np.asarray(each)) for each in prompt.pictures):
            return Prompt([picture], silent, _BLANK_START)
        if all(map(shows_writing, prompt.pictures)):
            return Prompt([picture], silent, _READING_START)
        return prompt._replace(start=_START)

    @cached_property
    def _rare_words(self) -> torch.Tensor:
        size = self.model.config.get_text_config().vocab_size
        return rare_words(self.processor.tokenizer, size).to(self.model.device)

    def _answers(self, prompts: Sequence[Prompt], agreement: Agreement | None) -> list[Answer]:
        """An answer's confidence is the geometric mean of its tokens' probabilities."""
        brevity = Brevity(self.processor.tokenizer, self.ends, self.question.is_default)
        with _explained(self._name), torch.inference_mode():
            steering = [agreement, brevity] if agreement else [brevity]
            tokens, log_probabilities = self._decode(self.inputs(prompts), steering)
        tokenizer, answers = self.processor.tokenizer, []
        for prompt, row, scores in zip(prompts, tokens.tolist(), log_probabilities, strict=True):
            start = tokenizer.encode(prompt.start, add_special_tokens=False)
            length = next((n for n, token in enumerate(row) if token in self.ends), len(row))
            # Decoded together, the start and the rest get a space only if the model wrote one ("A" + "n").
            text = " ".join(tokenizer.decode(start + row[:length], skip_special_tokens=True).split())
            if fault := self.question.fault(text, is_cut_off=length == len(row)):
                if prompt.start != _READING_START:
                    raise Undescribed(f"{self._name} {fault}.")
                answers.append(Answer(text, 0.0))  # a page that is too long to read out is described instead
                continue
            if self.question.is_default:  # a pure captioner writes neither a capital nor a full stop
                text = text[0].upper() + text[1:] + "." * (text.rstrip('"')[-1] not in ".!?")
            answers.append(Answer(text, float(scores[: length + 1].mean().exp())))
        return answers

    def _processed(self, prompts: Sequence[Prompt]) -> Any:
        if not self.processor.chat_template:  # a pure captioner, such as BLIP or GIT
            if any(prompt.text != Question().text(1, speech="") for prompt in prompts):
                raise EventcapError(
                    f"{self._name} takes no prompt, so it cannot use --prompt, --language or --speech. "
                    "Leave that out, or choose another --describer."
                )
            return self.processor(images=[prompt.pictures[0] for prompt in prompts], return_tensors="pt")
        chats = [self._chat(prompt) for prompt in prompts]
        first_token = self.processor.tokenizer.bos_token
        return self.processor(
            images=[prompt.pictures for prompt in prompts],
            text=chats,
            padding=True,
            add_special_tokens=not (first_token and chats[0].startswith(first_token)),
            return_tensors="pt",
        )

    def _chat(self, prompt: Prompt) -> str:
        content = [*({"type": "image"} for _ in prompt.pictures), {"type": "text", "text": prompt.text}]
        messages = [{"role": "user", "content": content}]
        if not prompt.start:
            return str(self.processor.apply_chat_template(messages, add_generation_prompt=True))
        messages.append({"role": "assistant", "content": [{"type": "text", "text": prompt.start}]})
        return str(self.processor.apply_chat_template(messages, continue_final_message=True))

    def _decode(self, inputs: Any, steering: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """The new tokens and their log-probabilities, each of the shape (prompts, tokens)."""
        stops = {"eos_token_id": self.ends, "pad_token_id": self.processor.tokenizer.pad_token_id}
        output = self.model.generate(
            **inputs,
            max_new_tokens=_MOST_TOKENS,
            do_sample=False,
            num_beams=self._beam_size,
            **stops if self.processor.chat_template else {},  # BLIP sets these itself
            begin_suppress_tokens=self.ends,  # no answer may be empty
            suppress_tokens=sorted({*self.processor.tokenizer.all_special_ids} - {*self.ends}),
            logits_processor=steering,
            output_logits=True,
            return_dict_in_generate=True,
        )
        beams = getattr(output, "beam_indices", None)
        scores = self.model.compute_transition_scores(output.sequences, output.logits, beams, True)
        return output.sequences[:, -scores.shape[1] :], scores.float()


def _equally_long(prompts: Sequence[Prompt]) -> Iterator[list[int]]:
    """The prompts' numbers, in groups with equally many pictures, so that no time goes to padding."""
    for count in sorted({len(prompt.pictures) for prompt in prompts}):
        numbers = (number for number, prompt in enumerate(prompts) if len(prompt.pictures) == count)
        while group := list(islice(numbers, _BATCH_PICTURES // count)):
            yield group


def _explained(name: str) -> AbstractContextManager[None]:
    return explained(f"Cannot describe with {name}", "Choose another --describer.")


def load_processor(folder: Path, name: str) -> Any:
    """The processor of a model that can describe pictures. This needs no weights."""
    with _explained(name):
        config = transformers.AutoConfig.from_pretrained(folder, **LOCAL_AND_SAFE)
        if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise ValueError(f"it is a '{config.model_type}', not an image-text-to-text model")
        return _without_video(folder, config)


def _without_video(folder: Path, config: Any) -> Any:
    """The model's processor for text and pictures, without its part for video, which needs torchvision."""
    # SmolVLM's processor is that of Idefics3 with video added, for which it also wants num2words.
    idefics = config.model_type in ("smolvlm", "idefics3")
    kind = (
        transformers.Idefics3Processor if idefics else transformers.PROCESSOR_MAPPING.get(type(config), None)
    )
    if kind and "video_processor" in kind.get_attributes():
        unchecked: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        return unchecked.from_pretrained(folder, video_processor=_NoVideo(), **LOCAL_AND_SAFE)
    processor = (kind if idefics else transformers.AutoProcessor).from_pretrained(folder, **LOCAL_AND_SAFE)
    if idefics:  # it would enlarge each picture and cut it into 17 tiles, at 17 times the cost
        processor.image_processor.do_image_splitting = False
        processor.image_processor.size = processor.image_processor.max_image_size
    return processor


class _NoVideo(dict[str, Any]):
    """Takes the place of a video processor, which is never called. As a dict, it can be logged as JSON."""

    model_input_names = ()
