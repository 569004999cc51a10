"""The evaluator against the protocols worked the slow way, with pycocoevalcap's own scorers."""

import random
import re
from collections import defaultdict
from statistics import fmean

import pytest
from evaluation_cases import (
    annotations,
    best_matching_by_search,
    clips,
    predictions,
    random_videos,
    sentence,
    video_ids,
)
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from eventcap.evaluation.scorer import Scorer

THRESHOLDS = (0.3, 0.5, 0.7, 0.9)


def official_words(sentences):
    cleaned = {text: [{"caption": re.sub(r"[^\x00-\x7f]", " ", text)}] for text in sentences}
    return {text: words for text, [words] in PTBTokenizer().tokenize(cleaned).items()}


def official_corpus_scores(corpus, meteor):
    hypotheses = {number: [hypothesis] for number, (hypothesis, _) in enumerate(corpus)}
    truth = {number: references for number, (_, references) in enumerate(corpus)}
    bleu = Bleu(4).compute_score(truth, hypotheses, verbose=0)[0]
    scores = {f"bleu_{order}": value for order, value in enumerate(bleu, 1)}
    for name, scorer in (("meteor", meteor), ("rouge_l", Rouge()), ("cider", Cider())):
        scores[name] = scorer.compute_score(truth, hypotheses)[0]
    return {name: 100 * value for name, value in scores.items()}


def overlap(a, b):
    shared = max(0, min(a[1], b[1]) - max(a[0], b[0]))
    return shared / (min(max(a[1], b[1]) - min(a[0], b[0]), a[1] - a[0] + b[1] - b[0]) + 1e-8)


def slow_challenge(files, predicted, words, meteor, placeholder):
    videos = {video for file in files for video in file}
    scores = defaultdict(float)
    for video in predicted:
        versions = [file[video] for file in files if video in file]
        for least in THRESHOLDS:
            corpus = []
            for guess in predicted[video]:
                near = [event[2] for events in versions for event in events if overlap(guess, event) >= least]
                corpus += [(words[guess[2]], [words[text]]) for text in near or [placeholder]]
            values = official_corpus_scores(corpus, meteor)
            for name, sides in (("recall", 1), ("precision", -1)):
                values[name] = 100 * max(
                    fmean(any(overlap(one, other) > least for other in others) for one in these)
                    for these, others in ((events, predicted[video])[::sides] for events in versions)
                )
            for name, value in values.items():
                scores[name] += value / len(THRESHOLDS) / len(videos)
    return scores


def slow_soda(files, predicted, words, meteor):
    def weight(guess, event):
        swapped = meteor.compute_score({0: [words[guess[2]]]}, {0: [words[event[2]]]})[0]
        return 100 * overlap(guess, event) * swapped

    def by_start(events):
        return sorted(events, key=lambda event: event[0])

    def total_and_size(video, events):
        weights = [[weight(guess, event) for event in events] for guess in by_start(predicted[video])]
        return best_matching_by_search(weights), len(weights) + len(events)

    def f_measure(total, size):
        return 2 * total / size

    per_file = [[total_and_size(v, by_start(file[v])) for v in predicted if v in file] for file in files]
    return {
        "soda_c": fmean(fmean(f_measure(*video) for video in file) for file in per_file),
        "soda_c_old": fmean(f_measure(*map(sum, zip(*file, strict=True))) for file in per_file),
        "soda_c_mr": fmean(
            max(f_measure(*total_and_size(v, file[v])) for file in files if v in file) for v in predicted
        ),
        "soda_c_all": fmean(
            sum(f_measure(*video) for video in scored) / len(file)
            for scored, file in zip(per_file, files, strict=True)
        ),
    }


@pytest.mark.parametrize(("seed", "protocol"), [(0, 2018), (10, 2018), (20, 2018), (30, 2021)])
def test_dense_scores_equal_the_slow_way(meteor, official_meteor, seed, protocol):
    ids = video_ids(12)
    files = [
        random_videos(seed, ids[:10]),
        random_videos(seed + 1, ids[3:]),
        random_videos(seed + 2, ids[::2]),
    ]
    predicted = random_videos(seed + 3, ids[1:11])
    predicted[ids[4]] = files[0][ids[4]] * 2  # whole matches, which METEOR pools in its own way
    predicted[ids[5]] += [(0, 100, ""), (60, 20, "A man jumps over a car"), (30, 30, "He washes a car")]

    placeholder = "abc123!@#" if protocol == 2018 else "qzxvkwpjqzxvk"
    sentences = [event[2] for file in (*files, predicted) for events in file.values() for event in events]
    words = official_words([*sentences, placeholder])
    expected = slow_challenge(files, predicted, words, official_meteor, placeholder)
    expected |= slow_soda(files, predicted, words, official_meteor)

    evaluator = Scorer([annotations(**file) for file in files], protocol=protocol)
    scores = evaluator.score(predictions(**predicted))
    assert list(scores) == evaluator.score_names
    assert min(expected.values()) > 0
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-7)


def test_clip_scores_equal_pycocoevalcap(meteor, official_meteor):
    chance = random.Random(0)
    captions = {clip: [sentence(chance) for _ in range(chance.randint(1, 6))] for clip in video_ids(40)}
    guesses = {clip: sentence(chance) for clip in video_ids(37)} | {"v_000": captions["v_000"][-1]}
    words = official_words([*guesses.values(), *(text for texts in captions.values() for text in texts)])
    corpus = [
        (words[guesses[clip]] if clip in guesses else "", [words[text] for text in texts])
        for clip, texts in captions.items()
    ]

    predicted = predictions(**{clip: [(0, 9, "worse", 0.1), (0, 9, text)] for clip, text in guesses.items()})
    expected = official_corpus_scores(corpus, official_meteor)
    assert Scorer([clips(**captions)]).score(predicted) == pytest.approx(expected, abs=1e-7)

    # Several files pool their captions. METEOR breaks ties between references by their order.
    halves = [clips(**{clip: texts[half::2] for clip, texts in captions.items()}) for half in (0, 1)]
    pooled = Scorer(halves).score(predicted)
    assert pooled == pytest.approx(expected | {"meteor": pooled["meteor"]}, abs=1e-7)
    assert Scorer(halves[::-1]).score(predicted) == pooled
