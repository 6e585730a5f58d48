"""Load a Hugging Face causal language model, and hook the hidden states between its blocks.

Nothing here names an architecture. Hooks take the raw output of each block, whereas the last of the
model's own hidden_states is normalized.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from support import cli
from support.cli import UserError, flag
from support.device import DEVICE_HELP, DEVICES, get_memory_bytes, select_device

type Steering = tuple[int, Tensor]  # a layer, and the vector (d_model,) to add there

OPEN_MODEL = "HuggingFaceTB/SmolLM2-360M"


class ModelConfig(cli.BaseConfig):
    model: str = flag(OPEN_MODEL, "a Hugging Face causal language model, or its directory")
    dtype: str = flag(
        "float32",
        "how weights are stored: a 16-bit checkpoint's own type halves the memory",
        choices=("float32", "bfloat16", "float16"),
    )
    device: str = flag("auto", DEVICE_HELP, choices=DEVICES)
    out_dir: str = flag("", "for the figures and summary.json (default: a new one under runs/)")


@contextmanager
def report_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # the hub, the tokenizers and safetensors each have their own types
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"cannot load {name} ({cause}). Check the name and the network; for a gated model, "
            f"accept its licence and run `hf auth login`; or use the open {OPEN_MODEL}"
        ) from error


class AsFloat32(nn.Module):
    """Upcasts a weight whenever it is used. In 16 bits, logits near 800 would have steps of 4."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


class HookedCausalLM:
    def __init__(self, config: ModelConfig) -> None:
        """Load only the tokenizer, so that a bad prompt is rejected before any weights download."""
        cli.require_extra("transformers", "llm")
        import transformers

        transformers.logging.set_verbosity_error()
        name = os.path.expanduser(config.model)
        self.name = name
        self.device = select_device(config.device)
        self.dtype = getattr(torch, config.dtype)
        if os.path.exists(f"{name}/adapter_config.json"):
            raise UserError(f"{name} is an adapter; merge it first, with peft's merge_and_unload()")
        with report_load_errors(name):
            if config.model.startswith((".", "/", "~")) and not os.path.isdir(name):
                raise FileNotFoundError("no such directory")
            self.config = transformers.AutoConfig.from_pretrained(name)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
            sample = self.tokenizer("a", return_offsets_mapping=True)
            if not sample.input_ids or "offset_mapping" not in sample:
                raise ValueError("it has no tokenizer that reports character offsets")
        first_id = sample.input_ids[0]
        self.bos = [first_id] if first_id == self.tokenizer.bos_token_id else []
        # The hidden state at position 0 has many times the norm of the others. So a word is never
        # measured there: this token goes before it.
        start = self.tokenizer.bos_token or self.tokenizer.eos_token or "\n"
        self.start = self.bos or self.tokenize(start)[:1]
        if self.dtype not in (torch.float32, self.config.dtype):
            saved_dtype = str(self.config.dtype or torch.float32).removeprefix("torch.")
            raise UserError(
                f"--dtype {config.dtype} would round the weights of {name}, which are "
                f"{saved_dtype}, and so change its answers; use --dtype {saved_dtype}"
            )

    def load_weights(self) -> None:
        from transformers import AutoModelForCausalLM

        with report_load_errors(self.name):
            with torch.device("meta"):
                parameter_count = AutoModelForCausalLM.from_config(self.config).num_parameters()
            if parameter_count * self.dtype.itemsize > get_memory_bytes(self.device):
                raise MemoryError
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name, dtype=self.dtype, output_loading_info=True
            )
            model, report = loaded
            if report["missing_keys"]:  # which would be randomly initialized
                raise ValueError(f"its files lack {min(report['missing_keys'])}")
        self.model: Any = model.to(self.device)
        depth = getattr(self.config.get_text_config(), "num_hidden_layers", None)
        stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
        if not stacks:
            raise self.create_unsupported_error()
        self.blocks = stacks[0]
        for module in list(model.modules()):
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dtype != torch.float32:
                    register_parametrization(module, name, AsFloat32(), unsafe=True)
        with report_load_errors(self.name):
            self.inspect_architecture()

    @torch.no_grad()
    def inspect_architecture(self) -> None:
        """Run two texts that differ in their last token, to find the final norm and to check that
        the model is causal, which its class does not guarantee."""
        ids = self.tokenize("one two three")
        rows = torch.tensor([ids, ids[:-1] + ids[:1]], device=self.device)
        norms: list[nn.Module] = []
        with self.register_layer_hooks() as layers, ExitStack() as hooks:
            for module in set(self.model.modules()) - set(self.blocks.modules()):
                if "Norm" in type(module).__name__:
                    hooks.enter_context(module.register_forward_hook(lambda m, *_: norms.append(m)))
            self.model(rows, use_cache=False)
        if not norms or [x.shape[:-1] for x in layers] != [rows.shape] * (len(self.blocks) + 1):
            raise self.create_unsupported_error()
        self.norm = norms[-1]
        first, second = layers[-1][:, :-1]
        if ((first - second).norm(dim=-1) > 1e-4 * first.norm(dim=-1)).any():
            raise UserError(f"{self.name} is not causal: a later token changes an earlier state")

    def create_unsupported_error(self) -> UserError:
        return UserError(
            f"the logit lens cannot reproduce the logits of {self.name} "
            f"({self.config.model_type}): it needs one stream through blocks, a norm and the head"
        )

    @contextmanager
    def register_layer_hooks(self, steering: Sequence[Steering] = ()) -> Iterator[list[Tensor]]:
        """Yield a list that receives each layer's hidden states (batch, seq_len, d_model).
        steering[i] applies to the last position of row i."""
        layers: list[Tensor] = []

        def record_states(x: Tensor) -> None:
            for row, (layer, vector) in enumerate(steering):
                if layer == len(layers):
                    x[row, -1] += vector.to(x.device)
            layers.append(x.clone())

        def pre_hook(block: nn.Module, args: Any, kwargs: Any) -> None:
            record_states(args[0] if args else kwargs["hidden_states"])

        def hook(block: nn.Module, args: Any, output: Any) -> None:
            record_states(output[0] if isinstance(output, tuple | list) else output)

        with ExitStack() as stack:
            stack.enter_context(
                self.blocks[0].register_forward_pre_hook(pre_hook, with_kwargs=True)
            )
            for block in self.blocks:
                stack.enter_context(block.register_forward_hook(hook))
            yield layers

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def check_length(self, length: int) -> None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", 0)
        if limit and length > limit:
            raise UserError(f"the prompt is too long: {length} tokens, and the limit is {limit}")
