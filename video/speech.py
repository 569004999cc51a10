"""What is said in a video, and when: its sound, transcribed by Whisper (Radford et al. 2022)."""

import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from eventcap.core.console import warn
from eventcap.core.distributed.world import default_device
from eventcap.core.errors import EventcapError
from eventcap.core.types import Prediction
from eventcap.models.decoding.precision import choose_dtype
from eventcap.models.decoding.settings import InferencePrecision
from eventcap.models.hub import (
    DEFAULT_TRANSCRIBER,
    LOCAL_AND_SAFE,
    find_pretrained,
    first_line,
    load_weights,
    quiet,
    weights_checksum,
)
from eventcap.video.io import opened

SAMPLE_RATE = 16_000

Sound = NDArray[np.float32]  # mono samples at SAMPLE_RATE

_WINDOW = 30 * SAMPLE_RATE  # Whisper hears this many samples at a time
_SECONDS_PER_TIMESTAMP = 0.02
_MAX_TOKENS = 224
_GAP = 0.2  # a longer gap in a sound track, in seconds, is filled with silence
_JUMP = 3600  # sound that is stamped this many seconds late has a damaged timestamp
_SILENCE = 1e-3  # the largest amplitude that counts as silence, 60 dB below full scale
# Whisper invents text where nobody speaks. These are its paper's three signs of that, and any one is enough.
_MAX_NO_SPEECH = 0.6
_MIN_LOG_PROBABILITY = -1.5  # the paper's -1 is for a whole window, and would drop unclear phrases
_MAX_COMPRESSION = 2.4
_NOT_SPEECH = re.compile(r"\[.*?(\]|$)|\(.*?(\)|$)|\*.*?\*|[♪♫]")  # such as [Music] or (applause)
_OTHER_CODES = {"nb": "no", "jv": "jw", "fil": "tl", "iw": "he"}  # of BCP 47, where Whisper's differ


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
        self.folder = find_pretrained(source, "--transcriber")
        try:
            with quiet():
                config = transformers.AutoConfig.from_pretrained(self.folder, **LOCAL_AND_SAFE)
                if config.model_type != "whisper":
                    raise ValueError(f"it is a '{config.model_type}'")
                self._processor = transformers.WhisperProcessor.from_pretrained(self.folder, **LOCAL_AND_SAFE)
                self._model = load_weights(
                    transformers.AutoModelForSpeechSeq2Seq,
                    self.folder,
                    device,
                    choose_dtype(precision, device),
                )
                # The vocabulary ends in the special tokens <|nospeech|>, <|notimestamps|> and the timestamps.
                no_timestamps = self._model.generation_config.no_timestamps_token_id
                self._no_speech, self._first_timestamp = no_timestamps - 1, no_timestamps + 1
        except Exception as error:  # a damaged folder can raise almost anything
            raise EventcapError(
                f"Cannot transcribe with {source}: {first_line(error)}. Give --transcriber a Whisper model."
            ) from None
        self.name, self.checksum = source, weights_checksum(self.folder)[:16]

    def __call__(self, path: Path) -> list[Prediction]:
        """The phrases that are spoken, in order. A video without sound has none.

        Only one window of sound is in memory at a time.
        """
        phrases: list[Prediction] = []
        pieces, window, position = read_sound(path), np.zeros(0, np.float32), 0
        while True:
            gathered, size = [window], len(window)
            while size <= _WINDOW and (piece := next(pieces, None)) is not None:
                gathered.append(piece)
                size += len(piece)
            if not size:
                return phrases
            window = np.concatenate(gathered)
            found, heard = self._transcribe(window[:_WINDOW], is_last=size <= _WINDOW)
            offset = position / SAMPLE_RATE
            phrases += [
                Prediction(offset + each.start, offset + each.end, each.sentence, each.confidence)
                for each in found
            ]
            window, position = window[heard:], position + heard

    def _transcribe(self, sound: Sound, is_last: bool) -> tuple[list[Prediction], int]:
        """The phrases of one window, and the sample at which the next window should start."""
        seconds = len(sound) / SAMPLE_RATE
        found = [] if np.abs(sound).max() <= _SILENCE else self._phrases(self._decode(sound), seconds)
        heard = len(sound)
        # The window's end may have cut the last phrase, so the next window starts with that phrase.
        if found and not is_last and found[-1].end > seconds - 1 and found[-1].start > 1:
            heard = round(found.pop().start * SAMPLE_RATE)
        return [phrase for phrase in found if _is_speech(phrase, sound)], heard

    @torch.inference_mode()
    def _decode(self, sound: Sound) -> list[tuple[int, float]]:
        """Whisper's tokens with their log-probabilities, or none if it hears no speech."""
        model = self._model
        spectrum = self._processor.feature_extractor(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        encoded = model.get_encoder()(spectrum.input_features.to(model.device, model.dtype))
        start = torch.tensor([[model.config.decoder_start_token_id]], device=model.device)
        first = model(encoder_outputs=encoded, decoder_input_ids=start).logits[0, 0].float().softmax(-1)
        if first[self._no_speech] > _MAX_NO_SPEECH:
            return []
        multilingual = getattr(model.generation_config, "is_multilingual", False)
        with quiet():
            output = model.generate(
                encoder_outputs=encoded,
                return_timestamps=True,
                force_unique_generate_call=True,
                max_new_tokens=_MAX_TOKENS,
                return_dict_in_generate=True,
                output_scores=True,
                **{"task": "transcribe", "language": self.language} if multilingual else {},
            )
        tokens = output.sequences[0, -len(output.scores) :].tolist()
        return [
            (token, float(scores[0].float().log_softmax(-1)[token]))
            for token, scores in zip(tokens, output.scores, strict=True)
        ]

    def _phrases(self, tokens: list[tuple[int, float]], seconds: float) -> list[Prediction]:
        """Each run of words between two timestamps. A run that no timestamp closes lasts to the end."""
        phrases, start, words = [], 0.0, list[tuple[int, float]]()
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


def read_sound(path: Path) -> Iterator[Sound]:
    """The first sound track in small pieces. Silence fills its gaps, so that it keeps the video's clock."""
    with opened(path) as (container, _):
        tracks = [track for track in container.streams.audio if track.codec_context is not None]
        origin = (container.start_time or 0) / av.time_base
        resampler, form, position = av.AudioResampler(), None, 0
        for frame in chain.from_iterable(map(_decoded, container.demux(tracks[0]))) if tracks else ():
            due = position / SAMPLE_RATE if frame.time is None else frame.time - origin
            if due - position / SAMPLE_RATE > _JUMP:
                continue
            while (gap := due - position / SAMPLE_RATE) > _GAP:
                silence = np.zeros(round(min(gap, 1) * SAMPLE_RATE), np.float32)
                position += len(silence)
                yield silence
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)  # a track may change its format
            for piece in resampler.resample(frame):
                position += piece.samples
                yield piece.to_ndarray()[0]
        if container.streams.audio and not position:
            warn(f"The sound track of {path} cannot be decoded, so the video counts as silent.")


def _decoded(packet: Any) -> list[av.AudioFrame]:
    """A damaged packet costs only its own sound, which `read_sound` replaces with silence."""
    try:
        return list(packet.decode())
    except av.FFmpegError:
        return []


def _is_speech(phrase: Prediction, sound: Sound) -> bool:
    text = phrase.sentence.encode()
    samples = sound[int(phrase.start * SAMPLE_RATE) : int(phrase.end * SAMPLE_RATE)]
    return bool(
        any(map(str.isalnum, phrase.sentence))
        and np.abs(samples).max(initial=0) > _SILENCE
        and phrase.confidence >= np.exp(_MIN_LOG_PROBABILITY)
        and len(text) <= _MAX_COMPRESSION * len(zlib.compress(text))
    )
