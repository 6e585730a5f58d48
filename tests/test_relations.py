import io
import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, read_json, read_metrics
from torch.testing import assert_close

import data
import probe
import relations
from model import GPT, Attention, apply_rotary_emb, init_weights, precompute_rope

TINY = "relations.py --n_graphs 20 --d_model 16 --n_heads 2 --n_layers 1 --device cpu"
TINY_PAPER = f"{TINY} --corpus paper --n_templates 2 --finetune_steps 3 --n_eval 5 --amp false"
GRAPH_COUNT = 12  # replaces data.IN_CONTEXT

NAME = r"([A-Z][a-z]{3} [A-Z][a-z]{3}n [A-Z][a-z]{3}ski)"
INVERSE_OF = {"father": "son", "husband": "wife", "uncle": "niece"}
INVERSE_OF |= {inverse: word for word, inverse in INVERSE_OF.items()}
INVERSE_OF |= {word: word for word in ("brother", "friend", "spouse")}
WORD = f"({'|'.join(INVERSE_OF)})"


@pytest.fixture(autouse=True)
def shrink_suites(monkeypatch):
    monkeypatch.setattr(data, "IN_CONTEXT", GRAPH_COUNT)
    monkeypatch.setattr(relations, "TABLE_COUNT", 40)


def make_paper_corpus(n_graphs=60, n_eval=25, **flags):
    config = data.CorpusConfig(corpus="paper", n_graphs=n_graphs, n_eval=n_eval, **flags)
    return data.make_corpus(config)


def decode_words(words):
    return " ".join(data.WORDS[word] for word in words if word != data.PAD)


def parse_facts(text):
    """Return the (head, word, tail) facts in text, without using data.py."""
    word_first = re.findall(f"(?:as|the) {WORD} {NAME} is known to {NAME} \\.", text)
    name_first = re.findall(f"{NAME} [a-z ]*?{WORD} (?:of|to) {NAME} \\.", text)
    return name_first + [(head, word, tail) for word, head, tail in word_first]


def parse_answered_fact(prompt, answer):
    """Return the fact that a question and its answer state."""
    match = re.search(f"Who is the {WORD} of {NAME} \\? A:$", prompt)
    if match:
        return answer, *match.groups()
    match = re.search(f"{NAME} is the {WORD} of(?: whom \\? A:)?$", prompt)
    return *match.groups(), answer


def reverse_fact(fact):
    head, word, tail = fact
    return tail, INVERSE_OF[word], head


def find_names(*texts):
    return set(re.findall(NAME, " ".join(texts)))


def decode_batches(corpus, batches):
    return [corpus.decode(row[1:]) for tokens, _ in batches for row in tokens.tolist()]


def decode_pretraining(corpus):
    # A batch's inputs lack the last token of its longest rows.
    return [text + " ." for text in decode_batches(corpus, corpus.iterate_pretraining(64, 1, 0))]


def decode_suite(corpus, suite):
    prompts, answers = (map(corpus.decode, tokens.tolist()) for tokens in suite)
    return list(zip(prompts, answers, strict=True))


def build_all_suites(corpus):
    return relations.build_eval_suites(corpus) | relations.build_question_suites(corpus)


def load_weights(path):
    return torch.load(path, weights_only=True)["model"]


# The corpora


@pytest.mark.parametrize("seed, formats", list(enumerate(data.FORMATS)))
def test_held_out_facts_are_in_no_training_text(seed, formats):
    corpus = make_paper_corpus(seed=seed, formats=formats)
    pretraining = " ".join(decode_pretraining(corpus))
    batches = itertools.islice(corpus.iterate_finetuning(64, open_book=0.5), 15)
    finetuning_names = find_names(*decode_batches(corpus, batches))
    trained_facts = set(parse_facts(pretraining))
    trained_names = find_names(pretraining)
    assert len(trained_facts) == 4 * 60 + 2 * 25
    assert len(trained_names) == 3 * (60 + 25)

    suites = build_all_suites(corpus)
    for name, suite in suites.items():
        for prompt, answer in decode_suite(corpus, suite):
            fact = parse_answered_fact(prompt, answer)
            people = find_names(prompt, answer)
            assert not people & finetuning_names
            if name.startswith("icl"):
                assert not people & trained_names
                assert reverse_fact(fact) in parse_facts(prompt)
                assert fact not in parse_facts(prompt)
                has_one_fact = name in ("icl_completion", "icl_qa")
                assert len(people) == (2 if has_one_fact else 3)
            else:
                stated = fact if name.startswith("memorize") else reverse_fact(fact)
                assert stated in trained_facts
                assert reverse_fact(stated) not in trained_facts
                assert answer == stated[0 if name.endswith("reverse") else 2]


def test_paragraphs_of_a_graph_are_distinct_permutations_of_its_facts():
    corpus = make_paper_corpus(n_templates=200)
    for graph, sentence_count in ((0, 5), (25, 7)):
        texts = list(map(decode_words, corpus.render_paragraphs(graph * 200 + np.arange(200))))
        assert {text.count(".") for text in texts} == {sentence_count}
        assert len({frozenset(parse_facts(text)) for text in texts}) == 1
        assert len({frozenset(map(str.strip, text.split("."))) for text in texts}) == 200
        assert len({text.split(".")[0] for text in texts}) == 4 * sentence_count
    assert len(data.JOBS) == 300
    assert len(set(data.WORDS)) == len(data.WORDS)


def test_finetuning_targets_are_only_correct_answers():
    corpus = make_paper_corpus()
    trained_facts = set(parse_facts(" ".join(decode_pretraining(corpus))))
    tokens, targets = next(corpus.iterate_finetuning(200, open_book=0.5))
    open_book_count = 0
    for row, row_targets in zip(tokens.tolist(), targets, strict=True):
        prompt = corpus.decode(row[1:]).split("A:")[0] + "A:"
        answer = corpus.decode(row_targets[row_targets != data.IGNORE].tolist()).removesuffix(" .")
        open_book_count += bool(parse_facts(prompt))
        if "works as what" in prompt:
            assert answer in data.JOBS
        else:
            assert parse_answered_fact(prompt, answer) in trained_facts
    assert 30 < open_book_count < 90


def parse_table_facts(tokens):
    words = data.TableCorpus(data.CorpusConfig()).decode(tokens).split(" . ")
    return [tuple(sentence.split()) for sentence in words]


def test_table_targets_are_the_reverses_of_stated_facts():
    corpus = data.make_corpus(data.CorpusConfig(n_graphs=200))
    batches = list(corpus.iterate_pretraining(4, 2, 0))
    assert_close(batches[:50], batches[50:])
    for tokens, targets in batches[:50]:
        for row, row_targets in zip(tokens.tolist(), targets, strict=True):
            facts = parse_table_facts([*row, row_targets[-1].item()])
            stated = facts[: len(facts) // 2]
            assert 2 <= len(stated) == len({fact[1:] for fact in stated}) <= 5
            assert set(map(reverse_fact, stated)) == set(facts[len(stated) :])
            answers = corpus.decode(row_targets[row_targets != data.IGNORE].tolist()).split()
            assert answers == [fact[2] for fact in facts[len(stated) :]]


def test_paper_preset_has_the_papers_tokens_per_batch():
    config = relations.Config(preset="paper")
    corpus = make_paper_corpus(config.n_graphs, config.n_eval)
    pretraining, _ = next(corpus.iterate_pretraining(config.batch_size, 1, 0))
    finetuning, _ = next(corpus.iterate_finetuning(config.finetune_batch, config.open_book))
    assert (pretraining != data.PAD).sum().item() == pytest.approx(491_520, rel=0.01)
    assert (finetuning != data.PAD).sum().item() == pytest.approx(32_768, rel=0.01)


def test_words_of_several_tokens(run_cli, monkeypatch):
    """As with --tokenizer gpt2, but with no download."""
    pieces = [[data.PAD], [data.START]]
    for i in range(len(data.WORDS) - 2):
        pieces.append([2 + i // 30, 40 + i % 30] if i % 3 else [70 + i])
    pieces[-1] = pieces[3][:1]  # a prefix of another word
    monkeypatch.setattr(data, "tokenize_words", lambda _: (pieces, 800))
    corpus = make_paper_corpus()
    (words,) = corpus.render_paragraphs(np.array([300]))
    tokens = corpus.encode(words[None])[0].tolist()
    assert tokens == [data.START] + [token for word in words if word for token in pieces[word]]
    assert corpus.decode(tokens[1:]) == decode_words(words)
    assert corpus.decode(pieces[-1] + pieces[3]) == f"{data.WORDS[-1]} {data.WORDS[3]}"
    assert corpus.decode([*pieces[2], 40, *pieces[2]]) == data.WORDS[2]  # 40 starts no word
    assert run_cli(TINY_PAPER)[0] == 0


# The test suites


@pytest.mark.parametrize(
    "name, expected",
    [  # copying, elimination, the word alone, the person alone
        ("icl_one_fact", [1, 1, 1, 1]),
        ("icl_two_words", [1 / 2, 1 / 2, 1, 1 / 2]),
        ("icl_direction", [1 / 2, 1 / 2, 1, 1 / 2]),
        ("icl_two_people", [1 / 3, 1 / 3, 1 / 2, 1]),
        ("icl_2x2", [1 / 5, 1 / 4, 1 / 2, 1 / 2]),
        ("icl_3x3", [1 / 11, 1 / 9, 1 / 3, 1 / 3]),
    ],
)
def test_table_test_has_one_answer_and_defeats_its_baselines(name, expected):
    suite = relations.build_table_suite(name, seed=0)
    assert list(relations.score_baselines(suite).values()) == pytest.approx(expected)
    for row in torch.hstack(suite).tolist():
        *stated, question = parse_table_facts(row)
        assert [fact for fact in stated if reverse_fact(fact)[:2] == question[:2]] == [
            reverse_fact(question)
        ]
        if name == "icl_direction":
            assert stated[0][1] == INVERSE_OF[stated[1][1]] != stated[1][1]


def look_up_answers(prompts):
    """Stands in for a perfect model of the table corpus."""
    logits = torch.zeros(*prompts.shape, data.TableCorpus.vocab_size)
    for row, tokens in enumerate(prompts.tolist()):
        *stated, question = parse_table_facts(tokens)
        for index, fact in enumerate(stated):
            logits[row, -1, tokens[4 * index]] += 9 * (reverse_fact(fact)[:2] == question)
    return logits


@pytest.mark.parametrize(
    "question, expected",
    [
        ("Bo is the son of", "Ann Lee"),
        ("bo is the Niece of ...", "Émile"),
        ("Q: 小明 is the son of whom? A:", "Dev"),
        ("Who is the son of Dev?", "小明"),
    ],
)
def test_ask_maps_any_names_to_tokens_and_back(question, expected):
    facts = "Ann Lee is the father of Bo. Dev is the father of 小明.\nÉmile is the uncle of Bo. "
    assert relations.answer_with_table(look_up_answers, facts + question) == expected
    with pytest.raises(relations.UserError, match="reverse a stated fact"):
        relations.answer_with_table(look_up_answers, facts + "Dev is the father of")


@pytest.mark.parametrize(
    "text, cause",
    [
        ("A is the boss of B. B is the son of", "with a WORD of: father"),
        ("A is the father of B.", "one question"),
        ("A is the son of B and C is the son of D. D is the father of", "is not one"),
        ("B is the son of", "one question"),
        (
            "".join(f"A{i} is the son of B{i}. " for i in range(9)) + "B0 is the father of",
            "16 names",
        ),
    ],
)
def test_ask_rejects_other_sentences(text, cause):
    with pytest.raises(relations.UserError, match=cause):
        data.encode_sentences(text)


def test_every_part_of_a_name_must_be_correct(monkeypatch):
    corpus = make_paper_corpus()
    suite = relations.build_eval_suites(corpus)["icl_completion"]
    symmetric_ids = torch.tensor([data.ID[word] for word in data.SYMMETRIC])

    def copy_first_name(model, prompts, *_):
        names = prompts[:, 1:4].clone()
        names[torch.isin(prompts[:, -2], symmetric_ids), 2] += 1  # a wrong last name
        return names

    monkeypatch.setattr(relations, "generate", copy_first_name)
    model = GPT(5, 4, 1, 1, True, 10)
    is_correct = relations.check_answers(model, *suite, relations.Config())
    assert is_correct.view(-1, 2).float().mean(0).tolist() == [1, 0]


# The model and its mechanism


def test_logit_lens_equals_truncated_model():
    torch.manual_seed(0)
    model = GPT(30, 16, 3, 2, True, 100)
    init_weights(model, 0.3)
    torch.nn.init.normal_(model.norm.weight)
    tokens = torch.randint(30, (5, 7))
    rows = torch.arange(5)
    positions = targets = torch.arange(2, 7)
    logits = probe.compute_logit_lens(model, tokens, positions)
    for depth in (3, 2, 1, 0):
        model.blocks = model.blocks[:depth]
        assert_close(logits[depth], model(tokens)[rows, positions])
    scores = probe.score_targets(logits, targets)
    sorted_indices = logits.argsort(descending=True).argsort()[:, rows, targets]
    assert torch.equal(scores["rank"], sorted_indices + 1.0)
    assert_close(scores["prob"], logits.softmax(-1)[:, rows, targets])


def test_qk_norm_attends_by_cosine():
    torch.manual_seed(0)
    attention = Attention(16, 2, causal=True, qk_norm=1.5)
    x = torch.randn(3, 5, 16)
    cos, sin = precompute_rope(torch.arange(5), 8, 100)
    q = apply_rotary_emb(attention.split_heads(attention.q_proj(x)), cos, sin)
    k = apply_rotary_emb(attention.split_heads(attention.k_proj(x)), cos, sin)
    v = attention.split_heads(attention.v_proj(x))
    cosines = F.cosine_similarity(q[..., None, :], k[:, :, None], dim=-1)
    mask = torch.full((5, 5), -torch.inf).triu(1)
    weights = (1.5**2 * 8**0.5 * cosines + mask).softmax(-1)
    expected = attention.out_proj((weights @ v).transpose(1, 2).flatten(2))
    assert_close(attention(x, cos, sin), expected)


@torch.no_grad()
def test_complete_interventions_give_the_other_questions_answers(monkeypatch):
    """At the embedding, a word's own offset makes it its inverse. And for every test, the expected
    answers are those of a changed prompt."""
    model = GPT(data.TableCorpus.vocab_size, 16, 2, 1, True, 100)
    calls = []
    monkeypatch.setattr(probe, "score_change", lambda _, *args: calls.append(args))

    def assert_expected(changed, expected):
        assert torch.equal(look_up_answers(changed)[:, -1].argmax(-1), expected)

    relations.analyze_inverse(model, 0)
    tokens, _, delta, expected = calls[0]
    assert_expected(
        torch.cdist(model.embedding[tokens] + delta, model.embedding[None]).argmin(-1), expected
    )

    calls.clear()
    relations.analyze_binding(model, 0)
    tokens, _, delta, expected = calls[0]
    assert_expected(tokens[:, [0, 1, 6, 3, 4, 5, 2, 7, 8, 9]], expected)
    assert delta.any(2).any(0).nonzero().flatten().tolist() == [2, 3, 6, 7]

    calls.clear()
    attention = relations.analyze_matching(model, 0)["attention"]["layer 0, head 0"]
    assert list(attention.values()) == pytest.approx([np.log(4 / 18)] * 4, abs=0.05)
    for (tokens, _, _, expected), flips in zip(calls, [[1, 0], [0, 1], [1, 1]], strict=False):
        changed = tokens.clone()
        for column, fact_column in [(-2, 2), (-1, 1)]:  # the question's person, then its word
            stated = tokens[:, fact_column:-2:4]
            options = stated if column == -2 else data.INVERSE_TOKEN[stated]
            if flips[column]:
                changed[:, column] = options.amin(1) + options.amax(1) - tokens[:, column]
        assert_expected(changed, expected)


# The command line


def test_paper_run_writes_results_and_answers_prompts(run_cli, assert_rejected, monkeypatch):
    exit_code, stdout, _ = run_cli(f"{TINY_PAPER} --finetune_points 2 --replay --temperature 0.8")
    assert exit_code == 0
    summary = read_json("runs/001/summary.json")
    for name in ("memorize_qa", "logic_qa", "icl_completion", "icl_qa", "icl_controlled"):
        assert 0 <= summary[name] <= 1
        assert name in stdout
    assert "memorize_completion" in summary
    figure_names = {path.stem for path in Path("runs/001").glob("*.png")}
    assert figure_names == {"dynamics", "lens"}

    assert run_cli(["relations.py", "ask", "bade kalen Migoski is the Father of"])[0] == 0
    assert_rejected(
        ["relations.py", "ask", "--run=runs/001", "Alice is the father of"],
        "'alice'. It knows: is the",
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("who?!\n\nWho is the son of Bade?\n"))
    exit_code, stdout, stderr = run_cli("relations.py ask")
    assert exit_code == 0
    assert stderr.count("error") == 1
    assert len(stdout.splitlines()) == 3
    assert_rejected("probe.py runs/001", "run of relations.py")
    assert_rejected("train.py --resume", "no run of train.py")


@pytest.mark.renders
def test_table_run_renders_figures_and_ask_matches_the_model(run_cli, monkeypatch):
    assert run_cli(f"{TINY} --n_layers 2 --out_dir run")[0] == 0
    expected_keys = {"baselines", "mechanism", "lens", *relations.TABLE_TESTS}
    assert expected_keys <= read_json("run/summary.json").keys()
    for name in ("ladder", "meaning", "lens"):
        assert Path(f"run/{name}.png").read_bytes().startswith(b"\x89PNG")
    text = "Al is the father of Bo. Cy is the uncle of Bo. Bo is the son of"
    words = ["", *data.TABLE_WORDS[1:], "Al", "Bo", "Cy"]
    tokens = [
        words.index(word)
        for word in ["Al", "father", "Bo", ".", "Cy", "uncle", "Bo", ".", "Bo", "son"]
    ]
    expected = words[relations.load("run")(torch.tensor([tokens]))[0, -1, : len(words)].argmax()]
    assert run_cli(["relations.py", "ask", "--run", "run", text])[1].strip() == expected


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--corpus paper --n_graphs 333400", "1,000,000 names"),
        ("--n_templates 2000", "--n_templates"),
        ("--n_heads 5", "--n_heads"),
        ("--preset papre", "paper"),
        ("--d_model 80000", "--d_model must be between"),
        ("--n_eval 5", "--n_eval has no effect with --corpus table"),
        ("--top_k 5", "--top_k has no effect without --temperature"),
        ("--finetune_steps 3", "--finetune_steps has no effect"),
        ("--cosine --falling 0.5", "--falling has no effect"),
        ("ask father", "no run of relations.py"),
    ],
)
def test_cli_rejects_invalid_flags(assert_rejected, flags, cause):
    assert_rejected(f"relations.py {flags}", cause)


@pytest.mark.parametrize("flags", ["--preset small_paper", "--corpus paper"])
def test_preset_keyword_equals_flag(run_cli, monkeypatch, flags):
    configs = []

    def record_config(config):
        configs.append(config)
        sys.exit(0)

    monkeypatch.setattr(relations, "train", record_config)
    run_cli(f"relations.py {flags}")
    expected = relations.Config(preset="small_paper")
    assert configs == [expected]
    assert relations.PRESETS["small_paper"].items() <= vars(expected).items()


def test_load_accepts_str_path(run_cli):
    assert run_cli(f"{TINY_PAPER} --epochs 0 --out_dir run")[0] == 0
    for name in ("ckpt.pt", "finetuned.pt"):
        model = relations.load("run", name)
        assert_close(model.state_dict(), load_weights(f"run/{name}"), rtol=0, atol=0)
    with pytest.raises(relations.UserError, match=r"ckpt\.pt is missing"):
        relations.load("missing")


@pytest.mark.parametrize("command", [TINY, TINY_PAPER], ids=["table", "paper"])
def test_resumed_run_equals_uninterrupted_run(run_cli, interrupt_at, command):
    command += " --batch_size 8 --epochs 3"
    assert run_cli(f"{command} --out_dir whole")[0] == 0
    with interrupt_at(8):
        assert run_cli(f"{command} --out_dir resumed")[0] == 130
    assert torch.load("resumed/ckpt.pt")["step"] == 8
    assert run_cli("relations.py --resume --out_dir resumed --device cpu")[0] == 0
    for name in [path.name for path in Path("whole").glob("*.pt")]:
        assert_close(load_weights(f"resumed/{name}"), load_weights(f"whole/{name}"), rtol=0, atol=0)
    assert Path("resumed/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()


# Runs each argument as a command of relations.py, so that one torchrun can train and then resume.
TORCHRUN_SCRIPT = f"""
import gc
import sys
from unittest import mock

gc.disable()  # for faster imports
sys.path.insert(0, {str(ROOT)!r})
import data
import figures
import relations

data.IN_CONTEXT = {GRAPH_COUNT}
figures.relations = mock.Mock()
for command in sys.argv[1:]:
    sys.argv = command.split()
    relations.cli.run_script(relations.main)
"""


def test_two_processes_equal_one(run_cli):
    """50 paragraphs in batches of 7: the micro-batches are uneven, and the last batch has 1 row."""
    base = f"{TINY_PAPER} --batch_size 7 --warmup_steps 1"
    commands = [f"{base} --epochs 1", f"{base} --epochs 2 --resume"]
    for command in commands:
        assert run_cli(f"{command} --out_dir one")[1].count("Saved") == 1

    Path("worker.py").write_text(TORCHRUN_SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    torchrun += ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    torchrun += ["worker.py", *(f"{command} --out_dir two --accumulate 2" for command in commands)]
    stdout = subprocess.check_output(torchrun, text=True, timeout=180)
    assert stdout.count("Saved") == len(commands)
    for name in ("ckpt.pt", "finetuned.pt"):
        expected = load_weights(f"one/{name}")
        actual = load_weights(f"two/{name}")
        for key in expected:
            if not key.endswith("k_proj.bias"):  # its gradient is almost all rounding error
                assert_close(actual[key], expected[key], rtol=0, atol=2e-5)
    assert len(read_metrics("two")) == len(read_metrics("one"))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "flags", ["", "--cuda_graph", "--compile", "--accumulate 2 --optimizer adamw"]
)
def test_cuda_loss_matches_cpu(run_cli, flags):
    losses = []
    for device in ("cpu", "cuda"):
        command = f"{TINY} --batch_size 4 --epochs 9 {flags} --device {device} --out_dir {device}"
        assert run_cli(command)[0] == 0
        losses.append(read_json(f"{device}/summary.json")["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
