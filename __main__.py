"""The installed command: `nanoanalogy train --seed 1` is `python train.py --seed 1`.
`nanoanalogy lesson` copies the notebook into the current directory."""

import importlib
import sys
from pathlib import Path

cli = importlib.import_module("nanoanalogy.support.cli")  # this also works under `python -m`

SCRIPTS = ("train", "probe", "llm_probe", "relations", "erd", "arc", "sweep", "data")


def copy_lesson() -> None:
    path = Path("lesson.ipynb")
    if path.exists():
        raise cli.UserError(f"{path} already exists; move it to get a fresh copy")
    path.write_bytes((Path(__file__).parent / path).read_bytes())
    print(f"To open it: jupyter lab {path}")


def run_command() -> None:
    parser = cli.Parser(__doc__, prog="nanoanalogy")
    parser.add_argument(
        "script", choices=[*SCRIPTS, "lesson"], help="each script has its own --help"
    )
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).script
    if name == "lesson":
        parser.parse_args()  # it takes no arguments
        return copy_lesson()
    sys.argv[:2] = [f"nanoanalogy {name}"]
    importlib.import_module(f"nanoanalogy.{name}").main()


def main() -> None:
    cli.run_script(run_command)


if __name__ == "__main__":
    main()
