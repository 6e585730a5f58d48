"""The command line: config classes whose fields are flags, and one-line error messages."""

import argparse
import functools
import gc
import importlib.util
import itertools
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, NoReturn, dataclass_transform, get_args

import numpy as np

type Flags = dict[str, Any]

IS_INSTALLED = __name__ != "support.cli"  # imported through the package, not from a clone
print_once = functools.cache(print)  # for messages that a sweep would repeat for each run


class UserError(Exception):
    """An error in the user's input. run_script prints it as one line, without a traceback."""


def run_script(main: Callable[[], None]) -> None:
    gc.set_threshold(200_000)  # large libraries import faster with fewer collections
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` acts like Ctrl-C
    # The console's encoding may not be UTF-8.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        main()
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except (MemoryError, RuntimeError) as error:
        # torch.save wraps a MemoryError, and the CPU allocator has no exception class.
        description = repr([error, error.__context__])
        if "MemoryError" not in description and "DefaultCPUAllocator" not in description:
            raise
        sys.exit("error: out of memory; reduce the size of the model, the batch or the data")
    except KeyboardInterrupt:
        sys.exit(130)


def flag[T](
    default: T,
    help: str,
    low: float = 0,
    high: float = 2**32 - 1,
    choices: Sequence[T] = (),
    may_change: bool = False,
) -> T:
    """Return a config field that is also a command-line flag, unless help is empty.
    A number must lie in [low, high]. --resume may override the field only if may_change."""
    metadata = dict(help=help, low=low, high=high, choices=choices, may_change=may_change)
    return field(default=default, metadata=metadata)


@dataclass_transform(kw_only_default=True)
class BaseConfig:
    """A dataclass of flags. The command line and Python code both construct it with keywords.

    A field takes its keyword argument, or else the preset's value, or else its default.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    presets: ClassVar[dict[str, Flags]] = {}

    def __init_subclass__(cls) -> None:
        inherited = getattr(cls, "__dataclass_fields__", {})
        dataclass(cls, init=False)
        for name, config_field in inherited.items():  # a subclass may override only the default
            own_field = cls.__dataclass_fields__[name]
            own_field.metadata = own_field.metadata or config_field.metadata

    def __init__(self, **flags: Any) -> None:
        defaults = {config_field.name: config_field.default for config_field in fields(self)}
        if flags.keys() == defaults.keys():  # a copy, as from dataclasses.replace or config.json
            defaults = flags
        else:
            defaults |= self.get_defaults(flags)
        for name, value in (defaults | flags).items():
            setattr(self, name, self.check_flag(name, value))
        self.changed_flags = {name for name in flags if flags[name] != defaults[name]}
        self.validate()

    def get_defaults(self, flags: Flags) -> Flags:
        """Return the values that replace the fields' defaults, given the explicit flags."""
        preset = flags.get("preset") or self.get_implied_preset(flags)
        return self.presets[preset] | {"preset": preset} if preset in self.presets else {}

    def get_implied_preset(self, flags: Flags) -> str:
        return ""

    def validate(self) -> None:
        """Raise UserError for an invalid combination of flags."""

    def reject_flags(self, condition: str, *names: str) -> None:
        """Raise UserError if any of the named flags, which have no effect, was changed."""
        for name in self.changed_flags.intersection(names):
            raise UserError(f"--{name} has no effect {condition}")

    def check_flag(self, name: str, value: Any) -> Any:
        """Return value as a built-in type, or raise UserError if it is invalid for the flag."""
        if name not in self.__dataclass_fields__:
            raise UserError(f"{type(self).__name__} has no field {name!r}")
        if isinstance(value, np.generic | Path):
            value = str(value) if isinstance(value, Path) else value.item()
        config_field = self.__dataclass_fields__[name]
        flag_type = type(config_field.default)
        spec = config_field.metadata
        accepted_types = {float: (int, float), tuple: (list, tuple)}.get(flag_type, flag_type)
        if not isinstance(value, accepted_types):
            expected = f"of type {flag_type.__name__}"
        elif spec["choices"] and value not in (config_field.default, *spec["choices"]):
            expected = " or ".join(spec["choices"])
        elif flag_type in (int, float) and not spec["low"] <= value <= spec["high"]:  # or NaN
            expected = f"between {spec['low']} and {spec['high']}"
        else:
            return flag_type(value) if flag_type is tuple else value
        raise UserError(f"--{name} must be {expected}, not {value!r}")


def check_head_dim(d_model: int, n_heads: int, multiple: int = 2) -> None:
    if d_model % (multiple * n_heads):
        raise UserError(
            f"--d_model {d_model} divided by --n_heads {n_heads} must be a multiple of {multiple}, "
            "because RoPE rotates pairs of channels"
        )


def parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() in ("true", "yes", "1")


class Parser(argparse.ArgumentParser):
    """A parser that raises UserError. Its description is the first paragraph of docstring."""

    def __init__(self, docstring: str | None = "", config_class: Any = None, **options: Any):
        summary = (docstring or "").split("\n\n")[0]
        super().__init__(description=summary, allow_abbrev=False, **options)
        if config_class:
            self.add_flags(config_class)
        for previous, argument in itertools.pairwise(sys.argv):
            if not argument.strip():  # as from an unset shell variable; it would mean the default
                raise UserError(f"the argument after {previous} is empty")

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def add_flags(
        self, config_class: Any, multiple: bool = False, skip: Sequence[str] = ()
    ) -> None:
        """Add a flag for each field. With multiple, every flag takes a list of values."""
        for config_field in fields(config_class):
            help_text = config_field.metadata["help"]
            default = config_field.default
            if config_field.name in skip or not help_text:
                continue
            if "(default: " not in help_text:
                help_text += f" (default: {'none' if default in ('', ()) else default})"
            options: Flags = dict(
                type=type(default), choices=config_field.metadata["choices"] or None
            )
            if isinstance(default, bool):
                options = dict(type=parse_bool, nargs="?", const=True, metavar="true|false")
            if isinstance(default, tuple):
                item_type = get_args(config_field.type)[0]
                options = dict(type=item_type, nargs="+", action="append" if multiple else "extend")
            elif multiple:
                options |= dict(nargs="+", action="extend", const=None)
            options |= dict(default=argparse.SUPPRESS, help=help_text)
            self.add_argument(f"--{config_field.name}", **options)

    def parse_command(self, required: bool = False, **commands: Parser) -> tuple[str | None, Flags]:
        """Parse sys.argv. Return the name of the subcommand, if any, and the flags given."""
        first_argument = "".join(sys.argv[1:2])
        # Otherwise argparse would report the value of a mistyped flag as an unknown subcommand.
        if not first_argument.startswith("--") or first_argument == "--help" or required:
            subparsers = self.add_subparsers(dest="command", required=required)
            for name, parser in commands.items():
                summary = parser.description
                options: Flags = dict(docstring=summary, parents=[parser], add_help=False)
                subparsers.add_parser(name, help=summary, **options)
        flags = vars(self.parse_args())
        return flags.pop("command", None), flags


def create_ask_parser(docstring: str | None) -> Parser:
    parser = Parser(docstring)
    parser.add_argument("words", nargs="*", help="the prompt")
    parser.add_argument("--run", default="", help="a run directory (default: the newest finished)")
    return parser


def require_extra(module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        package = f'"nanoanalogy[{extra}]"' if IS_INSTALLED else f'-e ".[{extra}]" in the clone'
        raise UserError(f"{module} is not installed; run pip install {package}")
