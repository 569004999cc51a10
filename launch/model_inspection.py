"""What a model folder holds."""

from pathlib import Path
from typing import Any

from torch import nn

from eventcap.models.folder import ConceptConfig, load_any_model, load_concept_model, read_any_config
from eventcap.models.model import ConceptModel, Model, Network, WeakModel


def describe_model(folder: Path) -> dict[str, Any]:
    config = read_any_config(folder)
    model: Model | WeakModel | ConceptModel
    if isinstance(config, ConceptConfig):
        model = load_concept_model(folder)
        facts = _describe_concepts(model)
    else:
        model = load_any_model(folder)
        networks = _describe_networks(model)
        facts = {"preset": model.preset, "training_duration": model.training_duration, "networks": networks}
    return {
        "kind": "model",
        "format_version": config.format_version,
        "method": config.method,
        "feature_space": model.feature_space.name,
        "feature_width": model.feature_space.width,
        **facts,
    }


def _describe_networks(model: Model | WeakModel) -> dict[str, Any]:
    if isinstance(model, Model):
        return {role: _describe_network(network) for role, network in model.networks.items()}
    facts = {
        "parameters": _parameters(model.module),
        "vocabulary": len(model.vocabulary),
        "concepts": len(model.concepts),
        "settings": model.module.settings.model_dump(),
    }
    return {"ecsl": facts}


def _describe_network(network: Network) -> dict[str, Any]:
    return {
        "parameters": _parameters(network.module),
        "vocabulary": len(network.vocabulary),
        "feature_spaces": [{"name": space.name, "width": space.width} for space in network.feature_spaces],
        "settings": network.module.settings.model_dump(),
        "concept_model": _describe_concepts(network.concepts) if network.concepts else None,
    }


def _describe_concepts(model: ConceptModel) -> dict[str, Any]:
    return {
        "parameters": _parameters(model.module),
        "concepts": len(model.concepts),
        "settings": model.module.settings.model_dump(),
    }


def _parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
