"""How close gpu_check.py requires a device's bf16 results to be to the CPU's float32 ones."""

import math
from typing import Any

Losses = dict[str, float]  # by names such as "step 3 loss_captioning"
Events = dict[str, list[dict[str, Any]]]  # by video: each event's start, end, sentence and confidence
Result = dict[str, Any]

TOLERANCES = {
    # Each loss of each step may differ by this share of the CPU's, plus the absolute amount.
    "loss_relative": 0.02,
    "loss_absolute": 0.01,
    # EC-SL trains on each sentence's likeliest span, and rounding can tip that choice. This moves all its
    # losses a little, and its localisation loss most, since the span is that loss's target.
    "ecsl_loss_relative": 0.06,
    "ecsl_localisation_relative": 0.25,
    # Rounding can tip a near tie between two words or frames, so only this share of the events must agree.
    "agreeing_events": 0.7,
    # Two events agree if they have the same sentence, this tIoU, and confidences within this share.
    "event_tiou": 0.9,
    "event_confidence_relative": 0.1,
}


def compare_losses(found: Losses, expected: Losses, trainer: str) -> Result:
    both = {"losses": found, "cpu_losses": expected}
    if not expected or found.keys() != expected.keys():
        return _result(False, "The two runs did not log the same steps and losses.") | both
    if found == expected:
        return (
            _result(False, "The losses equal those in float32 to the last bit, so bf16 was not used.") | both
        )

    def share_of_tolerance(name: str) -> float:
        allowed = _relative_tolerance(trainer, name) * abs(expected[name]) + TOLERANCES["loss_absolute"]
        share = abs(found[name] - expected[name]) / allowed
        return math.inf if math.isnan(share) else share

    worst = max(expected, key=share_of_tolerance)
    summary = (
        f"the worst of {len(expected)} losses uses {share_of_tolerance(worst):.0%} of its tolerance: "
        f"{worst} is {found[worst]:.4f}, and {expected[worst]:.4f} in float32"
    )
    return _result(share_of_tolerance(worst) <= 1, summary) | both


def compare_predictions(found: Events, expected: Events) -> Result:
    """An event that only one side predicts counts against the agreement, whichever side that is."""
    both = {"events": found, "cpu_events": expected}
    if found.keys() != expected.keys() or not any(expected.values()):
        return _result(False, "The videos differ, or the CPU predicted nothing to compare with.") | both
    partnered = [
        any(_agree(event, other) for other in others[video])
        for side, others in ((found, expected), (expected, found))
        for video, events in side.items()
        for event in events
    ]
    share = sum(partnered) / len(partnered)
    summary = f"{share:.0%} of the events agree with the {sum(map(len, expected.values()))} in float32"
    return _result(share >= TOLERANCES["agreeing_events"], summary) | both


def _relative_tolerance(trainer: str, loss: str) -> float:
    if trainer != "ecsl":
        return TOLERANCES["loss_relative"]
    return TOLERANCES["ecsl_localisation_relative" if loss.endswith("localisation") else "ecsl_loss_relative"]


def _agree(one: dict[str, Any], other: dict[str, Any]) -> bool:
    starts, ends = (one["start"], other["start"]), (one["end"], other["end"])
    return (
        one["sentence"] == other["sentence"]
        and min(ends) - max(starts) >= TOLERANCES["event_tiou"] * (max(ends) - min(starts))
        and math.isclose(
            one["confidence"], other["confidence"], rel_tol=TOLERANCES["event_confidence_relative"]
        )
    )


def _result(passed: bool, summary: str) -> Result:
    return {"status": "passed" if passed else "failed", "summary": summary}
