"""The captioner: a language model with its tokenizer and settings. How it is fetched, stored and decoded."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from eventcap.core.errors import name_some
from eventcap.core.settings import Settings
from eventcap.core.tensors import write_tensors
from eventcap.core.types import FeatureSpace
from eventcap.datasets.features.spaces import find_space
from eventcap.datasets.frames import Features, Seconds
from eventcap.datasets.speech.features import without_speech
from eventcap.datasets.speech.phrases import Speech
from eventcap.models.decoding.beam import describe
from eventcap.models.decoding.sequences import Description, Request, Words
from eventcap.models.decoding.settings import DecodingSettings
from eventcap.models.hub import LOCAL_AND_SAFE, explained, find_pretrained, load_weights, quiet
from eventcap.models.language.network import Encoded, FrameProjection, LanguageNetwork
from eventcap.models.language.rows import Row, Rows, event_frames, event_prompt
from eventcap.models.language.settings import LanguageSettings
from eventcap.models.language.tokenizer import Subwords
from eventcap.training.task import StateOf

_PRETRAINED = "pretrained."  # begins the stored names of the transformers model's weights
_SEQUENCES = 64  # the most sequences that are decoded at a time, which bounds the size of the KV cache


class CaptionerConfig(Settings):
    name: str
    settings: LanguageSettings
    frame_spaces: list[FeatureSpace]
    uses_speech: bool
    transformers: dict[str, Any]  # the pretrained model's own config.json


@dataclass(frozen=True)
class LanguageCaptioner:
    name: str  # of the pretrained model, without its owner or folder
    network: LanguageNetwork
    tokenizer: Subwords
    settings: LanguageSettings
    frame_spaces: tuple[FeatureSpace, ...] = ()  # one for each of the network's projections
    uses_speech: bool = False

    def projection_for(self, space: FeatureSpace) -> int | None:
        """The number of the projection that reads these features, or None if their frames are not read."""
        known = find_space(without_speech(space), self.frame_spaces, any_name=True)
        return None if known is None else self.frame_spaces.index(known)

    def row(self, features: Features | None, speech: Speech, span: Seconds, duration: float) -> Row:
        """The input for one event. `features` are the whole video's, without the columns of its speech."""
        frames = None if features is None else event_frames(features, span, duration, self.settings.frames)
        return Row(
            frames, event_prompt(speech if self.uses_speech else (), span, self.tokenizer, self.settings)
        )

    @torch.no_grad()
    def describe(self, rows: Sequence[Row], projection: int, settings: DecodingSettings) -> list[Description]:
        """A caption for each row. Rows of similar length are decoded together."""
        if not (settings.samples or settings.beam_size):
            settings = settings.model_copy(update={"beam_size": self.settings.beam_size})
        order = sorted(range(len(rows)), key=lambda number: len(rows[number].prompt))
        size = max(1, _SEQUENCES // (settings.samples or settings.beam_size or 1))
        found: dict[int, Description] = {}
        for first in range(0, len(order), size):
            chosen = order[first : first + size]
            stacked = Rows.stack([rows[number] for number in chosen], projection).to(self.network.device)
            decoder = _Decoder(
                self.network, self.tokenizer, self.settings.max_tokens, self.network.encode(stacked)
            )
            requests = [Request(row, 0, (0, 0)) for row in range(len(chosen))]
            found |= dict(zip(chosen, describe(decoder, requests, settings), strict=True))
        return [found[number] for number in range(len(rows))]

    @classmethod
    def pretrained(cls, source: str, settings: LanguageSettings) -> Self:
        """A model from the hub or a folder, which reads neither frames nor speech yet."""
        folder, config, tokenizer = _find(source)
        with _explained(source):
            model = _build(config, settings, folder)
        return cls(Path(source).name, LanguageNetwork(model, ()), tokenizer, settings)

    def write(self, stem: Path, state_of: StateOf) -> CaptionerConfig:
        # Tied weights are stored once, and transformers ties them again on loading.
        names = dict(self.network.named_parameters(remove_duplicate=False)).keys()
        tied = names - dict(self.network.named_parameters()).keys()
        weights = {
            name: w.cpu().contiguous() for name, w in state_of(self.network).items() if name not in tied
        }
        write_tensors(Path(f"{stem}.safetensors"), weights)
        self.tokenizer.save(stem)
        return CaptionerConfig(
            name=self.name,
            settings=self.settings,
            frame_spaces=list(self.frame_spaces),
            uses_speech=self.uses_speech,
            transformers=_public(self.network.pretrained.config.to_dict()),
        )

    @classmethod
    def read(cls, stem: Path, stored: CaptionerConfig) -> Self:
        import transformers  # takes seconds

        file = Path(f"{stem}.safetensors")
        with explained(f"Cannot load {file}", "Copy the model again."):
            weights = safetensors.torch.load(file.read_bytes())
            own = {n.removeprefix(_PRETRAINED): w for n, w in weights.items() if n.startswith(_PRETRAINED)}
            config = transformers.AutoConfig.for_model(**_public(stored.transformers))
            model = _build(config, stored.settings, None, state_dict=own)
            width = model.get_input_embeddings().embedding_dim
            network = LanguageNetwork(model, [FrameProjection(s.width, width) for s in stored.frame_spaces])
            if unused := network.load_state_dict(weights, strict=False).unexpected_keys:
                raise ValueError(f"the network has no place for {name_some(unused, 2)}")
        tokenizer = Subwords.load(stem, config.eos_token_id, config.vocab_size)
        return cls(
            stored.name,
            network.eval(),
            tokenizer,
            stored.settings,
            tuple(stored.frame_spaces),
            stored.uses_speech,
        )

    def rebuilt(self, settings: LanguageSettings) -> Any:
        """The transformers model with the same weights, built again so that it takes the new dropout."""
        model = self.network.pretrained
        with quiet():
            return _build(model.config, settings, None, state_dict=model.state_dict())


def pretrained_tokenizer(source: str) -> Subwords:
    return _find(source)[2]


def _find(source: str) -> tuple[Path, Any, Subwords]:
    """A pretrained model's folder, config and tokenizer. Its weights are not loaded."""
    import transformers  # takes seconds

    def load_settings(folder: Path) -> tuple[Path, Any, Subwords]:
        with _explained(source):
            config = transformers.AutoConfig.from_pretrained(folder, **LOCAL_AND_SAFE)
            _architecture(config)
            words = transformers.AutoTokenizer.from_pretrained(folder, **LOCAL_AND_SAFE)
            tokenizer = Subwords(words.backend_tokenizer.to_str(), config.eos_token_id, config.vocab_size)
            if len(tokenizer) > config.vocab_size or not any(map(tokenizer.can_write, ("a", "the"))):
                raise ValueError("its tokenizer is missing, or is another model's")
        return folder, config, tokenizer

    return load_settings(find_pretrained(source, "--language-model", load_settings).folder)


def _explained(source: str) -> AbstractContextManager[None]:
    remedy = "Choose a sequence-to-sequence model, such as google/flan-t5-small."
    return explained(f"Cannot use --language-model {source}", remedy)


def _architecture(config: Any) -> Any:
    from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING as architectures

    if type(config) not in architectures:
        raise ValueError(f"it is a '{config.model_type}', which has no encoder and decoder of text")
    return architectures[type(config)]


def _build(config: Any, settings: LanguageSettings, folder: Path | None, **options: Any) -> Any:
    """A transformers model in float32, with the weights of a folder or of the option `state_dict`."""
    for name in config.to_dict():
        if name in ("dropout", "dropout_rate", "attention_dropout", "activation_dropout"):
            setattr(config, name, settings.dropout)
        elif name.endswith("layerdrop"):  # ZeRO 3 needs every rank to run every layer
            setattr(config, name, 0.0)
    if getattr(config, "dense_act_fn", None) == "gelu_new":  # the same function as one fused operation
        config.dense_act_fn = "gelu_pytorch_tanh"
    return load_weights(_architecture(config), folder, config=config, dtype=torch.float32, **options)


def _public(config: dict[str, Any]) -> dict[str, Any]:
    """A transformers config without the path that it came from, or an attention kernel to download."""
    return {key: value for key, value in config.items() if not key.startswith(("_", "attn_implementation"))}


@dataclass(frozen=True)
class _Decoder:
    """The `Decoder` that beam search and sampling ask for each next token."""

    network: LanguageNetwork
    tokenizer: Subwords
    max_words: int
    encoded: Encoded

    def next_logits(
        self, requests: Sequence[Request], prefixes: Sequence[Words], cache: Any
    ) -> tuple[Tensor, Any]:
        rows = [request.row for request in requests]
        newest = torch.tensor([words[-1] if words else self.network.start for words in prefixes])
        encoded = Encoded(self.encoded.states[rows], self.encoded.attention_mask[rows])
        return self.network.next_logits(encoded, newest.to(self.network.device), cache)

    def reorder_cache(self, cache: Any, parents: Tensor) -> Any:
        cache.reorder_cache(parents)
        return cache
