"""Score matches.csv beside a bag of tokens and SciPy's quadratic_assignment. Needs scipy.

    python benchmarks/bench_graphs.py examples/families.csv benchmarks/families_answers.csv 0
    python benchmarks/bench_graphs.py GRAPH ALL_PAIRS 0.3
    python benchmarks/bench_graphs.py noisy noisy 0.4

The last argument is the fraction of the pairs that each method is given; the rest are scored.
`noisy` generates a wiring world of 20 entities a side. Each side loses 20% of its edges, and 10% of
the second side's get a random target.
"""

import io
import random
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import data
import train
from support import graphs, tables

SEEDS = range(5)


def generate_noisy_graph(rng, seed):
    task = data.make_task(
        data.TaskConfig(preset="wiring", n_entities=40, identity="none", seed=seed)
    )
    facts = []
    for source, relation, target in task.edges.tolist():
        if source >= 20 and rng.random() < 0.1:
            target = rng.randrange(20, 40)
        if rng.random() >= 0.2:
            facts.append([task.names[token] for token in (source, relation, target)])
    return facts, [[f"e{i}", f"e{i + 20}"] for i in range(20)]


def match_by_training(model, facts, known, seed):
    with TemporaryDirectory() as directory:
        flags = dict(model=model, seed=seed, out_dir=f"{directory}/run")
        for name, rows in {"graph": facts, "pairs": known}.items():
            if rows:
                flags[name] = f"{directory}/{name}.tsv"
                Path(flags[name]).write_text("\n".join(map("\t".join, rows)))
        run_directory, _ = train.train(train.Config(**flags), progress=False)
        return [
            (row["entity"], row["match"]) for row in tables.read_csv(run_directory / "matches.csv")
        ]


def match_by_scipy(facts, known, seed):
    """quadratic_assignment takes one matrix for each graph, so it counts edges of any relation."""
    import numpy as np
    from scipy.optimize import quadratic_assignment

    rng = np.random.default_rng(seed)
    sides = [
        rng.permutation(sorted(names)).tolist() for names in graphs.find_categories(facts, known)
    ]
    index = {name: i for side in sides for i, name in enumerate(side)}
    matrices = np.zeros((2, len(sides[0]), len(sides[0])))
    for source, _, target in facts:
        matrices[int(source in sides[1]), index[source], index[target]] += 1
    given = np.array([[index[name] for name in pair] for pair in known], int).reshape(-1, 2)
    result = quadratic_assignment(*matrices, options=dict(maximize=True, partial_match=given))
    return [(name, sides[1][i]) for name, i in zip(sides[0], result.col_ind, strict=True)]


def main(graph_file, pairs_file, fraction):
    methods = {
        "Transformer": partial(match_by_training, "gpt"),
        "bag": partial(match_by_training, "bag"),
        "quadratic_assignment": match_by_scipy,
    }
    for name, match in methods.items():
        scores = []
        start = time.perf_counter()
        for seed in SEEDS:
            rng = random.Random(seed)
            with redirect_stdout(io.StringIO()):
                if graph_file == "noisy":
                    facts, pairs = generate_noisy_graph(rng, seed)
                else:
                    facts, pairs = graphs.read_graph(graph_file, pairs_file)
                known = rng.sample(pairs, round(float(fraction) * len(pairs)))
                matches = set(map(frozenset, match(facts, known, seed)))
            scored = [pair for pair in pairs if pair not in known]
            scores.append(sum(frozenset(pair) in matches for pair in scored) / len(scored))
        seconds = (time.perf_counter() - start) / len(SEEDS)
        by_seed = ", ".join(f"{score:.2f}" for score in scores)
        print(f"{name}: {sum(scores) / len(scores):.2f} ({by_seed}), {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
