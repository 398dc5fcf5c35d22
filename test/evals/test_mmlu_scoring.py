import collections

import pytest
from tokenizers import Tokenizer

from sglang_cohere.evals.mmlu.asking import prediction_of
from sglang_cohere.evals.mmlu.command import main
from sglang_cohere.evals.mmlu.files import Question
from sglang_cohere.evals.mmlu.prompts import Item, load_items, make_items, sample
from sglang_cohere.evals.mmlu.scores import (
    Gate,
    Score,
    Verdict,
    published_scores,
    scores_by_category,
)
from sglang_cohere.evals.mmlu.subjects import CATEGORY_OF, TEST_QUESTIONS
from support.external.published import coheres_tokenizer

R7B = "CohereLabs/c4ai-command-r7b-12-2024"


@pytest.fixture(scope="module")
def real_items(mmlu_folder):
    return load_items(mmlu_folder)


def test_prompt_is_sglangs():
    example = Question("One?", tuple("1234"), "B")
    test = Question("Two?", tuple("5678"), "D")
    assert make_items("us_foreign_policy", [example], [test])[0].prompt == (
        "The following are multiple choice questions (with answers) about us foreign policy.\n\n"
        "One?\nA. 1\nB. 2\nC. 3\nD. 4\nAnswer: B\n\nTwo?\nA. 5\nB. 6\nC. 7\nD. 8\nAnswer:"
    )


def test_real_files_give_every_question_with_sglangs_shots(real_items):
    # SGLang's script drops examples until they fit 1,536 tokens of the cl100k tokenizer.
    shots = dict.fromkeys(CATEGORY_OF, 5)
    shots |= {"high_school_european_history": 3, "high_school_us_history": 3}
    assert len(real_items) == TEST_QUESTIONS
    assert {item.subject: item.shots for item in real_items} == shots


def test_option_that_reads_none_stays(real_items):
    questions = [item.prompt.rpartition("Answer: ")[2] for item in real_items]
    assert sum(any(f"\n{x}. None\n" in text for x in "ABCD") for text in questions) == 10


def test_scored_token_is_the_one_that_the_examples_show():
    tokenizer = Tokenizer.from_str(coheres_tokenizer())
    question = Question("One?", tuple("1234"), "B")
    (item,) = make_items("astronomy", [question], [question])
    asked, answered = (tokenizer.encode(item.prompt + end).ids for end in ("", " B"))
    assert answered == [*asked, 1761]
    assert prediction_of({"text": tokenizer.decode([1761])}) == "B"


@pytest.mark.parametrize(("text", "prediction"), [(" B", "B"), ("C", "C"), ("\n", ""), (" 7", "7")])
def test_reply_counts_as_its_first_character(text, prediction):
    assert prediction_of({"text": text}) == prediction


def test_sample_is_seeded_and_keeps_subjects_together():
    items = [Item(f"subject{n // 10}", f"{n:03}", "A", 5) for n in range(100)]
    assert sample(items, 20) == sample(items, 20) != sample(items, 20, seed=1)
    assert sample(items, 20) == sorted(set(sample(items, 20)), key=lambda item: item.prompt)
    assert sample(items, 500) == items


def test_scores_are_counted_per_category():
    items = [Item(subject, "", "A", 5) for subject in ("astronomy", "astronomy", "philosophy")]
    expected = {"STEM": Score(1, 2), "humanities": Score(1, 1), "overall": Score(2, 3)}
    assert scores_by_category(items, ["A", "", "A"]) == expected


@pytest.mark.parametrize(("correct", "total"), [(0, 10), (7, 10), (661, 1000), (20, 20)])
def test_interval_is_wilsons(correct, total):
    from scipy.stats import binomtest

    expected = binomtest(correct, total).proportion_ci(method="wilson")
    assert Score(correct, total).interval == pytest.approx(
        [100 * end for end in expected], abs=1e-4
    )


@pytest.mark.parametrize(
    ("model", "scores"),
    [
        (R7B, [66.1, 65.2]),
        ("/hub/models--CohereLabs--c4ai-command-a-03-2025/snapshots/1", [85.5]),
        ("Command R+", [75.7]),
        ("Command A+", []),
        ("CohereLabs/command-a-vision-07-2025", []),
        ("CohereLabs/c4ai-command-r7b-arabic-02-2025", []),
        ("HuggingFaceTB--SmolLM2-135M-Instruct-twin", []),
    ],
)
def test_published_score_is_shown_only_for_its_model(model, scores):
    assert [score.percent for score in published_scores(model)] == scores


@pytest.mark.parametrize(
    ("correct", "total", "verdict"),
    [
        (9072, 14042, Verdict.PASS),
        (9071, 14042, Verdict.FAIL),
        (617, 1000, Verdict.FAIL),
        (661, 1000, Verdict.TOO_FEW_QUESTIONS_TO_TELL),
        (4627, 7000, Verdict.PASS),
        (5, 20, Verdict.FAIL),
        (1, 1, Verdict.TOO_FEW_QUESTIONS_TO_TELL),
    ],
)
def test_gate_decides_only_when_the_interval_lies_on_one_side(correct, total, verdict):
    assert Gate.for_run(R7B, 5, TEST_QUESTIONS).judge(Score(correct, total))[0] == verdict


@pytest.mark.parametrize("asked", [200, 1000, 7000, 13000])
@pytest.mark.parametrize(("right", "wrong_verdict"), [(9071, Verdict.PASS), (9072, Verdict.FAIL)])
def test_sample_seldom_gives_the_opposite_of_a_full_runs_verdict(asked, right, wrong_verdict):
    from scipy.stats import hypergeom

    gate = Gate.for_run(R7B, 5, TEST_QUESTIONS)
    wrong = [n for n in range(asked + 1) if gate.judge(Score(n, asked))[0] == wrong_verdict]
    # One side of a 95% interval is 2.5%.
    assert hypergeom(TEST_QUESTIONS, right, asked).pmf(wrong).sum() < 0.035


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ((R7B, 0, TEST_QUESTIONS), "--ntrain 5"),
        ((R7B, 5, 5000), "all 14042 questions"),
        (("c4ai-command-a-03-2025", 5, TEST_QUESTIONS), "published one-token score"),
    ],
)
def test_run_that_is_not_comparable_cannot_gate(run, message):
    with pytest.raises(ValueError, match=message):
        Gate.for_run(*run)


def test_folder_without_the_data_is_a_clear_error(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="has no test folder"):
        main(["--data_dir", str(tmp_path)])


def test_subjects_are_chosen_by_name(mmlu_folder):
    items = load_items(mmlu_folder, names=["Virology", "high school biology", "virology"])
    assert collections.Counter(item.subject for item in items) == {
        "high_school_biology": 310,
        "virology": 166,
    }
    with pytest.raises(ValueError, match=r"no subject biology\. There are: abstract_algebra, "):
        load_items(mmlu_folder, names=["biology"])
