import itertools
from pathlib import Path

import numpy as np
import pytest
from helpers import write_json

from support import wordlists
from support.cli import UserError

ROWS = [(word * (1 + i % 3), "mnopqrstuvwx"[i]) for i, word in enumerate("abcdefghijkl")]
RELATION = {word: (answer,) for word, answer in ROWS}
VALID_LIST = ": letters\n" + "".join(f"{word} {answer}\n" for word, answer in ROWS)


def write_list(content, filename="list.txt"):
    path = Path(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode())
    return path


def test_delimiters_comments_headers_and_duplicates_are_ignored():
    rng = np.random.RandomState(0)
    for _ in range(100):
        delimiter = rng.choice([" ", "  ", "\t", ",", ", ", ";"])
        newline = rng.choice(["\n", "\r\n", "\r"])
        lines = [rng.choice([":letters", ": letters", "letters:", "## letters"])]
        lines += [f"Word{delimiter}Answer"] * rng.randint(2)
        lines += [delimiter.join(row) for row in rng.permutation(ROWS + ROWS[:3])]
        suffixes = ["", " ", newline, newline + 2 * delimiter, f"{newline}# a comment"]
        text = "".join(line + rng.choice(suffixes) + newline for line in lines)
        path = write_list("\ufeff" * rng.randint(2) + text)
        assert wordlists.read_relations(path) == {"letters": RELATION}


def test_word2vec_questions_reduce_to_distinct_pairs():
    lines = [" ".join(first + second) for first, second in itertools.permutations(ROWS, 2)]
    path = write_list("\n".join([": a", *lines, ": b", *lines]))
    assert wordlists.read_relations(path) == {"a": RELATION, "b": RELATION}


def test_reads_bats_directory():
    rows = "".join(f"{word}\t{answer}\r\n" for word, answer in ROWS)
    write_list(rows + "new_york\talbany/new_albany/\n", "bats/3_Facts/E01 [state - capital].txt")
    write_list(rows, "bats/1_Forms/I01 [noun - plural_reg].txt")
    Path("bats/metadata.json").write_text("{}")
    Path("bats/1_Forms/._I01.txt").write_bytes(b"\xff")  # macOS adds these to a zip file
    assert wordlists.read_relations(Path("bats")) == {
        "I01 [noun - plural_reg]": RELATION,
        "E01 [state - capital]": RELATION | {"new york": ("albany", "new albany")},
    }


@pytest.mark.parametrize(
    "content, cause",
    [
        (VALID_LIST + "a b c", "line 14: expected source target"),
        (VALID_LIST + "a b c d", "line 14: expected source target"),
        (VALID_LIST + "a /", "line 14: a word must"),
        (VALID_LIST + "a " + "b" * 200, "line 14: a word must"),
        (VALID_LIST + "a " + "b" * 200_000, "field limit"),
        (VALID_LIST + "#F00 red", "line 14: put a space"),
        (VALID_LIST + "Peru: Lima", "line 14: remove the list's punctuation"),
        ("1. go - went\n", "line 1: remove the list's punctuation"),
        ("go went, gone\nsee saw, seen", "could be any of"),
        ("1 a b c\n2 d e f\n", "4 columns"),
        ("word,answer,source\n", "could be the source"),
        ('word,answer,note\na,b,"one\ntwo, three"', "line 2: a quote is not closed"),
        ("a b\n" * 20, "0 relations of at least 9 pairs"),
        ("".join(VALID_LIST.replace("letters", str(i)) for i in range(101)), "101 relations"),
        ("", "0 relations"),
        (VALID_LIST + "a\0 b", "control character"),
        ("\n" * 5_000_001, "5 MB"),
        (VALID_LIST + "caf\xe9 tea", "not UTF-8"),
    ],
    ids=lambda text: text[-20:],
)
def test_invalid_list_is_rejected_before_model_loads(assert_rejected, content, cause):
    Path("list.txt").write_bytes(content.encode("latin-1"))
    assert_rejected("llm_probe.py words list.txt --model ./no/such/model", cause)


def test_single_cell_of_table_is_not_split_at_spaces():
    path = write_list("Ohio\tColumbus\nNew York\t\n", "states.tsv")
    with pytest.raises(UserError, match="line 2: expected source target"):
        wordlists.read_relations(path)


@pytest.mark.parametrize(
    "filename, header, template, extra_row, extra_pair",
    [
        ("list.csv", "", "{};{}", "Ohio;Columbus, OH", ("Ohio", "Columbus, OH")),
        ("list.csv", "", "{},{}", "pressure,N/m2", ("pressure", "N/m2")),
        ("list.csv", "Word,Answer", "{},{}", "#0F0,green", ("#0F0", "green")),
        ("list.csv", "My list\n\n,output,note,input", "0,{1},x,{0}", "1,y,,z", ("z", "y")),
        ("list.csv", "", '"{}", "{}"', '"a;b", "c,d"', ("a;b", "c,d")),
        ("list.tsv", "", "{}\t{}", "minus\t-", ("minus", "-")),
        ("list.txt", "", "{} {}", "million 1,000,000", ("million", "1,000,000")),
    ],
)
def test_cells_keep_their_punctuation(filename, header, template, extra_row, extra_pair):
    lines = [header, *(template.format(*row) for row in ROWS), extra_row]
    relations = wordlists.read_relations(write_list("\n".join(lines), filename))
    assert relations == {"list": RELATION | {extra_pair[0]: extra_pair[1:]}}


def test_thousands_separator_in_every_row_is_not_the_delimiter():
    path = write_list("".join(f"{word} 3,000\n" for word, _ in ROWS))
    assert wordlists.read_relations(path) == {"list": dict.fromkeys(RELATION, ("3,000",))}


def test_relation_column_and_json():
    rows = [f"{name},{word},{answer}" for word, answer in ROWS for name in "xy"]
    path = write_list("\n".join(["relation,word,answer", *rows]), "list.csv")
    assert wordlists.read_relations(path) == {"x": RELATION, "y": RELATION}
    write_json("list.json", [{"output": answer, "input": word} for word, answer in ROWS])
    assert wordlists.read_relations(Path("list.json")) == {"list": RELATION}
    for content in ({"a": "b"}, [["a", "b"]], [{"input": "a", "output": None}]):
        write_json("list.json", content)
        with pytest.raises(UserError, match="is not a list such as"):
            wordlists.read_relations(Path("list.json"))


def test_long_relation_is_sampled_and_short_one_is_skipped(capsys):
    path = write_list(": few\na b\n: many\n" + "".join(f"a{i} b{i}\n" for i in range(1300)))
    ((name, relation),) = wordlists.read_relations(path).items()
    assert (name, len(relation)) == ("many", 1000)
    assert all(answer == "b" + word[1:] for word, (answer,) in relation.items())
    few, many = capsys.readouterr().out.splitlines()
    assert "'few' has 1 distinct pairs" in few and "skipped" in few
    assert "1,300" in many and "('a0', ('b0',))" in many and "sample of 1,000" in many
