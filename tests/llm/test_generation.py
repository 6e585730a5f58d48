import pytest

from llm.generation import Question, match_answer


@pytest.mark.parametrize(
    "text, expected",
    [
        (" Lima\n", True),
        ("lima, Peru", True),
        (" La Paz.", True),
        (" Lima", None),
        (" La ", None),
        (" Li\ufffd", None),
        (" Limassol", False),
        (" La Plata", False),
        ("\nLima\n", False),
        (" Lima-", None),
        (" Lima-Callao", False),
        (" Lima's", False),
        (" Lima\u2019s", False),
        (" Lima- ", True),
    ],
)
def test_only_a_whole_answer_matches(text, expected):
    assert match_answer(text, Question("", "Peru", ("Lima", "La Paz"))) is expected


@pytest.mark.parametrize(
    "word, answer, text, expected",
    [
        ("street", "Straße", " STRASSE\n", True),
        ("seven", "7", " 7.25", False),
        ("seven", "7", " 7,000", False),
        ("seven", "7", " 7.", None),
        ("seven", "7", " 7. Next", True),
        ("length", "m", " m/s", False),
        ("lamp", "LAMP", " lamp\n", False),
        ("lamp", "LAMP", " LAMP\n", True),
    ],
)
def test_case_and_numbers(word, answer, text, expected):
    assert match_answer(text, Question("", word, (answer,))) is expected
