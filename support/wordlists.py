"""Read relations between words from word2vec's questions-words.txt, BATS or a user's list.

`_` stands for a space. In a text file, as opposed to a table, `a/b` accepts either answer.
"""

import random
from collections import defaultdict
from pathlib import Path

from support.cli import UserError
from support.table_reader import CELL_SUFFIXES, read_table

type Relation = dict[str, tuple[str, ...]]  # each word's correct answers

DEFAULT_PATH = Path(__file__).parent.parent / "examples" / "words.txt"
MIN_PAIRS = 9
MAX_PAIRS = 1000  # a longer list is sampled
MAX_RELATIONS = 100
MAX_WORD_LENGTH = 60


def get_pair_key(word: str, answers: tuple[str, ...]) -> frozenset[str]:
    """Return a key that a pair shares with its reverse."""
    return frozenset([word.casefold(), answers[0].casefold()])


def read_file(path: Path) -> dict[str, Relation]:
    """A word that is listed twice has both answers."""
    is_table = path.suffix.lower() in CELL_SUFFIXES
    word2vec = "" if is_table else "source target source2 target2"
    relations: dict[str, Relation] = defaultdict(dict)
    records = read_table(path, "source target", word2vec)
    first_words, second_words = [
        {row.get(key) for row in records.values()} for key in ("source", "source2")
    ]
    if None not in second_words and records and first_words.isdisjoint(second_words):
        raise UserError(
            f"{path} has 4 columns, but not word2vec's; add a header with word and answer"
        )
    for location, record in records.items():
        name, *cells = record.values()
        if "source2" not in record:
            cells = [record["source"], record["target"]]
        cells = [cell.replace("_", " ") for cell in cells]
        for word, cell in zip(cells[::2], cells[1::2], strict=True):
            answers = [cell] if is_table else list(filter(None, map(str.strip, cell.split("/"))))
            if not answers or max(map(len, [word, *answers])) > MAX_WORD_LENGTH:
                raise UserError(f"{location}: a word must have 1 to {MAX_WORD_LENGTH} characters")
            relations[name][word] = tuple(dict.fromkeys([*relations[name].get(word, ()), *answers]))
    return relations


def read_relations(path: Path) -> dict[str, Relation]:
    """Read a file, or the lists under a directory, and print what was read and skipped."""
    relations: dict[str, Relation] = {}
    for file in sorted(path.rglob("*.*")) if path.is_dir() else [path]:
        is_hidden = "/." in f"/{file.relative_to(path).as_posix()}"
        if file != path and (is_hidden or file.suffix.lower() not in (".txt", ".csv", ".tsv")):
            print(f"{file}: skipped, as it is hidden or not .txt, .csv or .tsv")
            continue
        for name, relation in read_file(file).items():
            if name in relations:
                raise UserError(f"{file}: another file has a relation named {name!r}")
            first = next(iter(relation.items()))
            count = len(set(map(get_pair_key, relation, relation.values(), strict=True)))
            note = f"; skipped, as it needs {MIN_PAIRS}" if count < MIN_PAIRS else ""
            if len(relation) > MAX_PAIRS:
                relation = dict(random.Random(0).sample(sorted(relation.items()), MAX_PAIRS))
                note = f"; using a sample of {MAX_PAIRS:,}"
            print(f"{file}: {name!r} has {count:,} distinct pairs, starting with {first}{note}")
            if count >= MIN_PAIRS:
                relations[name] = relation
    if not 1 <= len(relations) <= MAX_RELATIONS:
        raise UserError(
            f"{path} has {len(relations)} relations of at least {MIN_PAIRS} pairs, "
            f"and needs 1 to {MAX_RELATIONS}"
        )
    return relations
