"""Look for the same geometry across the layers of a pretrained model, and then check whether the
model does analogy at all.

The paper shows one prompt on which the answer's probability rises as the energy falls. But in
every prompt of the paper the answer is also the last entity listed and the largest number, and
the counterparts whose energy it plots are adjacent. The controls here remove each of those cues.
"""

import itertools
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path

import support.openmp  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import data
import figures.llm
import probe
from data import Pair, Prompt
from llm import word_relations
from llm.hooked_model import HookedCausalLM, ModelConfig
from llm.lens import (
    EncodedPrompt,
    LensResult,
    encode_prompt,
    find_last_mention,
    run_lens,
    run_likeliest_spelling,
)
from support import cli, files
from support.cli import UserError, flag
from support.tables import Row, print_table

CHANCE = 0.5  # a control prompt leaves two entities of the second category to choose from
SELECTION_COUNT = 16  # further prompts, which choose the layers of a fall and are not scored
CONDITIONS = ("intact", "broken", "wrong_pair")
OUTPUTS = [
    "summary.json",
    "layers.png",
    "entities.png",
    "pca.png",
    "pca_layers.png",
    "controls.png",
]


class Config(ModelConfig):
    variant: int = flag(1, "which of the paper's four prompts to plot", low=1, high=4)
    n_entities: int = flag(3, "entities in each category of the paper's prompt", low=3, high=1000)
    prompt: str = flag("", "your own prompt instead; needs --target")
    target: str = flag("", "the text that should follow --prompt")
    pairs: tuple[str, ...] = flag((), "counterparts, as sun/nucleus (default: those joined by ~)")
    n_controls: int = flag(100, "random prompts for each of the three controls; 0 skips them")
    batch_size: int = flag(16, "prompts per forward pass", low=1)
    seed: int = flag(0, "seed of the control prompts")

    def validate(self) -> None:
        if bool(self.prompt.strip()) != bool(self.target.strip()):
            raise UserError("--prompt and --target go together, and neither may be empty")
        if len(self.changed_flags & {"prompt", "variant", "n_entities"}) > 1:
            raise UserError("--prompt, --variant and --n_entities each choose the prompt; give one")
        if self.n_controls % 2 or self.n_controls == 2:
            raise UserError("--n_controls must be even, and 0 or at least 4: prompts come in twins")


def parse_pair(text: str) -> Pair:
    source, _, target = map(str.strip, text.partition("/"))
    if not (source and target) or source == target:
        raise UserError(f"--pairs takes two different words joined by /, not {text!r}")
    return source, target


def choose_prompts(config: Config) -> tuple[dict[str, Prompt], str]:
    """Return the prompts to run by name, and the name of the one to plot."""
    prompts = {f"Prompt {k}": data.parse_prompt(*variant) for k, variant in data.VARIANTS.items()}
    for n in sorted({4, 5, 7, config.n_entities} - {3}):
        prompts[f"{n} entities"] = data.paper_prompt(n)
    chosen = (
        f"Prompt {config.variant}" if config.n_entities == 3 else f"{config.n_entities} entities"
    )
    text, target, *_ = prompts[chosen]
    if config.prompt:
        chosen = "Your prompt"
        prompts = {}
    pairs = list(map(parse_pair, config.pairs))
    prompt = prompts[chosen] = data.parse_prompt(
        config.prompt or text, config.target or target, pairs
    )
    if not prompt.pairs:
        raise UserError("the prompt joins no pair with ~; name some, as in --pairs sun/nucleus")
    for word in prompt.words:  # raises for a missing word, before any download
        find_last_mention(word, prompt.text, prompt.words)
    return prompts, chosen


def get_unit_vectors(lens: LensResult, pairs: list[Pair]) -> Tensor:
    """Return (2, layers, pairs, d_model): the sources, then their counterparts."""
    vectors = [torch.stack([lens.words[source], lens.words[target]]) for source, target in pairs]
    return F.normalize(torch.stack(vectors, dim=2), dim=-1)


def compute_energy(lens: LensResult, pairs: list[Pair]) -> tuple[Tensor, Tensor]:
    """Return the energy and its null by layer, on unit vectors as in train.py."""
    return probe.energy(*get_unit_vectors(lens, pairs))


def find_largest_fall(energies: list[float]) -> tuple[int, int]:
    """Return the two layers, from the middle on, between which the energy falls most."""
    spans = itertools.combinations(range(len(energies) // 2 - 1, len(energies)), 2)
    return max(spans, key=lambda span: energies[span[0]] - energies[span[1]])


def summarize_prompt(
    lm: HookedCausalLM, prompt: Prompt, encoded: EncodedPrompt, lens: LensResult
) -> Row:
    energy, null = compute_energy(lens, prompt.pairs)
    curves: Row = {"prob": lens.prob, "rank": lens.rank, "energy": energy}
    curves["energy_null"] = null if len(prompt.pairs) > 1 else None
    if prompt.stated:  # the only pairs that the authors count
        curves["energy_stated"] = compute_energy(lens, prompt.stated)[0]
    top_tokens = zip(*lens.next_token.topk(5), strict=True)
    return {
        "prompt": prompt.text,
        "start_token_added": encoded.starts_with_word,
        "target": lm.tokenizer.decode(encoded.target),
        "pairs": prompt.pairs,
        "layers": figures.style.get_layer_rows(curves),
        "top5": [
            {"token": lm.tokenizer.decode(token), "prob": p.item()} for p, token in top_tokens
        ],
    }


# Controls


def compute_mean_interval(values: Tensor) -> Row:
    mean = values.mean().item()
    radius = probe.Z_95 * values.std().item() / len(values) ** 0.5
    return {"mean": mean, "low": mean - radius, "high": mean + radius}


def measure_control(lm: HookedCausalLM, prompt: Prompt, lens: LensResult) -> Row:
    distractor = encode_prompt(lm, prompt._replace(target=prompt.distractor))[0].target[0]
    spoke_energy, spoke_null = compute_energy(lens, prompt.pairs[1:])  # spokes are never adjacent
    return {
        "accuracy": lens.rank[-1] == 1,
        "forced_choice": lens.prob[-1] > lens.next_token[distractor],
        "copy_last": re.findall(r"<e(\d)>\.", prompt.text)[-1] == prompt.target,
        "energy": compute_energy(lens, prompt.pairs)[0],
        "energy_stated": compute_energy(lens, prompt.stated)[0],
        "advantage": spoke_null - spoke_energy,
    }


def measure_condition(
    lm: HookedCausalLM, config: Config, condition: str, indices: range
) -> dict[str, Tensor]:
    """Return each measure as (twins,) or (twins, layers). Prompts 2k and 2k + 1 are not
    independent, so their mean is one sample."""
    prompts = [data.make_control_prompts(config.seed, index)[condition] for index in indices]
    rows: list[Row] = []
    for batch in itertools.batched(tqdm(prompts, condition), config.batch_size, strict=False):
        lenses = run_lens(lm, [encode_prompt(lm, prompt)[0] for prompt in batch], every_layer=False)
        rows += map(partial(measure_control, lm), batch, lenses, strict=True)
    table = torch.utils.data.default_collate(rows)
    return {key: values.double().unflatten(0, (-1, 2)).mean(1) for key, values in table.items()}


def run_controls(lm: HookedCausalLM, config: Config) -> Row:
    """Return each condition's means and intervals over random prompts."""
    count = config.n_controls
    selection = measure_condition(lm, config, "intact", range(count, count + SELECTION_COUNT))
    tables = {name: measure_condition(lm, config, name, range(count)) for name in CONDITIONS}
    intact = tables["intact"]
    gain = intact["advantage"] - tables["broken"]["advantage"]
    result: Row = {"n": count, "chance": CHANCE}
    result["copy_last"] = probe.compute_wilson_interval(intact["copy_last"])
    result["advantage_from_structure"] = compute_mean_interval(gain.mean(1))
    for condition, table in tables.items():
        row = {
            key: probe.compute_wilson_interval(table[key]) for key in ("accuracy", "forced_choice")
        }
        for key, metric in {"fall": "energy", "fall_stated": "energy_stated"}.items():
            peak, trough = find_largest_fall(selection[metric].mean(0).tolist())
            falls, intact_falls = [
                t[metric][:, peak] - t[metric][:, trough] for t in (table, intact)
            ]
            row[key] = compute_mean_interval(falls)
            row[f"{key}_lost"] = compute_mean_interval(intact_falls - falls)  # paired by prompt
        row["layers"] = {
            key: values.mean(0).tolist() for key, values in table.items() if values.ndim == 2
        }
        result[condition] = row
    return result


# The command line


def plot_figures(summary: Row, chosen: str, lens: LensResult, directory: Path) -> None:
    words = [word for side in zip(*summary["pairs"], strict=True) for word in side]
    texts = [summary["config"]["model"], summary["target"], *words]
    model, target, *names = figures.style.get_display_names(texts, max_length=60)
    shown = {chosen: summary | {"target": target}}
    figures.llm.plot_layers(shown, f"{model}, layer by layer", directory / "layers.png")
    by_layer = get_unit_vectors(lens, summary["pairs"]).transpose(0, 1).flatten(1, 2)
    # Without rounding, collinear points would have their rounding error as the second component.
    points = {layer: probe.pca(x).numpy().round(5) for layer, x in enumerate(by_layer)}
    two = {
        layer: points[layer]
        for layer in find_largest_fall([row["energy"] for row in summary["layers"]])
    }
    title = f"{model}, {chosen}: entities by PCA"
    figures.llm.plot_pca(two, names, title, directory / "pca.png")
    figures.llm.plot_pca(points, names, title, directory / "pca_layers.png")
    larger = {name: result for name, result in summary["prompts"].items() if "entities" in name}
    if larger:
        figures.llm.plot_layers(larger, f"{model}, with more entities", directory / "entities.png")
    if summary["controls"]:
        figures.llm.plot_controls(summary["controls"], model, directory / "controls.png")


def probe_prompts(config: Config) -> None:
    prompts, chosen = choose_prompts(config)
    lm = HookedCausalLM(config)
    spellings = {
        name: encode_prompt(lm, prompt, bool(config.prompt)) for name, prompt in prompts.items()
    }
    with files.lock_output_directory(
        config.out_dir, "llm_probe", OUTPUTS, "choose another --out_dir"
    ) as directory:
        lm.load_weights()
        lenses = {name: run_likeliest_spelling(lm, spellings[name]) for name in prompts}
        results = {name: summarize_prompt(lm, prompts[name], *lenses[name]) for name in prompts}
        print(f"{config.model}, {chosen}: {prompts[chosen].text}")
        print("Pairs:", ", ".join(map("/".join, prompts[chosen].pairs)))
        if results[chosen]["start_token_added"]:
            print("One of these starts the prompt, so their states are read after a start token.")
        for name, result in results.items():  # the paper's Figure 14
            score = "{target!r}: p {prob:.3g}, rank {rank}".format_map(
                result | result["layers"][-1]
            )
            print(
                f"{name:12} {score:26} top 5:",
                *map("{token!r} {prob:.2f} ".format_map, result["top5"]),
            )

        controls = run_controls(lm, config) if config.n_controls else {}
        if controls:
            print("Means and 95% intervals. Chance, and copying the last entity, both score 0.5.")
            print("A fall in energy indicates analogy only if the two other conditions lose it.")
            keys = [key for key in controls["intact"] if key != "layers"]
            table = {key: {name: controls[name][key] for name in CONDITIONS} for key in keys}
            print_table("measure", table, "z.3f")
        summary = results[chosen] | dict(config=asdict(config), controls=controls, prompts=results)
        plot_figures(summary, chosen, lenses[chosen][1], directory)
        files.write_json(directory / "summary.json", summary)
    print(f"Saved the figures and summary.json in {directory}")


def main() -> None:
    words_parser = cli.Parser(word_relations.__doc__, word_relations.Config)
    file_help = "a word list, or a directory of them (default: our own, which are model-labelled)"
    words_parser.add_argument("file", nargs="?", help=file_help)
    command, flags = cli.Parser(__doc__, Config).parse_command(words=words_parser)
    if command == "words":
        word_relations.main(**flags)
    else:
        probe_prompts(Config(**flags))


if __name__ == "__main__":
    cli.run_script(main)
