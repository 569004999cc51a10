"""What is said in a video, and when: its sound, transcribed by Whisper (Radford et al. 2022)."""

import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError
from eventcap.core.precision import choose_dtype
from eventcap.core.types import InferencePrecision, Prediction
from eventcap.models.hub import (
    DEFAULT_TRANSCRIBER,
    LOCAL_AND_SAFE,
    explained,
    find_pretrained,
    load_weights,
    quiet,
)
from eventcap.video.sound import SAMPLE_RATE, SILENCE, Sound, loud_part, quietest, read_sound

_WINDOW = 30 * SAMPLE_RATE  # Whisper reads this many samples at a time
_SECONDS_PER_TIMESTAMP = 0.02
_MAX_TOKENS = 224
_REACH = 1.0  # seconds by which a phrase may reach beyond the sound that its words attend to
_FEWEST_LETTERS, _MOST_LETTERS = 6, 25  # the slowest and the fastest speech, in letters a second
# If the likeliest language's probability lies between these, Whisper tries a few, and its confidence chooses.
# Below them the sound is often music, where the surest text would be an invented one.
_GUESS, _SURE = 0.5, 0.9
_TRIED_LANGUAGES = 3
_LEAST_LANGUAGE = 0.03  # a less probable language is not tried
_TEXT_WEIGHT = 10  # of the tokens' mean log-probability, against the language's own
# Whisper takes many a flat or synthetic voice for Latin, or a German one for Yiddish. Both are seldom spoken.
_LANGUAGE_WEIGHTS = {"la": 0.01, "yi": 0.05}
# Whisper invents text where nobody speaks. These are its paper's three signs of that.
_MAX_NO_SPEECH = 0.6
_MIN_LOG_PROBABILITY = -1.5  # the paper's -1 is for a whole window, and would drop unclear phrases
_MAX_COMPRESSION = 2.4
_NOT_SPEECH = re.compile(r"\[.*?(\]|$)|\(.*?(\)|$)|\*.*?\*|[♪♫]")  # such as [Music] or (applause)
_OTHER_CODES = {"nb": "no", "jv": "jw", "fil": "tl", "iw": "he"}  # of BCP 47, where Whisper's differ


class _Token(NamedTuple):
    id: int
    log_probability: float
    time: float = 0.0  # in the window, of the sound that the decoder attended to


Tokens = list[_Token]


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
            self._model = load_weights(transformers.AutoModelForSpeechSeq2Seq, self.folder, dtype=dtype)
            self._model.to(device)
            # The vocabulary ends in the special tokens <|nospeech|>, <|notimestamps|> and the timestamps.
            no_timestamps = self._model.generation_config.no_timestamps_token_id
            self._no_speech, self._first_timestamp = no_timestamps - 1, no_timestamps + 1
        settings = self._model.generation_config
        ids = settings.lang_to_id if getattr(settings, "is_multilingual", False) else {}
        self._languages = {token.strip("<|>"): number for token, number in ids.items()}
        # A language's token in the middle of the text would end it.
        settings.suppress_tokens = [*(settings.suppress_tokens or ()), *ids.values()]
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
            found, done = self._transcribe(window[:end], votes)
            offset = position / SAMPLE_RATE
            phrases += [
                replace(each, start=round(offset + each.start, 3), end=round(offset + each.end, 3))
                for each in found
            ]
            window, position = window[done:], position + done

    def _transcribe(self, sound: Sound, votes: Tensor) -> tuple[list[Prediction], int]:
        """The phrases of one window, and the sample at which the next window should start."""
        tokens = [] if np.abs(sound).max() <= SILENCE else self._decode(sound, votes)
        found = self._phrases(tokens, len(sound) / SAMPLE_RATE)
        if found and len(tokens) == _MAX_TOKENS:  # the last phrase is unfinished, or repeats without end
            # A shorter window is tried. Music often sets off a repetition, which gets only one more try.
            shortest = 2 * _WINDOW // 3 if _is_repetitive(found.pop()) else _WINDOW // 6
            if not found and len(sound) > shortest:
                return self._transcribe(sound[: quietest(sound, len(sound) // 3, 2 * len(sound) // 3)], votes)
        if not (found := [phrase for phrase in _without_echoes(found) if _is_speech(phrase, sound)]):
            return [], len(sound)
        # Whisper often stops before the sound does, so the next window starts after its last phrase.
        end = round(found[-1].end * SAMPLE_RATE)
        done = quietest(sound, max(end - SAMPLE_RATE // 4, SAMPLE_RATE // 2), end + SAMPLE_RATE // 2)
        first, last = loud_part(sound, max(done, end) / SAMPLE_RATE, len(sound) / SAMPLE_RATE)
        return [_trimmed(phrase, sound) for phrase in found], done if last - first > 0.3 else len(sound)

    @torch.inference_mode()
    def _decode(self, sound: Sound, votes: Tensor) -> Tokens:
        """Whisper's tokens, or none if it detects no speech. Adds the window's share to `votes`."""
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
        chances *= torch.tensor([_LANGUAGE_WEIGHTS.get(code, 1.0) for code in self._languages])
        votes += (chances := chances / chances.sum())
        if chances.max() < _SURE:
            chances = votes / votes.sum()
        likeliest = sorted(zip(chances.tolist(), self._languages, strict=True), reverse=True)
        if not _GUESS <= likeliest[0][0] < _SURE or likeliest[1][0] < _LEAST_LANGUAGE:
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
        times = self._times(encoded, output.sequences)[-len(tokens) :]
        return [
            _Token(token, float(scores[0].float().log_softmax(-1)[token]), time)
            for token, scores, time in zip(tokens, output.scores, times, strict=True)
        ]

    def _times(self, encoded: Any, sequence: Tensor) -> list[float]:
        """When each token after the first is spoken, by the attention heads that follow the sound, or NaN."""
        model = self._model
        if not (heads := getattr(model.generation_config, "alignment_heads", None)):
            return [math.nan] * sequence.shape[1]
        model.set_attn_implementation("eager")  # the fused one gives no weights
        attentions = model.get_decoder()(
            sequence[:, :-1], encoder_hidden_states=encoded[0], output_attentions=True, use_cache=False
        ).cross_attentions
        model.set_attn_implementation("sdpa")
        weights = torch.stack([attentions[layer][0, head] for layer, head in heads]).mean(dim=0)
        return (weights.argmax(dim=-1) * _SECONDS_PER_TIMESTAMP).tolist()

    def _phrases(self, tokens: Tokens, seconds: float) -> list[Prediction]:
        """Each run of words between two timestamps. A run that no timestamp closes lasts to the end."""
        phrases, start, words = [], 0.0, Tokens()
        closing = self._first_timestamp + round(seconds / _SECONDS_PER_TIMESTAMP)
        for token in [*tokens, _Token(closing, 0.0)]:
            if token.id < self._model.config.eos_token_id:
                words.append(token)
            elif token.id >= self._first_timestamp:
                time = min((token.id - self._first_timestamp) * _SECONDS_PER_TIMESTAMP, seconds)
                if words and time > start:
                    phrases.append(self._phrase(words, start, time))
                start, words = time, []
        return phrases

    def _phrase(self, words: Tokens, start: float, end: float) -> Prediction:
        decode = partial(self._processor.tokenizer.decode, clean_up_tokenization_spaces=False)
        text = _NOT_SPEECH.sub(" ", decode([word.id for word in words]))
        # Whisper's timestamps stretch a phrase over the music around it, so attention narrows them. The
        # first token attends to where the timestamp points, and punctuation to anywhere, so neither counts.
        times = [word.time for word in words[1:] if not re.fullmatch(r"[^\w\ufffd]+", decode([word.id]))]
        if times and start < max(times) and min(times) < end:
            start, end = max(start, min(times) - _REACH), min(end, max(times) + _REACH)
        confidence = float(np.exp(np.mean([word.log_probability for word in words])))
        return Prediction(start, end, " ".join(text.split()), confidence)


def _plausibility(language_chance: float, tokens: Tokens) -> float:
    """Score a transcript in one language. Text that repeats without end is very sure, but scores low."""
    sureness = np.mean([token.log_probability for token in tokens])
    is_endless = len(tokens) == _MAX_TOKENS
    return np.log(language_chance) + _TEXT_WEIGHT * (_MIN_LOG_PROBABILITY if is_endless else sureness)


def _trimmed(phrase: Prediction, sound: Sound) -> Prediction:
    """The phrase without the quiet around it, unless that leaves too little time to speak it."""
    start, end = loud_part(sound, phrase.start, phrase.end)
    has_time = (end - start) * _MOST_LETTERS >= len(phrase.sentence)
    return replace(phrase, start=start, end=end) if has_time else phrase


def _without_echoes(phrases: list[Prediction]) -> Iterator[Prediction]:
    """Over music, Whisper may write one scrap again and again, far more slowly than anyone speaks."""
    for sentence, group in groupby(phrases, lambda phrase: phrase.sentence):
        run = list(group)
        if len(run) < 3 or len(sentence) * len(run) > _FEWEST_LETTERS * (run[-1].end - run[0].start):
            yield from run


def _is_speech(phrase: Prediction, sound: Sound) -> bool:
    first, last = loud_part(sound, phrase.start, phrase.end)
    # People repeat themselves too, as in a drill, but no faster than they can speak.
    is_loop = _is_repetitive(phrase) and len(phrase.sentence) > _MOST_LETTERS * (phrase.end - phrase.start)
    is_sure = phrase.confidence >= math.exp(_MIN_LOG_PROBABILITY)
    return any(map(str.isalnum, phrase.sentence)) and first < last and is_sure and not is_loop


def _is_repetitive(phrase: Prediction) -> bool:
    text = phrase.sentence.encode()
    return len(text) > _MAX_COMPRESSION * len(zlib.compress(text))
