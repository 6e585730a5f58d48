"""Time the scripts, and print Markdown tables.

    scripts         each feature at one size and at ten times that, by command and by import
    steps           each training step beside its arithmetic at the machine's best rate
    plain           train.py beside tests/reference.py
    seeds           20 seeds of the wiring preset in a sweep, beside one alone
    demonstrations  ERD beside the GPT baseline, as the examples grow from 1 to 8
    gpu             training on CUDA, with and without a CUDA graph

Run it on a quiet Linux machine.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EPOCHS = {10: 100, 20: 100, 60: 3}  # by entities; 3 epochs of 60 have about as many steps as 20's

GPT2 = "--model openai-community/gpt2"
# {n} is the size and {s} is 1 or 10. A stage may use a folder that an earlier one made.
STAGES = [
    ("analogy facts", "data.py --n_entities {n}", (60, 130)),  # facts grow as the cube
    ("relation corpus", "data.py relations --corpus paper --n_graphs {n}", (16_000, 160_000)),
    ("training", "train.py --epochs {n} --seed 200 --out_dir a{s}", (100, 1000)),
    ("wiring", "train.py --preset wiring --epochs {n} --seed 200 --out_dir w{s}", (9, 90)),
    (
        "your own graph",
        "train.py --graph {n}.csv --pairs {n}_pairs.csv --epochs 5 --out_dir g{s}",
        (10, 100),
    ),
    ("probing, 20 and 200 entities", "probe.py g{s}", (1, 10)),
    ("a question", "train.py ask 'a3 f' --run g{s}", (1, 10)),
    ("training", "relations.py --n_graphs {n} --seed 200 --out_dir r{s}", (3200, 32_000)),
    ("fine-tuning", "relations.py --corpus paper --epochs 0 --finetune_steps {n}", (100, 1000)),
    ("generation", "relations.py ask --run r1 < {n}.txt", (10, 100)),
    ("training", "erd.py --steps {n} --seed 200", (50, 500)),
    ("training", "arc.py train --data re_arc --steps {n} --seed 200", (100, 1000)),
    ("solving", "arc.py solve --run shipped --tasks {n}.json", (1, 10)),
    ("a sweep", "sweep.py --epochs 5 --seed $(seq {n}) --out_dir s{s}", (2, 20)),
    ("prompts", f"llm_probe.py {GPT2} --n_controls {{n}}", (10, 100)),
    ("word pairs", f"llm_probe.py words {GPT2} {{n}}_words.txt", (12, 120)),
]


def timed(command, folder=None):
    """Seconds, and peak megabytes of its largest process, of one script's command line."""
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        line = f'exec "{sys.executable}" "{ROOT}"/{command}'
        process = subprocess.Popen(line, shell=True, cwd=folder or scratch, **quiet)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {command}")
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def call(command, folder):
    """Seconds of the same command through its module, in this process."""
    command, _, typed = command.partition(" < ")
    words = subprocess.check_output(f"printf '%s\\n' {command}", shell=True, text=True)
    sys.argv = words.splitlines()
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    module = importlib.import_module(Path(sys.argv[0]).stem)
    out = io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        sys.stdin = io.StringIO(Path(typed).read_text() if typed else "")
        start = time.perf_counter()
        module.main(*sys.argv[1:] if module.__name__ == "reference" else ())
        return time.perf_counter() - start


def notebook():
    """A process that lives on, as a notebook's does."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def make_inputs(folder):
    """In a process of its own: a child's peak memory is never less than its parent's."""
    code = """if True:
        import json, random, arckit.data
        from arc_agi.tasks import generate_task
        from pathlib import Path
        random.seed(0)
        tasks = sorted(arckit.data.get_data_json("arcagi")["train"].items())
        Path("re_arc").mkdir()
        for name, _ in tasks[:40]:
            generate_task(50, 0.25, False, Path(f"re_arc/{name}.json"))
        for n in (1, 10):
            json.dump(dict(tasks[200 : 200 + n]), open(f"{n}.json", "w"))
        for n in (10, 100):
            Path(f"{n}.txt").write_text("Al is the son of Bo. Bo is the father of\\n" * n)
            edges = [(s, r, t) for r in range(12) for s, t in enumerate(random.sample(range(n), n))]
            rows = (f"{c}{s},r{r},{c}{t}\\n" for c in "ab" for s, r, t in edges)
            Path(f"{n}.csv").write_text("".join(rows))
            Path(f"{n}_pairs.csv").write_text("".join(f"a{i},b{i}\\n" for i in range(n)))
        for n in (12, 120):
            Path(f"{n}_words.txt").write_text("".join(f"{2 * i} {2 * i + 1}\\n" for i in range(n)))
    """
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=env, check=True)


def scripts(args):
    header("feature", "command", "n", "by command", "ten times", "by import", "ten times")
    with tempfile.TemporaryDirectory() as root, notebook() as kernel:
        (first := Path(root, "command")).mkdir()
        make_inputs(first)
        second = shutil.copytree(first, Path(root, "import"))
        kernel.submit(call, "train.py --epochs 1", second).result()  # PyTorch loads the rest
        for stage, command, sizes in STAGES:
            lines = [command.format(n=n, s=s) for n, s in zip(sizes, (1, 10), strict=True)]
            cells = ["{:.1f} s, {:.0f} MB".format(*timed(line, first)) for line in lines]
            cells += [f"{kernel.submit(call, line, second).result():.1f} s" for line in lines]
            shown = re.sub(r" --(out_dir|seed 200).*", "", command).format(n="n", s="n")
            row(stage, f"`{shown}`", ", ".join(map(str, sizes)), *cells)


def seeds(args):
    header("one run alone", "20 in a sweep", "in lone runs")
    sweep, lone = "sweep.py wiring", "train.py --preset wiring"
    before, many, after = (timed(f"{x} --device {args.device}")[0] for x in (lone, sweep, lone))
    row(f"{before:.1f} s, {after:.1f} s", f"{many:.0f} s", f"{2 * many / (before + after):.1f}")


def steps(args):
    """A step's floor is its matrix products, at the best rate of a large one in its precision."""
    sys.path.insert(0, str(ROOT))
    import torch
    from numpy.random import RandomState
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    import arc
    import data
    import erd
    import relations
    import train
    from arc_agi import batches as cell_batches
    from arc_agi import pretrain
    from support import optimizers
    from support.device import create_autocast, select_device, use_single_thread

    device = select_device(args.device)

    def seconds(work, calls):
        """The median of five rounds, after one to warm up."""
        rounds = []
        for _ in range(6):
            start = time.perf_counter()
            for _ in range(calls):
                work()
            getattr(torch, device.type).synchronize()
            rounds.append((time.perf_counter() - start) / calls)
        return statistics.median(rounds[1:])

    def best_rate(amp):
        n = 8192 if device.type == "cuda" else 1536
        with create_autocast(device, amp):
            x = torch.randn(n, n, device=device)
            x = x @ x / n  # now in the precision at hand
        return 2 * n**3 / seconds(lambda: x @ x, 3)

    def analogy(**flags):
        config = train.Config(device=args.device, **flags)
        task = data.make_task(config)
        batches = data.iterate_batches(task, config.batch_size, 0, epochs=10**6)
        model, optimizer = train.build(config, task)
        is_small = train.is_small_workload(config, model)
        amp = device.type == "cuda" or (config.cpu_amp and not is_small)
        return model, optimizer, batches, dict(amp=amp, settings=use_single_thread(is_small))

    def other(config, model, batches):
        optimizer = optimizers.create_optimizer(
            config.optimizer, model, config.weight_decay, amp=True
        )
        return model, optimizer, batches, dict(amp=True)

    def text(**flags):
        config = relations.Config(device=args.device, **flags)
        corpus = data.make_corpus(config)
        batches = corpus.iterate_pretraining(config.batch_size, epochs=10**6, start=6001)
        batches = itertools.repeat(next(batches))  # of one length, as its arithmetic is counted
        return other(config, relations.build_model(config, corpus), batches)

    def grids(config, *shape):
        rng = RandomState(0)
        batches = iter(lambda: tuple(torch.tensor(rng.randint(10, size=(2, *shape)))), None)
        return other(config, erd.build_model(config), batches)

    def pointer(optimizer, side, tasks, pairs, asked):
        config = arc.Config(device=args.device, optimizer=optimizer)
        grid = RandomState(0).randint(10, size=(side, side))
        cells = [cell_batches.extract_pair_features(config, [(grid, grid)] * pairs)] * tasks
        drawn = iter(lambda: cell_batches.stack_cells(cells, [range(10)] * tasks, asked), None)
        return other(config, pretrain.build_model(config), drawn)

    on_device, paper = dict(device=args.device), relations.PRESETS["paper"]
    paper_rows = 882 if device.type == "cuda" else 16
    header("step", "time", "GFLOP", "best rate, GFLOP/s", "time / floor")
    for name, make in {
        "`train.py`": analogy,
        "`train.py --n_layers 4`": lambda: analogy(n_layers=4),
        "`train.py --preset wiring`": lambda: analogy(**train.WIRING),
        "`relations.py`": text,
        "`relations.py --preset memorize`": lambda: text(**relations.PRESETS["memorize"]),
        f"the paper preset, {paper_rows} rows": lambda: text(**paper | {"batch_size": paper_rows}),
        "`erd.py`": lambda: grids(erd.Config(**on_device), 8, 4, 6, 5),
        "`arc.py train`, 12x12": lambda: pointer("muon", 12, 3, 3, 3),
        "test-time training, 12x12": lambda: pointer("adamw", 12, 1, 2, 2),
        "test-time training, 30x30": lambda: pointer("adamw", 30, 1, 2, 1),
    }.items():
        model, optimizer, batches, options = make()
        settings = options.pop("settings", contextlib.nullcontext())
        batch = tuple(tensor.to(device) for tensor in next(batches))
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            torch.autograd.grad(
                model.loss(batch), [w for w in model.parameters() if w.requires_grad]
            )
        flops = counter.get_total_flops()
        run = train.fit(model, optimizer, batches, lambda _: 1e-4, **options)
        with settings:
            took = seconds(run.__next__, min(200, 2 + int(2e10 / flops)))
        rate = best_rate(options["amp"])
        ratio = f"{took * rate / flops:.1f}"
        row(name, f"{took * 1e3:.1f} ms", f"{flops / 1e9:.1f}", f"{rate / 1e9:.0f}", ratio)


def plain(args):
    """The two take turns, so that both meet the same conditions."""
    header(
        "entities", "layers", "epochs", "plain loop", "train.py", "`--vocab used`", "peak memory"
    )
    for entities in args.entities:
        for layers in args.layers:
            epochs = EPOCHS[entities]
            ours = f"train.py --n_entities {entities} --n_layers {layers} --epochs {epochs}"
            ours += f" --weight_decay 0.1 --device {args.device}"
            theirs = f"tests/reference.py {entities} {layers} {epochs} {args.device}"
            commands = [theirs, ours, f"{ours} --vocab used"]
            rounds = [[timed(command) for command in commands] for _ in range(args.repeats)]
            slow, *fast = (statistics.median(r[i][0] for r in rounds) for i in range(3))
            ratios = [f"{seconds:.1f} s ({slow / seconds:.1f}x)" for seconds in fast]
            memory = f"{max(r[1][1] for r in rounds):.0f} MB"
            row(entities, layers, epochs, f"{slow:.1f} s", *ratios, memory)


def demonstrations(args):
    """One pass of the loss over n examples and a query of 30x30, at the poster's size."""
    sys.path.insert(0, str(ROOT))
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    import erd
    from figures import style
    from support.device import create_autocast, disable_malloc_trim

    disable_malloc_trim()
    size = dict(d_model=256, n_heads=8, encoder_layers=4, decoder_layers=4, device=args.device)
    kinds = {
        "GPT baseline": dict(model="gpt"),
        "ERD": dict(decoder="autoregressive", translation="mean", positions="2d"),
    }
    kinds["ERD, one pass"] = {}
    costs = {name: [] for name in kinds}
    header("examples", *kinds, "GPT / ERD")
    for n in range(1, 9):
        for name, flags in kinds.items():
            model = erd.build_model(erd.Config(**size | flags))
            grids = torch.randint(10, (1, n + 1, 30, 30), device=args.device)
            with torch.no_grad(), create_autocast(grids.device, enabled=True):
                model.loss((grids[:, :1], grids[:, :1])).item()
                start = time.perf_counter()
                model.loss((grids, grids)).item()
                seconds = time.perf_counter() - start
            with FlopCounterMode(display=False) as counter:  # on "meta" nothing is computed
                model.to("meta").loss((grids.to("meta"),) * 2)
            costs[name].append((seconds, counter.get_total_flops() / 1e9))
        gpt, ours, _ = now = [cost[-1] for cost in costs.values()]
        ratios = f"{gpt[0] / ours[0]:.1f}x, {gpt[1] / ours[1]:.1f}x"
        row(n, *(f"{seconds:.2f} s, {flops:.0f} GFLOP" for seconds, flops in now), ratios)
    axes = style.create_axes("The cost of reading examples of 30x30 cells", 2, 2, (4.8, 3.4))
    for i, (ax, unit) in enumerate(zip(axes, ("seconds", "GFLOP"), strict=True)):
        for k, (name, cost) in enumerate(costs.items()):
            ax.plot(range(1, 9), [c[i] for c in cost], style.get_line_format(k), label=name)
        ax.set(xlabel="examples", ylabel=f"{unit} for one pass", ylim=0)
        ax.legend()
    style.save_figure(axes, Path("demonstrations.png"))


def gpu(args):
    header("whole process", "`--cuda_graph false`", "`--cuda_graph true`")
    for command in ("train.py", "train.py --preset wiring", "erd.py", "relations.py"):
        lines = (f"{command} --device cuda --cuda_graph {flag}" for flag in ("false", "true"))
        row(f"`{command}`", *(f"{timed(line)[0]:.1f} s" for line in lines))
    print()
    header("by import, after a first run", "seconds")
    ours = "train.py --weight_decay 0.1 --epochs {} --device cuda --cuda_graph "
    with tempfile.TemporaryDirectory() as folder, notebook() as kernel:
        for command in ("tests/reference.py 20 1 {} cuda", ours + "false", ours + "true"):
            _, took = (kernel.submit(call, command.format(n), folder).result() for n in (1, 100))
            row(f"`{command.format(100)}`", f"{took:.2f}")
    print()
    steps(argparse.Namespace(device="cuda"))


def main():
    tables = {f.__name__: f for f in (scripts, steps, plain, seeds, demonstrations, gpu)}
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("table", nargs="?", default="plain", choices=tables)
    parser.add_argument("--entities", type=int, nargs="+", default=[*EPOCHS], choices=EPOCHS)
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    tables[args.table](args)


if __name__ == "__main__":
    main()
