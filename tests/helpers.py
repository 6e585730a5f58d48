"""Inputs and file utilities that several test modules use."""

import importlib
import json
import shutil
from pathlib import Path
from unittest import mock

from numpy.random import RandomState

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"


def copy_source(destination):
    for directory in ("support", "figures", "llm", "arc_agi", "examples"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / directory, Path(destination, directory), ignore=ignore)
    for path in [*ROOT.glob("*.py"), ROOT / "lesson.ipynb"]:
        shutil.copy(path, destination)


def mock_figures(set_attribute=setattr, package="figures"):
    """Replace every panel by one mock, which is returned, and every PNG by a few bytes."""
    ax = mock.MagicMock()
    files = importlib.import_module(f"{package}.style").files

    def create_axes(title, count, column_count, size):
        return [ax] * max(1, count)

    def save_figure(axes, path, shared_legend=False):
        files.write_result(path, b"a figure")

    for name in ("style", "analogy", "grids", "llm", "relations", "sweeps"):
        module = importlib.import_module(f"{package}.{name}")
        set_attribute(module, "create_axes", create_axes)
        set_attribute(module, "save_figure", save_figure)
    return ax


def write_json(path, content):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    Path(path).write_text(json.dumps(content))


def read_json(path):
    return json.loads(Path(path).read_text())


def read_metrics(run_directory):
    lines = Path(run_directory, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def make_arc_task(seed, side=3, test_count=1):
    """Return an ARC task, with two examples, whose rule flips the rows."""
    grids = RandomState(seed).randint(10, size=(2 + test_count, side, side))
    pairs = [{"input": grid.tolist(), "output": grid[::-1].tolist()} for grid in grids]
    return {"train": pairs[:2], "test": pairs[2:]}


def save_tiny_lm(directory, model_type="gpt2", options=None, adds_bos=False):
    """Save a Hugging Face model whose weights, including the norms', are all random.
    Its tokens are single characters and `>,`, which real tokenizers also merge."""
    import torch
    import transformers
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

    torch.manual_seed(0)
    sizes = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, intermediate_size=48)
    sizes |= dict(vocab_size=200, max_position_embeddings=256, bos_token_id=0, eos_token_id=0)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **options or {})
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(directory)

    tokens = ["<bos>", ">,", *map(chr, range(32, 127)), *map(chr, range(0x120, 0x120 + 103))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(">,|."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 0)])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<bos>")
    wrapped.save_pretrained(directory)
    return str(directory)
