"""Users' own graphs."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, read_json

import data
import probe
import train
from support import table_reader
from support.cli import UserError, print_once
from support.graphs import find_categories, read_graph
from support.tables import read_csv

GRAPH = ROOT / "examples/numbers.csv"
PAIRS = ROOT / "examples/numbers_pairs.csv"
TRAIN = (
    "train.py --graph g.csv --pairs p.csv --epochs 1 --d_model 8 --batch_size 1024 --eval_facts 64"
)


@pytest.fixture(autouse=True)
def copy_example():
    shutil.copy(GRAPH, "g.csv")
    shutil.copy(PAIRS, "p.csv")


def append_text(path, text):
    with open(path, "a", errors="surrogateescape") as file:
        file.write(text)


def rewrite_table(text, variant):
    header, *rows = text.splitlines()
    random.Random(0).shuffle(rows)
    lines = [header, *rows]
    reversed_lines = [",".join(line.split(",")[::-1]) for line in lines]
    return {
        "windows": "\ufeff" + "\r\n".join(lines),
        "no header": "\n".join(rows + rows[:3]),
        "tabs": "\n\n" + "\n\t\t\n".join(lines).replace(",", "\t"),
        "reversed columns": "\n".join(reversed_lines if header.count(",") == 2 else lines),
        "quoted": "\n".join(", ".join(f'"{name}"' for name in row.split(",")) for row in rows),
        "empty column": "".join(f"{line},\n" for line in lines).replace(",", ";"),
        "title": "\n".join(["Numbers", "", header.upper(), *rows]),
        "concatenated": "\n".join(lines[:9]) + "\n\ufeff" + "\n".join(rows[8:]),
        "remarks": "\n".join(
            f"{line},a remark" if header.count(",") == 2 else line for line in lines
        ),
        "repeated header": "\n".join([*lines, header * (header.count(",") == 2), *rows]),
        "other names": "\n".join(reversed_lines).replace("target,relation,source", "To,Type,From")
        if header.count(",") == 2
        else "\n".join(["Tail,Head", *reversed_lines[1:]]),
    }[variant]


@pytest.mark.parametrize(
    "variant",
    [
        "windows",
        "no header",
        "tabs",
        "reversed columns",
        "quoted",
        "empty column",
        "title",
        "concatenated",
        "remarks",
        "repeated header",
        "other names",
    ],
)
def test_file_variants_give_the_clean_result(variant):
    for name, path in (("g.csv", GRAPH), ("p.csv", PAIRS)):
        Path(name).write_bytes(rewrite_table(path.read_text(), variant).encode())
    facts, pairs = read_graph("g.csv", "p.csv")
    assert (facts, pairs) == read_graph(str(GRAPH), str(PAIRS))
    assert len(facts) == 220
    assert ["ten", "times 2", "nine"] in facts and ["four", "cuatro"] in pairs


@pytest.mark.parametrize(
    "name, row, cause",
    [
        ("g.csv", "one,plus 1", "g.csv, line 222: expected source relation target"),
        ("g.csv", "one,,uno", "g.csv, line 222: expected source relation target"),
        ("g.csv", "\udcff", "UTF-8"),
        ("g.csv", "\n" * table_reader.MAX_INPUT_BYTES, "limit of 5 MB"),
        ("p.csv", "oen,uno", "p.csv, line 13: 'oen' is not an entity"),
        ("p.csv", "one,dos", "p.csv, line 13: 'one' is paired twice"),
        ("g.csv", "One,square,one", "line 222: 'One' is 'one' elsewhere"),
    ],
    ids=range(7),
)
def test_bad_row_is_reported_with_its_line(assert_rejected, name, row, cause):
    append_text(name, row)
    assert_rejected(TRAIN, cause)
    assert not Path("runs").exists()


@pytest.mark.renders
def test_graph_run_works_without_its_files(run_cli, assert_rejected, monkeypatch):
    """Its names include one like the functor's, one like math text, and one without a pair."""
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)
    for name in (
        "plot_dynamics",
        "plot_signals",
        "plot_parts",
        "plot_interventions",
        "plot_attention",
    ):
        monkeypatch.setattr(f"figures.analogy.{name}", lambda *_: None)  # these show no names
    for path in (Path("g.csv"), Path("p.csv")):
        path.write_text(path.read_text().replace("plus 1", "f").replace("four", "$a_$ b"))
    append_text("g.csv", "ten,square,hundred\n")
    exit_code, stdout, _ = run_cli(f"{TRAIN} --out_dir run")
    assert exit_code == 0 and "bag " in stdout
    append_text("g.csv", "diez,square,hundred\n")
    assert_rejected(f"{TRAIN} --out_dir run --resume", "other data")
    Path("g.csv").unlink()
    assert run_cli("train.py --resume --out_dir run --epochs 2")[0] == 0
    assert run_cli("probe.py run")[0] == 0
    task = probe.load("run").task
    tokens = data.encode_question("$a_$  b times 2 f", task)
    assert [task.names[token] for token in tokens] == ["$a_$ b", "times 2", "f"]
    assert data.encode_question("hundred f'", task) == [22, task.functor]
    assert_rejected("train.py ask --run run oen f", "oen")


def test_families_are_matched_without_pairs(run_cli):
    exit_code, stdout, _ = run_cli(
        f"train.py --graph {ROOT}/examples/families.csv --epochs 30 --batch_size 256"
    )
    rows = read_csv(Path("runs/001/matches.csv"))
    assert exit_code == 0 and "runner_up" in stdout and "a bag of tokens" in stdout
    assert list(rows[0]) == ["entity", "match", "score", "runner_up"]
    assert len({row["match"] for row in rows}) == len(rows) == 14
    answers = {tuple(row.values()) for row in read_csv(ROOT / "benchmarks/families_answers.csv")}
    assert len(answers & {(row["entity"], row["match"]) for row in rows}) >= 12
    assert all(row["match"] != row["runner_up"] for row in rows)
    assert "given no pairs" in run_cli("train.py ask Abel f")[2]
    assert "no effect" in run_cli("train.py --graph g.csv --control unrelated")[2]
    assert "2 known pairs" in run_cli("probe.py")[2]


def test_mirrored_and_unequal_categories_are_matched():
    append_text("g.csv", "ten,square,hundred\n")
    config = train.Config(graph="g.csv", device="cpu")
    task = data.make_task(config)
    model, _ = train.build(config, task)
    _, pairs = read_graph("g.csv", "p.csv")
    for pair in pairs:
        source, target = map(task.names.index, pair)
        model.embedding.data[target] = 3 - model.embedding.data[source]
    rows = probe.match_entities(model, task, find_categories(*read_graph("g.csv", "")))
    matches = {frozenset([row["entity"], row["match"]]) for row in rows}
    assert min(row["score"] for row in rows if row["match"]) > 0.9
    model.embedding.data.normal_()
    untrained = probe.match_entities(model, task, find_categories(*read_graph("g.csv", "")))
    assert max(row["score"] for row in untrained) < 0.6
    assert matches - {frozenset(["hundred", ""])} == set(map(frozenset, pairs))


def test_categories_need_two_components_or_pairs(assert_rejected, capsys):
    append_text("g.csv", "x,plus 1,y\n")
    assert_rejected("train.py --graph g.csv", "needs 2 components, not 3")
    first, second = find_categories(*read_graph("g.csv", "p.csv"))
    assert len(first) == len(second) == 11
    Path("g.csv").write_text("a,r,b\nb,r,a\nc,s,d\nd,s,c")
    read_graph("g.csv", "")
    assert "share no relation" in capsys.readouterr().out


def test_resumed_graph_run_keeps_its_flags_when_files_move(run_cli):
    run_cli(f"{TRAIN} --model bag --lr 0.5 --out_dir run")
    shutil.copy("g.csv", "moved.csv")
    assert run_cli("train.py --resume --out_dir run --graph moved.csv --pairs p.csv")[0] == 0
    assert read_json("run/config.json")["epochs"] == 1


def test_config_follows_its_pairs_file(run_cli):
    Path("few.csv").write_text("one,uno\ntwo,dos\nsix,seis")
    assert replace(train.Config(graph="g.csv", pairs="p.csv"), pairs="few.csv").n_entities == 6
    assert "analogy    nothing held out" in run_cli(f"{TRAIN} --pairs few.csv --model bag")[1]
    matches = {row["entity"]: row["match"] for row in read_csv(Path("runs/001/matches.csv"))}
    assert len(matches) == 11 and matches["six"] == "seis"


def test_header_is_distinguished_from_a_first_row(capsys):
    print_once.cache_clear()
    Path("g.csv").write_text("child,relation,parent\na,parent,b\nc,parent,d\ne,parent,f\n")
    Path("p.csv").write_text("a,b\nc,d\ne,f")
    assert len(read_graph("g.csv", "p.csv")[0]) == 3
    assert "skipped ['child', 'relation', 'parent'] as a header" in capsys.readouterr().out
    Path("p.csv").write_text("A,B\nc,d\ne,f")
    with pytest.raises(UserError, match=r"p.csv, line 1: '[AB]' is"):
        read_graph("g.csv", "p.csv")


RING = [(f"{side}{i}", f"{side}{(i + 1) % 4}") for side in "ab" for i in range(4)]
RING_PAIRS = "a0,b0\na1,b1\na2,b2\n"


@pytest.mark.parametrize(
    "filename, header, template, relation",
    [
        ("ring.csv", "source,target,weight", "{},{},7", "ring"),
        ("ring.txt", "# an edge list", "{} {}", "ring"),
        ("ring.csv", "from;label;to", "{};1,5;{}", "1,5"),
        ("ring.tsv", "", '{}\tnext"\t{}', 'next"'),
        ("ring.nt", "", "<{}> <next> <{}> .", "<next>"),
    ],
)
def test_edge_lists(filename, header, template, relation, capsys):
    Path(filename).write_text("\n".join([header, *(template.format(*edge) for edge in RING)]))
    wrap = "<{}>".format if filename.endswith("nt") else str
    Path("p.csv").write_text("".join(f"{wrap(f'a{i}')},{wrap(f'b{i}')}\n" for i in range(3)))
    print_once.cache_clear()
    facts, _ = read_graph(filename, "p.csv")
    assert facts == [[wrap(source), relation, wrap(target)] for source, target in RING]
    assert "8 facts, 8 entities, 1 relations and 3 pairs" in capsys.readouterr().out


@pytest.mark.parametrize(
    "template, pairs, cause",
    [
        ("{},{},7", RING_PAIRS, "column 2 holds entities"),
        ("{},next,{}", RING_PAIRS + "b3,a3", "line 4: an earlier row has the categories in the"),
        ("{},next,{}", "a0,a1\na1,a2\na2,a0", "prefix them"),
    ],
)
def test_ambiguous_graph_is_rejected(template, pairs, cause):
    Path("g.csv").write_text("\n".join(template.format(*edge) for edge in RING))
    Path("p.csv").write_text(pairs)
    with pytest.raises(UserError, match=cause):
        read_graph("g.csv", "p.csv")
