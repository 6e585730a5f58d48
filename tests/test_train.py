import copy
from pathlib import Path

import pytest
import reference
import torch
import torch.nn.functional as F
from helpers import ROOT, read_metrics
from torch.testing import assert_close

import data
import probe
import train
from model import GPT
from support import device
from train import Config

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
TASK = data.make_task(data.TaskConfig(n_entities=10, n_relations=100))
BATCHES = list(data.iterate_batches(TASK, 32, seed=0, epochs=1))


@pytest.mark.parametrize("device_name", DEVICES)
@pytest.mark.parametrize(
    "flags",
    [{}, {"optimizer": "adam"}, {"untied": True, "n_layers": 2, "n_heads": 2}, {"vocab": "used"}],
    ids=str,
)
def test_run_makes_the_reference_loops_updates(flags, device_name):
    common = dict(n_entities=12, n_relations=500, d_model=32, weight_decay=0.1, epochs=6)
    config = Config(device=device_name, warmup_steps=10, amp=False, **common, **flags)
    task = data.make_task(config)
    initial = train.build(config, task)[0].cpu()
    expected = reference.copy_weights(initial)
    optimizer_class = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
    optimizer = optimizer_class(expected.values(), lr=1e-4, weight_decay=0.1)
    warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 10))
    for batch in data.iterate_batches(task, 64, seed=0, epochs=6):
        reference.train_step(expected, optimizer, batch, config.n_heads)
        warmup.step()

    run_directory, rows = train.train(config)
    weights = torch.load(run_directory / "ckpt.pt", weights_only=True)["model"]
    for name, start in initial.named_parameters():
        error = weights[name] - expected[name]
        assert error.norm() < 1e-3 * (expected[name] - start).norm(), name

    def compute_logits(facts):
        return reference.compute_last_logits(
            weights, facts.prompts, facts.last_positions, config.n_heads
        )

    for facts, metric in ((task.train, "train_acc"), (task.held_out["comp"], "comp_acc")):
        is_correct = compute_logits(facts).argmax(-1) == facts.answers
        assert rows[-1][metric] == pytest.approx(is_correct.double().mean().item())
    probs = compute_logits(task.held_out_analogy).softmax(-1)
    expected_prob = probs[0, task.held_out_analogy.answers[0]].item()
    assert rows[-1]["analogy_prob"] == pytest.approx(expected_prob, rel=1e-3)


@pytest.mark.parametrize("device_name", DEVICES)
@pytest.mark.renders
def test_main_command_learns_the_analogy(run_cli, device_name):
    """The learning rate is constant, so these are the first 24 of the README command's epochs."""
    command = f"train.py --n_entities 20 --weight_decay 0.1 --epochs 24 --device {device_name}"
    exit_code, stdout, _ = run_cli(command)
    assert exit_code == 0 and stdout.count("by step") == 3
    rows = read_metrics("runs/001")
    last = rows[-1]
    assert [row["step"] for row in rows[:8]] == [0, 25, 50, 75, 100, 115, 133, 154]
    assert last["step"] == 576
    assert min(last["train_acc"], last["comp_acc"], last["analogy_acc"]) >= 0.99
    assert rows[0]["energy"] == pytest.approx(2, abs=0.15)
    assert min(row["energy"] for row in rows) < 1.25
    assert last["energy"] < last["energy_null"]
    assert Path("runs/001/dynamics.png").read_bytes().startswith(b"\x89PNG")


def create_small_gpt(n_layers=1):
    torch.manual_seed(0)
    return GPT(TASK.vocab_size, 16, n_layers, 1, True, 100.0)


def assert_matches_sgd_loop(fit, before_step=lambda weights: None, **options):
    model = create_small_gpt()
    expected = reference.copy_weights(model)
    list(
        fit(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), BATCHES, lambda _: 0.1, **options)
    )
    optimizer = torch.optim.SGD(expected.values(), 0.1, 0.9)
    for prompts, answers, last_positions in BATCHES:
        optimizer.zero_grad()
        logits = reference.compute_last_logits(expected, prompts, last_positions)
        F.cross_entropy(logits, answers).backward()
        before_step(expected.values())
        optimizer.step()
    assert_close(dict(model.named_parameters()), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_fit_accepts_sgd(accumulate):
    assert_matches_sgd_loop(train.fit, accumulate=accumulate)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_fit_accepts_gradient_clipping(accumulate):
    source = (ROOT / "train.py").read_text()
    assert source.count("optimizer.step()") == 1
    clip = "torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)"
    namespace = {"__name__": "train"}
    exec(source.replace("optimizer.step()", f"{clip}; optimizer.step()"), namespace)

    def clip_reference(weights):
        assert torch.nn.utils.clip_grad_norm_(weights, 0.05) > 0.05

    assert_matches_sgd_loop(namespace["fit"], clip_reference, accumulate=accumulate)


def test_hooks_observe_and_replace_outputs_during_training():
    model = create_small_gpt(n_layers=2)
    shapes = []

    def zero_output(module, args, output):
        shapes.append(output.shape)
        return 0 * output.detach()

    model.blocks[0].register_forward_hook(zero_output)
    before = copy.deepcopy(model.blocks.state_dict())
    list(train.fit(model, torch.optim.SGD(model.parameters()), BATCHES[:1], lambda _: 0.1))
    after = model.blocks.state_dict()
    assert shapes == [(32, 3, 16)]
    assert {name[0] for name in before if not torch.equal(before[name], after[name])} == {"1"}


def test_hook_on_attention_does_not_see_or_change_the_probed_weights():
    model = create_small_gpt()
    expected = train.measure(model, TASK, 8)["attention"]
    model.blocks[0].attention.register_forward_hook(lambda _, __, output: output + torch.ones(16))
    assert train.measure(model, TASK, 8)["attention"] == expected


def test_new_parameter_is_not_treated_as_the_embedding(monkeypatch):
    original_init = GPT.__init__

    def init_with_positions(self, **model_args):
        original_init(self, **model_args)
        self.pos_embedding = torch.nn.Parameter(torch.zeros(3, 8))

    monkeypatch.setattr(GPT, "__init__", init_with_positions)
    config = Config(d_model=8, weight_decay=0.1, table_decay=10, device="cpu")
    model, optimizer = train.build(config, TASK)
    decays = {
        param: group["weight_decay"]
        for group in optimizer.param_groups
        for param in group["params"]
    }
    assert decays[model.embedding] == 1 and decays[model.pos_embedding] == 0.1
    rows = probe.analyze_mechanism(model, TASK)["alignment"]
    assert list(rows) == ["embedding_trained", "embedding_held_out"]


def test_data_seed_fixes_the_data_and_not_the_weights():
    configs = [Config(preset="wiring", data_seed=3, seed=seed, device="cpu") for seed in (0, 1)]
    expected = data.make_task(Config(preset="wiring", seed=3)).compute_checksum()
    tasks = list(map(data.make_task, configs))
    assert [task.compute_checksum() for task in tasks] == [expected] * 2
    assert not torch.equal(*(train.build(config, tasks[0])[0].embedding for config in configs))


def test_kept_step_is_the_run_that_stops_there(run_cli, assert_rejected, monkeypatch):
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)
    command = "train.py --n_entities 6 --d_model 8 --eval_interval 4"
    run_cli(f"{command} --epochs 9 --checkpoint_steps 0 3 --out_dir long")
    run_cli(f"{command} --epochs 3 --out_dir short")
    assert [row["step"] for row in read_metrics("long")] == [0, 3, 4, 8, 9]
    assert_close(*(probe.load(name).model.state_dict() for name in ("long/step_3", "short")))
    assert "at step 0" in run_cli("probe.py long/step_0")[1]
    assert_rejected(f"{command} --checkpoint_steps 500", "between 0 and 100")


def test_long_question_is_asked_in_parts(run_cli):
    run_cli("train.py --preset wiring --epochs 1")
    _, stdout, stderr = run_cli("train.py ask e1 r1 r2 r3 f")
    facts = [line.split(" has ")[0].split() for line in stderr.splitlines()[1:]]
    assert [fact[1:-2] for fact in facts] == [["r1", "r2"], ["r3"], ["f"]]
    assert [fact[0] for fact in facts[1:]] + stdout.split() == [fact[-1] for fact in facts]


def test_each_seed_has_its_own_weights():
    first, second, repeated = (
        train.build(Config(seed=seed), TASK)[0].embedding for seed in (0, 1, 0)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("ratio", [0, 1])
def test_empty_split_has_no_metrics(run_cli, monkeypatch, ratio):
    monkeypatch.setattr(probe, "DRAW_COUNT", 1)
    ratios = f"--comp_ood_ratio {ratio} --analogy_ood_ratio {ratio}"
    assert run_cli(f"train.py --n_entities 6 --d_model 8 --epochs 1 {ratios}")[0] == 0
    row = read_metrics("runs/001")[-1]
    for metric in ("comp_acc", "analogy_acc", "analogy_prob", "parallelism_held_out"):
        assert (metric in row) == bool(ratio)
    assert run_cli("probe.py")[0] == 0


def test_new_metric_is_stored_and_plotted(monkeypatch, mock_axes):
    original_measure = train.measure

    def measure(model, *args):
        table = model.embedding.detach()
        extra = {"a": table.double().numpy().std(), "b": table.numpy().std(), "a_null": table.std()}
        return original_measure(model, *args) | extra

    monkeypatch.setattr(train, "measure", measure)
    run_directory, rows = train.train(Config(n_entities=6, d_model=8, epochs=2, device="cpu"))
    assert probe.load(run_directory).history[-1][0] == rows[-1] == read_metrics(run_directory)[-1]
    assert "a_null" not in {call.args[0] for call in mock_axes.set_title.call_args_list}
    assert {"a", "b", "a_null", "training loss"} <= {
        call.kwargs["label"] for call in mock_axes.plot.call_args_list
    }


@pytest.mark.parametrize("lr", ["1000", "1e9"])
def test_divergence_stops_the_run(run_cli, lr):
    exit_code, _, stderr = run_cli(f"train.py --n_entities 6 --lr {lr}")
    assert exit_code == 2 and "diverged" in stderr.splitlines()[-1]
    assert torch.load("runs/001/ckpt.pt")["step"] == 0
    assert "NaN" not in Path("runs/001/metrics.jsonl").read_text()


@pytest.mark.parametrize(
    "accuracies, expected",
    [
        ([0, 1, 1], "by step 1 (epoch 1.0); final accuracy 1.000"),
        ([1, 1, 0, 1], "with later drops"),
        ([1, 0, 1, 1], "by step 2 (epoch 2.0); final"),
        ([0, 1, 0.5], "then lost; final accuracy 0.500"),
        ([0, 0.5, 0.98], "not reached"),
    ],
)
def test_summary_reports_later_drops(accuracies, expected):
    rows = [dict(step=step, epoch=step, x=x, train_acc=1) for step, x in enumerate(accuracies)]
    assert expected in train.describe_convergence(rows, "x", chance=0.1)


@pytest.mark.parametrize(
    "train_accuracies, probability, expected_step",
    [([0, 0, 0], 0.9, None), ([1, 1, 1], 0.15, None), ([0, 1, 1], 0.9, 1), ([1, 0, 1, 1], 0.9, 0)],
)
def test_lucky_guess_is_not_convergence(train_accuracies, probability, expected_step):
    rows = [
        dict(step=step, train_acc=accuracy, analogy_acc=1, analogy_prob=probability)
        for step, accuracy in enumerate(train_accuracies)
    ]
    row = train.find_convergence_row(rows, "analogy_acc", chance=0.1) or {}
    assert row.get("step") == expected_step


@pytest.mark.parametrize(
    "flags, expected",
    [
        (dict(cpu_amp=True), True),
        (dict(cpu_amp=True, amp=False), False),
        (dict(cpu_amp=True, preset="wiring"), False),
        (dict(cpu_amp=False), False),
    ],
)
def test_cpu_autocast_needs_both_flags_and_a_large_step(monkeypatch, flags, expected):
    requests = []

    def record_request(target, enabled):
        requests.append(enabled)
        return device.create_autocast(target, enabled)

    monkeypatch.setattr(train, "create_autocast", record_request)
    train.train(Config(epochs=0, eval_facts=1, device="cpu", **flags))
    assert requests == [expected]


def test_small_run_is_independent_of_thread_count_and_restores_it():
    results = []
    for thread_count in (3, 1):
        torch.set_num_threads(thread_count)
        results.append(
            train.train(Config(preset="wiring", epochs=1, eval_facts=64, device="cpu"))[1]
        )
        assert torch.get_num_threads() == min(thread_count, device.get_core_count())
    assert results[0] == results[1]


@pytest.mark.cuda
def test_cuda_graph_matches_eager_run():
    config = Config(device="cuda")
    task = data.make_task(config)
    updates = []
    for cuda_graph in (False, True):
        model, optimizer = train.build(config, task)
        start = model.embedding.detach().clone()
        batches = data.iterate_batches(task, config.batch_size, 0, 5)
        list(train.fit(model, optimizer, batches, lambda step: 1e-5 * step, cuda_graph=cuda_graph))
        updates.append(model.embedding.detach() - start)
    assert (updates[0] - updates[1]).norm() < 0.01 * updates[0].norm()
