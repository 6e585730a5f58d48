"""Every script on a device other than the CPU, without a GPU.

A FakeDeviceTensor reports PyTorch's "meta" device, and computes on a wrapped CPU tensor. Like a
GPU tensor, it rejects NumPy and CPU operands. This detects a missing `.to(device)` or `.cpu()`, and
any transfer wrapped a step, which a CUDA graph could not capture. It does not test CUDA's kernels.
"""

import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, make_arc_task, read_metrics, write_json
from numpy.random import RandomState
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import arc
import data
import erd
import relations
import train
from arc_agi import pretrain, tasks
from support import device, optimizers

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
aten = torch.ops.aten
CPU = torch.device("cpu")
META = torch.device("meta")
INDEXING_OPS = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, wrapped):
        layout = dict(strides=wrapped.stride(), dtype=wrapped.dtype, device=META)
        tensor = cls._make_wrapper_subclass(cls, wrapped.shape, **layout)
        assert wrapped.dtype != torch.float64, "Apple GPUs have no float64"
        tensor.wrapped = wrapped
        return tensor

    def __deepcopy__(self, memo):
        copy = FakeDeviceTensor(self.wrapped.clone())
        return torch.nn.Parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs):
        raise NotImplementedError("only within FakeDeviceMode()")


class FakeDeviceMode(TorchDispatchMode):
    transfer_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        has_fake_input = any(isinstance(x, FakeDeviceTensor) for x in tensors)
        target = kwargs.get("device") or (META if has_fake_input else CPU)
        if not has_fake_input and target != META:
            return op(*args, **kwargs)
        if any(x.is_cpu and x.ndim for x in tensors):
            is_indexing = op in INDEXING_OPS and isinstance(args[0], FakeDeviceTensor)
            assert is_indexing or op in (aten._to_copy.default, aten.copy_.default), (
                f"{op} mixes devices"
            )
            self.transfer_count += 1
        self.transfer_count += target == CPU or op in (
            aten._local_scalar_dense.default,
            aten.nonzero.default,
        )
        inner = tree_map_only(FakeDeviceTensor, lambda x: x.wrapped, (args, kwargs))
        out = op(*inner[0], **inner[1] | ({"device": CPU} if "device" in kwargs else {}))
        if target == CPU or out is None:
            return out
        if op._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, FakeDeviceTensor, out)


@pytest.fixture
def fake_device(monkeypatch):
    monkeypatch.setattr(data, "IN_CONTEXT", 10)
    monkeypatch.setattr(relations, "TABLE_COUNT", 20)
    monkeypatch.setattr(erd, "TEST_TASK_COUNT", 6)
    monkeypatch.setattr(erd, "PLOTTED_TASK_COUNT", 2)
    monkeypatch.setattr(pretrain, "EVAL_BATCH_COUNT", 1)
    replacements = {
        device.select_device: lambda name: CPU if name == "cpu" else META,
        device.create_autocast: lambda *_, **__: torch.autocast("cpu", enabled=False),
    }
    for module in list(sys.modules.values()):
        for original, replacement in replacements.items():
            if vars(module).get(original.__name__) is original:
                monkeypatch.setattr(module, original.__name__, replacement)
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)

    def move_module(module, target):
        """Module.to would untie tied parameters, which it does not do on CUDA."""
        moved = {
            param: torch.nn.Parameter(param.detach().to(target)) for param in module.parameters()
        }
        for submodule in module.modules():
            parameters = submodule._parameters
            submodule._parameters = {name: moved.get(param) for name, param in parameters.items()}
        return module

    monkeypatch.setattr(torch.nn.Module, "cpu", lambda module: move_module(module, CPU))
    monkeypatch.setattr(torch.nn.Module, "to", move_module)
    with FakeDeviceMode() as mode:
        yield mode


GRID_FLAGS = "--d_model 8 --n_heads 1 --encoder_layers 1 --decoder_layers 1 --steps 2 --pairs 2"
TEXT_FLAGS = "--n_graphs 9 --d_model 8 --n_heads 2 --n_layers 1"
MODELS = ["", "--model gpt", "--decoder autoregressive --translation tokenwise --positions 1d"]


@pytest.mark.parametrize(
    "command",
    [
        "train.py --n_entities 6 --d_model 8 --epochs 2",
        f"train.py --graph {ROOT}/examples/families.csv --d_model 8 --epochs 1 --epoch_facts 64",
        f"relations.py {TEXT_FLAGS}",
        f"relations.py {TEXT_FLAGS} --corpus paper --n_eval 2 --n_templates 1 --finetune_steps 2"
        " --accumulate 2 --temperature 0.8",
        f"erd.py {GRID_FLAGS}",
    ],
    ids=lambda command: command.split()[0],
)
def test_run_matches_the_cpu_and_resumes(fake_device, run_cli, command):
    assert run_cli(f"{command} --out_dir cpu --device cpu")[0] == 0
    assert not fake_device.transfer_count
    assert run_cli(f"{command} --out_dir fake")[0] == 0
    assert fake_device.transfer_count
    last_row = read_metrics("fake")[-1]  # approx does not compare nested dicts
    expected = {k: x if k == "by_kind" else pytest.approx(x, abs=1e-4) for k, x in last_row.items()}
    assert read_metrics("cpu")[-1] == expected
    assert run_cli(f"{command} --out_dir cpu --resume")[0] == 0
    assert read_metrics("cpu")[-1] == expected


@pytest.mark.parametrize(
    "flags", [*(f"{GRID_FLAGS} {model}" for model in MODELS), "--d_model 8 --steps 2"]
)
def test_arc_answers_match_the_cpu(fake_device, run_cli, flags):
    write_json("pairs/a.json", make_arc_task(0, side=2)["train"] * 2)
    write_json("task.json", make_arc_task(0, side=2))
    assert run_cli(f"arc.py train {flags} --data pairs --batch_cells 20")[0] == 0
    solve = (
        "arc.py solve --tasks task.json --ttt_steps 1 --votes 1 --trees 0 --copies 2 --workers 1"
    )
    for name in ("cpu", "cuda"):
        assert run_cli(f"{solve} --device {name} --out_dir {name}")[0] == 0
    assert Path("cpu/submission.json").read_text() == Path("cuda/submission.json").read_text()


def iterate_models_and_batches():
    config = train.Config(n_entities=6, d_model=8, n_layers=2)
    task = data.make_task(config)
    yield train.build(config, task)[0], task.train
    config = relations.Config(n_graphs=9, d_model=8, n_layers=1)
    corpus = data.make_corpus(config)
    yield relations.build_model(config, corpus), next(corpus.iterate_pretraining(4, 1, 0))
    for flags in ({"patch": 3}, {"model": "gpt"}, {"decoder": "autoregressive", "positions": "1d"}):
        config = erd.Config(d_model=16, encoder_layers=1, decoder_layers=1, **flags)
        yield erd.build_model(config), data.sample_tasks([data.shift_down], 2, RandomState(0))
    pool = tasks.Pool([tasks.parse_task(make_arc_task(0), "").examples], pairs=2, max_side=9)
    config = arc.Config(d_model=8)
    yield pretrain.build_model(config), pool.draw_batch(50, config, RandomState(0))


@pytest.mark.parametrize("optimizer_name", optimizers.NAMES)
def test_training_step_has_no_transfers(fake_device, optimizer_name):
    for model, batch in iterate_models_and_batches():
        batches = [tuple(tensor.to(META) for tensor in batch)] * 2
        optimizer = optimizers.create_optimizer(optimizer_name, model, 0.1, False)
        count_before = fake_device.transfer_count
        assert list(train.fit(model, optimizer, batches, lambda _: 1)) == [0, 1, 2]
        assert fake_device.transfer_count == count_before


def test_fake_device_rejects_cpu_operands_and_counts_transfers(fake_device):
    tensor = torch.ones(2).to(META)
    with pytest.raises(AssertionError, match="mixes"):
        tensor + torch.ones(2)
    with pytest.raises(RuntimeError):
        tensor.numpy()
    count_before = fake_device.transfer_count
    assert tensor.sum().item() == 2
    assert fake_device.transfer_count == count_before + 1
