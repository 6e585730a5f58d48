"""Convert the config, the checkpoint and the manifest of formats 1 to 3 to the current format."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

type Record = dict[str, Any]

FORMAT = 4

# The features that pointer models read before runs named them. For each -, see
# arc_agi/retired_features.py.
CANDIDATES = """
cell.color cell.background ray.up_left ray.up ray.up_right ray.left ray.right ray.down_left ray.down
ray.down_right - frequency.1 frequency.2 frequency.-2 frequency.-1 neighbor.up_left neighbor.up
neighbor.up_right neighbor.left neighbor.right neighbor.down_left neighbor.down neighbor.down_right
- - - - - - - - end.top end.bottom end.left end.right - - - - flip.rows flip.columns flip.180
- - - - zoom.center overlay.2/6
overlay.3/6 overlay.4/6 overlay.6/6 overlay.bottom overlay.right mirror.rows mirror.columns
mirror.both mirror.diagonal period.first period.up period.down period.left period.right mode.row
mode.column mode.antidiagonal mode.diagonal mode.period mode.row_period mode.column_period
mode.mirror mode.rotation - - - - - - - - - box.flip_rows box.flip_columns box.center - box.mode -
touching.color
"""
SCALARS = """
cell.in_window diagonal.main diagonal.anti diagonal.odd closeness.up_left closeness.up
closeness.up_right closeness.left closeness.right closeness.down_left closeness.down
closeness.down_right - - - - - - - - between.diagonal between.column between.antidiagonal
between.row - - - - patch.log_size patch.log_height patch.log_width patch.tall patch.wide patch.line
- - - - - - patch.smallest patch.largest patch.second_largest patch.odd_size patch.solid
patch.unique_size patch.at_edge patch_row.first patch_row.last patch_row.middle patch_row.half
patch_row.odd patch_column.first patch_column.last patch_column.middle patch_column.half
patch_column.odd blob.log_size blob.log_height blob.log_width blob.tall blob.wide blob.line - - - -
- - blob.smallest blob.largest blob.second_largest blob.odd_size blob.solid blob.unique_size
blob.at_edge - - - - - - - - - - row.is_0 row.is_1 row.is_2 row.is_-1 row.is_-2 row.is_-3 row.middle
row.half row.position row.odd row.odd_from_end row.mod_3_is_0 row.mod_3_is_1 - - - row.uniform
column.is_0 column.is_1 column.is_2 column.is_-1 column.is_-2 column.is_-3 column.middle column.half
column.position column.odd column.odd_from_end column.mod_3_is_0 column.mod_3_is_1 - - -
column.uniform
"""

# For each script, the behavior of runs that were saved before these flags existed.
ADDED_FLAGS: dict[str, Record] = {
    "train": dict(cpu_amp=False, self_loops=True),
    "relations": dict(corpus="paper", qk_norm=0.0, falling=0.3, rope_base=10_000.0),
    "arc": dict(verify=True, candidates=CANDIDATES, scalars=SCALARS),
}

# Formats 1 to 3 stored no model type, and stored the constructor's arguments by position.
# The type is the first here whose marker is a key of the state dict.
GPT_ARGUMENTS = "vocab_size d_model n_layers n_heads tied rope_base init_std qk_norm"
MODEL_TYPES = {  # model_type: (marker, argument names)
    "GPT": ("blocks.0.attention_norm.weight", GPT_ARGUMENTS),
    "Bag": ("embedding", GPT_ARGUMENTS),
    "Baseline": ("gpt.embedding", "d_model n_heads n_layers"),
    "PointerModel": ("shut", "d_model n_layers n_loops n_candidates n_scalars n_group_types"),
    "ERD": (
        "places",
        "d_model n_heads encoder_layers decoder_layers patch flat tokenwise autoregressive",
    ),
}
RENAMED_PARAMETERS = {  # regular expression: replacement
    r"\.(attention|cross)\.(q|k|v|out)\.": r".\1.\2_proj.",
    r"\.cross\.": ".cross_attention.",
    r"^places$": "position_embedding",
    r"^previous\.": "color_embedding.",
    r"^source_norm\.": "encoder_norm.",
    r"^shut$": "gate_offset",
    r"\.tell\.": ".message_proj.",
    r"\.hear$": ".group_proj",
    r"\.near\.": ".depthwise_conv.",
}

RUN_FILES = "config.json metrics.jsonl ckpt.pt dynamics.png"
FORMAT_1_FILES = {  # by owner
    "train": f"{RUN_FILES} mechanism.png pca.png interventions.png interventions.json",
    "relations": f"{RUN_FILES} finetuned.pt summary.json lens.png",
    "erd": f"{RUN_FILES} summary.json examples.png geometry.png one_input.png",
    "arc": RUN_FILES,
    "sweep": "results.csv curves.csv curves.png final.png pca.csv pca.png",
}
LATER_FILES = " shape.png parts.png parts.json ladder.png meaning.png attention.png"
LATER_FILES += " matches.csv matches.png arithmetic.png"


def migrate_config(config: Record) -> Record:
    script = config.setdefault("script", "train")
    if "rows" in config:
        config["graph_json"] = config.pop("rows")
    # The last version that can train a run whose corpus has been replaced
    if config.get("corpus") == "families":
        config["last_version"] = "0.5.0"
    if script == "erd" and "n_rules" not in config:
        config["last_version"] = "0.6.0"
    return ADDED_FLAGS.get(script, {}) | config


def rename_parameter(name: str) -> str:
    for pattern, replacement in RENAMED_PARAMETERS.items():
        name = re.sub(pattern, replacement, name)
    return name


def migrate_checkpoint(checkpoint: Record) -> Record:
    if checkpoint.get("format") == FORMAT:
        return checkpoint
    old_state_dict = checkpoint["model"]
    model_type = next(name for name in MODEL_TYPES if MODEL_TYPES[name][0] in old_state_dict)
    argument_names = MODEL_TYPES[model_type][1].split()
    model_args = dict(zip(argument_names, checkpoint.pop("arguments"), strict=False))
    state_dict = {rename_parameter(name): tensor for name, tensor in old_state_dict.items()}
    checkpoint |= dict(model_type=model_type, model_args=model_args, model=state_dict)
    if "optimizer" not in checkpoint:  # finetuned.pt
        return checkpoint

    states = checkpoint["optimizer"]  # in the order of model.parameters()
    if "format" not in checkpoint:  # format 1 stored one list for each of Adam's tensors
        columns = zip(states["state_steps"], states["exp_avgs"], states["exp_avg_sqs"], strict=True)
        states = [
            dict(step=step, exp_avg=mean, exp_avg_sq=square) for step, mean, square in columns
        ]
    names = [name for name in state_dict if name != "unembedding" or not model_args["tied"]]
    checkpoint["optimizer"] = dict(zip(names, states, strict=True))
    checkpoint["optimizer_type"] = checkpoint.pop("optimizer_name", None)
    return checkpoint


def infer_manifest(directory: Path) -> Record:
    """Infer the manifest of format 1, or of a copy without hidden files. A user's directory has
    no owner."""
    owner = ""
    state = "unfinished"
    later_files = ""
    ignore_unreadable = suppress(OSError, ValueError, LookupError, TypeError)
    with ignore_unreadable:
        if re.match("index,.*,run,status", (directory / "results.csv").read_text("utf-8-sig")):
            owner = "sweep"
    with ignore_unreadable:
        config = json.loads((directory / "config.json").read_bytes())
        if config["format"] and "d_model" in config:
            owner = config.get("script", "train")
            later_files = LATER_FILES if config["format"] > 1 else ""
            last_row = json.loads((directory / "metrics.jsonl").read_bytes().splitlines()[-1])
            unit = "epoch" if "epochs" in config else "step"
            if last_row[unit] == config[f"{unit}s"]:
                state = "finished"
    names = FORMAT_1_FILES.get(owner, "") + later_files
    return dict(owner=owner, state=state, files=names.split())
