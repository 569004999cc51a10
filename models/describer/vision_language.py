"""An image-text-to-text model of transformers, which says in one short sentence what pictures show."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image

from eventcap.core.errors import EventcapError
from eventcap.models.describer.sentences import to_caption
from eventcap.models.hub import LOCAL_AND_SAFE, explained, load_weights

# These were chosen on other MSR-VTT clips than those that docs/results.md scores.
QUESTION = "Provide a one-sentence caption for the provided image."
ANSWER_START = "A"  # without it, small models begin with "The image shows"
MAX_TOKENS = 18
MAX_SPOKEN_WORDS = 60


class VisionLanguageModel:
    def __init__(self, folder: Path, name: str, device: torch.device | str, dtype: torch.dtype) -> None:
        self._name = name
        self._processor = load_processor(folder, name)
        with _explained(name):
            self._model = load_weights(transformers.AutoModelForImageTextToText, folder, dtype=dtype)
            self._model.to(device)
        tokenizer = self._processor.tokenizer
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
        ends = self._model.generation_config.eos_token_id
        stops = [
            *(ends if isinstance(ends, list) else [ends]),
            tokenizer.eos_token_id,
            tokenizer.sep_token_id,
        ]
        stops.append(tokenizer.get_vocab().get("."))  # a second sentence would only cost time
        self._stop_tokens = [token for token in dict.fromkeys(stops) if token is not None]

    def describe(
        self, pictures: Sequence[Image], speech: Sequence[str], beam_size: int = 1
    ) -> list[tuple[str, float]]:
        """A sentence for each picture, and the geometric mean of its tokens' probabilities.

        `speech` holds the words that are spoken with each picture, or empty text.
        """
        if any(speech) and not self._processor.chat_template:
            raise EventcapError(f"{self._name} takes no prompt, so it cannot use --speech. Leave that out.")
        with _explained(self._name), torch.inference_mode():
            tokens, log_probabilities = self._generate(self._inputs(pictures, speech), beam_size)
        tokenizer = self._processor.tokenizer
        start = (
            tokenizer.encode(ANSWER_START, add_special_tokens=False) if self._processor.chat_template else []
        )
        answers = []
        for row, scores in zip(tokens.tolist(), log_probabilities, strict=True):
            length = next((n for n, token in enumerate(row) if token in self._stop_tokens), len(row))
            # Decoded together, the start and the rest get a space only if the model wrote one ("A" + "n").
            text = tokenizer.decode(start + row[:length], skip_special_tokens=True)
            sentence = to_caption(text)
            answers.append((sentence, float(scores[: length + 1].mean().exp())))
        return answers

    def _inputs(self, pictures: Sequence[Image], speech: Sequence[str]) -> Any:
        if not self._processor.chat_template:  # a pure captioner, such as BLIP or GIT
            return self._processor(images=list(pictures), return_tensors="pt")
        prompts = [self._prompt(words) for words in speech]
        first_token = self._processor.tokenizer.bos_token
        return self._processor(
            images=[[picture] for picture in pictures],
            text=prompts,
            padding=True,
            add_special_tokens=not (first_token and prompts[0].startswith(first_token)),
            return_tensors="pt",
        )

    def _prompt(self, speech: str) -> str:
        # Without brackets, nothing that is said can be read as one of the model's control tokens.
        words = " ".join(re.sub(r'[<>\[\]"]', " ", speech).split()[:MAX_SPOKEN_WORDS])
        question = f'Someone in this video says: "{words}"\n{QUESTION}' if words else QUESTION
        messages = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": ANSWER_START}]},
        ]
        return str(self._processor.apply_chat_template(messages, continue_final_message=True))

    def _generate(self, inputs: Any, beam_size: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The new tokens and their log-probabilities, each of the shape (pictures, tokens)."""
        stops = {"eos_token_id": self._stop_tokens, "pad_token_id": self._processor.tokenizer.pad_token_id}
        output = self._model.generate(
            **inputs.to(self._model.device, self._model.dtype),
            max_new_tokens=MAX_TOKENS,
            do_sample=False,
            num_beams=beam_size,
            **stops if self._processor.chat_template else {},  # BLIP sets these itself
            begin_suppress_tokens=self._stop_tokens,  # no answer may be empty
            output_scores=True,
            return_dict_in_generate=True,
        )
        beams = getattr(output, "beam_indices", None)
        scores = self._model.compute_transition_scores(output.sequences, output.scores, beams, True)
        return output.sequences[:, -scores.shape[1] :], scores.float()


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
