"""What is said in a video, and when: its sound, transcribed by Whisper (Radford et al. 2022)."""

import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError
from eventcap.core.types import Prediction
from eventcap.models.decoding.precision import choose_dtype
from eventcap.models.decoding.settings import InferencePrecision
from eventcap.models.hub import (
    DEFAULT_TRANSCRIBER,
    LOCAL_AND_SAFE,
    explained,
    find_pretrained,
    load_weights,
    quiet,
)
from eventcap.video.sound import SAMPLE_RATE, SILENCE, Sound, loud_part, quietest, read_sound

_WINDOW = 30 * SAMPLE_RATE  # Whisper hears this many samples at a time
_SECONDS_PER_TIMESTAMP = 0.02
_MAX_TOKENS = 224
_MOST_LETTERS = 25  # that anyone speaks in a second
# Below this probability of the likeliest language, Whisper tries a few, and its own confidence chooses.
_SURE = 0.9
_TRIED_LANGUAGES = 3
_LEAST_LANGUAGE = 0.03
_TEXT_WEIGHT = 10  # of the tokens' mean log-probability, against the language's own
_LATIN_WEIGHT = 0.01  # Whisper takes many a flat or synthetic voice for Latin, which hardly anyone speaks
# Whisper invents text where nobody speaks. These are its paper's three signs of that.
_MAX_NO_SPEECH = 0.6
_MIN_LOG_PROBABILITY = -1.5  # the paper's -1 is for a whole window, and would drop unclear phrases
_MAX_COMPRESSION = 2.4
_NOT_SPEECH = re.compile(r"\[.*?(\]|$)|\(.*?(\)|$)|\*.*?\*|[♪♫]")  # such as [Music] or (applause)
_OTHER_CODES = {"nb": "no", "jv": "jw", "fil": "tl", "iw": "he"}  # of BCP 47, where Whisper's differ

Tokens = list[tuple[int, float]]  # each with its log-probability


def language_code(language: str) -> str:
    """Whisper's code for a language that is given as "de", "de-DE" or "German"."""
    name = re.split("[-_]", language.strip().lower())[0]
    if (code := (TO_LANGUAGE_CODE | _OTHER_CODES).get(name, name)) not in LANGUAGES:
        raise EventcapError(
            f"--spoken-language {language} is no language that Whisper knows. "
            f"Give its English name, or one of these codes: {' '.join(sorted(LANGUAGES))}."
        )
    return code


class Transcriber:
    """A Whisper model from the hub or a folder. Call it on a video file.

    `language` is the one that is spoken. Without it, the language is detected.
    """

    def __init__(
        self,
        source: str = DEFAULT_TRANSCRIBER,
        precision: InferencePrecision = "auto",
        language: str | None = None,
    ) -> None:
        device = default_device()
        self.language = None if language is None else language_code(language)
        failure, remedy = f"Cannot transcribe with {source}", "Give --transcriber a Whisper model."

        def load_processor(folder: Path) -> Any:
            with explained(failure, remedy):
                config = transformers.AutoConfig.from_pretrained(folder, **LOCAL_AND_SAFE)
                if config.model_type != "whisper":
                    raise ValueError(f"it is a '{config.model_type}'")
                return transformers.WhisperProcessor.from_pretrained(folder, **LOCAL_AND_SAFE)

        found = find_pretrained(source, "--transcriber", load_processor)
        self.folder, self._processor = found.folder, load_processor(found.folder)
        with explained(failure, remedy):
            dtype = choose_dtype(precision, device)
            self._model = load_weights(transformers.AutoModelForSpeechSeq2Seq, self.folder, dtype=dtype).to(
                device
            )
            # The vocabulary ends in the special tokens <|nospeech|>, <|notimestamps|> and the timestamps.
            no_timestamps = self._model.generation_config.no_timestamps_token_id
            self._no_speech, self._first_timestamp = no_timestamps - 1, no_timestamps + 1
        settings = self._model.generation_config
        settings.max_initial_timestamp_index = None  # it would stamp the first words within the first second
        ids = settings.lang_to_id if getattr(settings, "is_multilingual", False) else {}
        self._languages = {token.strip("<|>"): number for token, number in ids.items()}
        if self.language and self.language not in (self._languages or ["en"]):
            raise EventcapError(
                f"{source} does not know {LANGUAGES[self.language].title()}. "
                "Give --transcriber a multilingual Whisper that does."
            )
        self.name, self.checksum = found.record(), found.checksum[:16]

    def __call__(self, path: Path) -> list[Prediction]:
        """The phrases that are spoken, in order. A video without sound has none.

        Only one window of sound is in memory at a time.
        """
        phrases: list[Prediction] = []
        votes = torch.zeros(len(self._languages))  # the languages' probabilities, summed over the windows
        pieces, window, position = read_sound(path), np.zeros(0, np.float32), 0
        while True:
            gathered, size = [window], len(window)
            while size <= _WINDOW and (piece := next(pieces, None)) is not None:
                gathered.append(piece)
                size += len(piece)
            if not size:
                return phrases
            window = np.concatenate(gathered)
            # A window ends in a pause, so that no word is cut in two.
            end = size if size <= _WINDOW else quietest(window, 2 * _WINDOW // 3, _WINDOW)
            found, heard = self._transcribe(window[:end], votes)
            offset = position / SAMPLE_RATE
            phrases += [
                replace(each, start=round(offset + each.start, 3), end=round(offset + each.end, 3))
                for each in found
            ]
            window, position = window[heard:], position + heard

    def _transcribe(self, sound: Sound, votes: Tensor) -> tuple[list[Prediction], int]:
        """The phrases of one window, and the sample at which the next window should start."""
        tokens = [] if np.abs(sound).max() <= SILENCE else self._decode(sound, votes)
        found = self._phrases(tokens, len(sound) / SAMPLE_RATE)
        if found and len(tokens) == _MAX_TOKENS:  # the last phrase is unfinished, or repeats without end
            # A shorter window is tried. Music often sets off a repetition, which gets only one more try.
            shortest = 2 * _WINDOW // 3 if _is_repetitive(found.pop()) else _WINDOW // 6
            if not found and len(sound) > shortest:
                return self._transcribe(sound[: quietest(sound, len(sound) // 3, 2 * len(sound) // 3)], votes)
        if not (found := [phrase for phrase in found if _is_speech(phrase, sound)]):
            return [], len(sound)
        # Whisper often stops before the sound does, so what follows its last phrase is heard again.
        end = round(found[-1].end * SAMPLE_RATE)
        heard = quietest(sound, max(end - SAMPLE_RATE // 2, SAMPLE_RATE // 2), end + SAMPLE_RATE // 2)
        first, last = loud_part(sound, heard / SAMPLE_RATE, len(sound) / SAMPLE_RATE)
        return [_trimmed(phrase, sound) for phrase in found], heard if last - first > 0.3 else len(sound)

    @torch.inference_mode()
    def _decode(self, sound: Sound, votes: Tensor) -> Tokens:
        """Whisper's tokens, or none if it hears no speech. Adds the window's share to `votes`."""
        model = self._model
        spectrum = self._processor.feature_extractor(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        encoded = model.get_encoder()(spectrum.input_features.to(model.device, model.dtype))
        start = torch.tensor([[model.config.decoder_start_token_id]], device=model.device)
        first = model(encoder_outputs=encoded, decoder_input_ids=start).logits[0, 0].float().softmax(-1)
        if first[self._no_speech] > _MAX_NO_SPEECH:
            return []
        if self.language or not self._languages:
            return self._generate(encoded, self.language)
        chances = first[list(self._languages.values())].cpu()
        chances[list(self._languages).index("la")] *= _LATIN_WEIGHT
        votes += (chances := chances / chances.sum())
        if chances.max() < _SURE:
            chances = votes / votes.sum()
        likeliest = sorted(zip(chances.tolist(), self._languages, strict=True), reverse=True)
        if likeliest[0][0] >= _SURE or likeliest[1][0] < _LEAST_LANGUAGE:
            return self._generate(encoded, likeliest[0][1])
        tried = [
            (chance, self._generate(encoded, code))
            for chance, code in likeliest[:_TRIED_LANGUAGES]
            if chance >= _LEAST_LANGUAGE
        ]
        return max(tried, key=lambda each: _plausibility(*each))[1]

    def _generate(self, encoded: Any, language: str | None) -> Tokens:
        with quiet():
            output = self._model.generate(
                encoder_outputs=encoded,
                return_timestamps=True,
                force_unique_generate_call=True,
                max_new_tokens=_MAX_TOKENS,
                return_dict_in_generate=True,
                output_scores=True,
                **{"task": "transcribe", "language": f"<|{language}|>"} if self._languages else {},
            )
        tokens = output.sequences[0, -len(output.scores) :].tolist()
        return [
            (token, float(scores[0].float().log_softmax(-1)[token]))
            for token, scores in zip(tokens, output.scores, strict=True)
        ]

    def _phrases(self, tokens: Tokens, seconds: float) -> list[Prediction]:
        """Each run of words between two timestamps. A run that no timestamp closes lasts to the end."""
        phrases, start, words = [], 0.0, Tokens()
        closing = self._first_timestamp + round(seconds / _SECONDS_PER_TIMESTAMP)
        for token, log_probability in [*tokens, (closing, 0.0)]:
            if token < self._model.config.eos_token_id:
                words.append((token, log_probability))
            elif token >= self._first_timestamp:
                time = min((token - self._first_timestamp) * _SECONDS_PER_TIMESTAMP, seconds)
                if words and time > start:
                    ids, scores = zip(*words, strict=True)
                    text = _NOT_SPEECH.sub(
                        " ", self._processor.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
                    )
                    confidence = float(np.exp(np.mean(scores)))
                    phrases.append(Prediction(start, time, " ".join(text.split()), confidence))
                start, words = time, []
        return phrases


def _plausibility(language_chance: float, tokens: Tokens) -> float:
    if len(tokens) == _MAX_TOKENS:  # a text that repeats itself is very sure of each token
        return np.log(language_chance) + _TEXT_WEIGHT * _MIN_LOG_PROBABILITY
    return np.log(language_chance) + _TEXT_WEIGHT * np.mean([score for _, score in tokens])


def _trimmed(phrase: Prediction, sound: Sound) -> Prediction:
    """Whisper stretches a phrase over the quiet around it. Under loud music, its times are all there is."""
    start, end = loud_part(sound, phrase.start, phrase.end)
    return (
        replace(phrase, start=start, end=end)
        if (end - start) * _MOST_LETTERS >= len(phrase.sentence)
        else phrase
    )


def _is_speech(phrase: Prediction, sound: Sound) -> bool:
    samples = sound[int(phrase.start * SAMPLE_RATE) : int(phrase.end * SAMPLE_RATE)]
    return bool(
        any(map(str.isalnum, phrase.sentence))
        and np.abs(samples).max(initial=0) > SILENCE
        and phrase.confidence >= np.exp(_MIN_LOG_PROBABILITY)
        # People repeat themselves too, as in a drill, but no faster than they can speak.
        and not (
            _is_repetitive(phrase) and len(phrase.sentence) > _MOST_LETTERS * (phrase.end - phrase.start)
        )
    )


def _is_repetitive(phrase: Prediction) -> bool:
    text = phrase.sentence.encode()
    return len(text) > _MAX_COMPRESSION * len(zlib.compress(text))
