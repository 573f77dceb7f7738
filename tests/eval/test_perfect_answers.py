"""A perfect answer gets the best score and a wrong one does not, under every metric and in every script."""

import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from parsp_mm import Example, Prediction, registry

# No word of a script begins, ends or holds another, and many differ in one mark.
SCRIPTS = {
    "English": (" ", ["mill", "river", "oats", "wheel", "ground"]),
    "accented": (" ", ["côte", "côté", "coté", "cote", "Straße", "İzmir", "việt", "viết"]),
    "Chinese": ("", ["今天", "公园", "花朵", "我们", "很好"]),
    "Japanese": ("", ["かき", "がぎ", "東京", "パン", "バス"]),
    "Korean": (" ", ["서울", "부산", "학교", "사과"]),
    "Thai": ("", ["ป่า", "ป้า", "น้ำ", "แมว", "ดี"]),
    "Hindi": (" ", ["किताब", "कातिब", "मेरी", "मारो", "कम", "कमी", "ज़रा"]),
    "Arabic": (" ", ["كَتَبَ", "كُتُب", "مدرسة", "بيت", "٣"]),
    "Russian": (" ", ["мой", "мои", "всё", "все"]),
    "emoji": (" ", ["👍", "👎", "👍🏽", "🇫🇷", "🇩🇪", "👩‍🔬", "❤️"]),
    "numbers": (" ", ["5", "-5", "3.14", "314", "15", "0.5", "1/2"]),
}
# A benchmark's own scorer keeps its quirks, so it need not tell every wrong answer from the right one.
OFFICIAL = {
    "anls",
    "coin-imagenet",
    "coin-textvqa",
    "exact-match-official",
    "relaxed-accuracy",
    "vqa-official",
}
OFFICIAL |= {f"mllm-cl-{name}" for name in ("ability", "medical", "ocr", "science")}
# And these are blind to some right answers.
BLIND = {"rouge-l-stemmed", "mllm-cl-finance", "mllm-cl-scene"}
METRICS = {name: kind for name, kind in registry.metrics.entries().items() if kind.__module__.startswith("parsp_mm.")}


def as_text(true, wrong, _):
    return Example("Say it.", true), Prediction(text=true), Prediction(text=wrong)


def written(form):
    return lambda true, wrong, _: as_text(form(true), form(wrong), _)


def as_choice(true, wrong, _):
    return as_text(f"B. {true}", f"C. {wrong}", _)


def as_corners(*_):
    return as_text("[0.1, 0.1, 0.4, 0.4]", "[0.6, 0.6, 0.9, 0.9]", None)


def as_call(true, wrong, _):
    return written(lambda text: json.dumps({"name": "find", "arguments": {"what": text}}))(true, wrong, _)


def as_pattern(true, wrong, _):
    pattern = f"^{true.replace('.', '[.]')}$"
    return Example("Say it.", pattern), Prediction(text=true), Prediction(text=wrong)


def as_place(true, _, picture):
    example = Example(true, image=picture, box=(2, 2, 8, 8))
    return example, Prediction(box=(2, 2, 8, 8)), Prediction(box=(12, 12, 18, 18))


def as_chances(true, wrong, _):
    example = Example("Say it.", true, rejected=wrong)
    chances = ({example.answer: own, example.rejected: -3 - own} for own in (-1, -2))
    return example, *(Prediction(log_probabilities=one) for one in chances)


FORMS = {
    "affordance": as_place,
    "coin-grounding": as_corners,
    "grounding": as_place,
    "json": written(lambda text: json.dumps({"kind": "note", "lines": [{"text": text}]})),
    "letter": as_choice,
    "likelier": as_chances,
    "pattern": as_pattern,
    "tool-calls": as_call,
}


@st.composite
def answers(draw, script):
    """A text, and the same with one word replaced."""
    gap, vocabulary = SCRIPTS[script]
    true = draw(st.lists(st.sampled_from(vocabulary), min_size=1, max_size=5, unique=True))
    at = draw(st.integers(0, len(true) - 1))
    other = draw(st.sampled_from([word for word in vocabulary if word != true[at]]))
    return gap.join(true), gap.join([*true[:at], other, *true[at + 1 :]])


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    path = tmp_path_factory.mktemp("picture") / "blank.png"
    Image.new("RGB", (20, 20)).save(path)
    return path


@pytest.mark.parametrize("script", SCRIPTS)
@given(data=st.data())
def test_a_perfect_answer_is_best_and_a_wrong_one_is_not(script, picture, data):
    texts = data.draw(answers(script))
    for name, kind in METRICS.items():
        if kind.is_loss or name in BLIND or name == "cider":
            continue
        metric, (example, perfect, wrong) = kind(), FORMS.get(name, as_text)(*texts, picture)
        metric.check(example)
        metric.prepare([example])
        best = 0 if kind.is_error else 100
        assert metric.score(example, perfect) == best, name
        if name not in OFFICIAL:
            assert abs(metric.score(example, wrong) - best) > 1, name
            assert abs(metric.score(example, Prediction(text="", log_probabilities=wrong.log_probabilities)) - best) > 1


@pytest.mark.parametrize("script", sorted(SCRIPTS.keys() - {"emoji"}))
def test_cider_gives_its_top_score_to_a_perfect_caption(script):
    gap, vocabulary = SCRIPTS[script]
    metric, true = METRICS["cider"](), gap.join(vocabulary)
    metric.prepare([Example("?", true), Example("?", "another caption")])
    scores = [metric.score(Example("?", true), Prediction(text=text)) for text in (true, gap.join(vocabulary[1:]))]
    assert scores[0] == pytest.approx(1000)
    assert 0 < scores[1] < 950


def test_no_benchmarks_own_scorer_claims_to_suit_any_answers():
    assert not [name for name in {"cider", *OFFICIAL, *BLIND} if "fit" in vars(METRICS[name])]


@pytest.mark.parametrize("name", ["accuracy", "bleu", "cloze", "contains", "exact-match", "fact", "rouge-l", "vqa"])
def test_a_second_accepted_answer_is_perfect_however_its_accents_are_stored(name):
    example, text = Example("?", "tea", answers=["tea", "café crème"]), unicodedata.normalize("NFD", "café crème")
    assert METRICS[name]().score(example, Prediction(text=text)) == 100


@pytest.mark.parametrize(
    ("name", "true", "text", "score"),
    [
        ("rouge-l", "今天天气很好我们去公园", "今天天气很好我们去花园", 100 * 10 / 11),
        ("rouge-l", "किताब मेरी है", "कातिब मारो हो", 0),
        ("rouge-l", "It is -5 now.", "it is 5 now", 75),
        ("rouge-l", "x > 5", "x < 5", 100 * 2 / 3),
        ("bleu", "今天天气很好我们去公园", "今天天气很好我们去花园", 100 * (10 / 11 * 8 / 10 * 7 / 9 * 6 / 8) ** 0.25),
        ("wer", "今天天气很好", "今天天气不好。", 100 / 6),
        ("exact-match", "3.14", "314", 0),
        ("exact-match", "-5", "5", 0),
        ("exact-match", "C++", "C#", 0),
        ("exact-match", "?", "", 0),
        ("exact-match", "1,000", "**1000**.", 100),
        ("exact-match", "北京", "「北京」。", 100),
        ("exact-match", "the U.S. isn't", "The US isnt", 100),
        ("exact-match-official", "3.14", "314", 100),
        ("cloze", "北京", "北京是首都", 100),
        ("cloze", "3", "3.14 or so", 0),
        ("cloze", "3", "3. Then", 100),
        ("contains", "no", "I know", 0),
        ("contains", "서울", "서울입니다", 100),
        ("vqa", "A", "", 0),
        ("coin-textvqa", "-5", "5", 100),
    ],
)
def test_a_score_is_that_worked_out_by_hand(name, true, text, score):
    assert METRICS[name]().score(Example("?", true), Prediction(text=text)) == pytest.approx(score)


def test_bleu_of_chinese_is_that_of_sacrebleus_own_tokeniser():
    from sacrebleu import corpus_bleu

    true, text = "我们在2024年去了 Paris。天气很好。", "他们在2024年去过 Paris。天气很好。"
    found = METRICS["bleu"]().summary([{"answer": true, "prediction": text}])
    assert found == {"corpus BLEU": pytest.approx(corpus_bleu([text], [[true]], tokenize="zh").score)}
