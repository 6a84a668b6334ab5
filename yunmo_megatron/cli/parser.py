"""The command line's grammar."""

from argparse import REMAINDER, ArgumentParser, Namespace
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from yunmo_megatron.config.recipe import built_in_recipes
from yunmo_megatron.errors import ConfigError, suggest

_PASSES_FLAGS_ON = ("train", "plan", "tune", "eval", "rehearse", "verify")
_OTHER_FLAGS = "Any other flag goes to Megatron, such as --data-path PREFIX, --save DIR and --train-iters N."

_EVAL_FLAGS = (
    "Name the datasets with --data-path PREFIX..., after CHECKPOINT. Other flags go to Megatron too, such as "
    "--seq-length N, --micro-batch-size N, --eval-iters N and those of the layout."
)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def parse_command_line(argv: list[str]) -> Namespace:
    """`args.handler` names the module and function; `args.flags` holds the words that are Megatron's."""
    parser = _Parser(prog="yunmo", description="Named patches for an unmodified megatron-core.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"yunmo {metadata.version('yunmo-megatron')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> ArgumentParser:
        epilog = _EVAL_FLAGS if name == "eval" else _OTHER_FLAGS if name in _PASSES_FLAGS_ON else None
        own = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        own.set_defaults(handler=(module, name.replace("-", "_")))
        return own

    for name, module, summary in (
        ("train", "training", "Pretrain, under torchrun or as one rank"),
        ("run", "training", "Apply the patches, then run your own Megatron script unchanged"),
        ("plan", "planning", "Show the patches, settings and memory that `train` would use"),
        ("tune", "training", "Autotune FLA's kernels for this card and recipe, and keep the result"),
    ):
        own = command(name, module, summary)
        _add_recipe_flags(own, trains=name != "run")
        if name == "run":
            own.add_argument("script", type=Path)
            own.add_argument("arguments", nargs=REMAINDER)
        elif name == "plan":
            own.add_argument("--device", choices=["cpu", "cuda", "gpu"], help="plan for this, whatever is here")
            own.add_argument(
                "--world-size", type=int, metavar="N", help="ranks; by default the fewest that fit the layout"
            )
            own.add_argument("--device-memory-gib", type=float, default=79.0, metavar="GIB", help="of one GPU (79)")
            own.add_argument("--gpus-per-node", type=int, default=8, metavar="N", help="for the traffic (8)")
            own.add_argument("--json", action="store_true")
        elif name == "tune":
            own.add_argument("--output", type=Path, metavar="FILE", help="by default the cache, where runs find it")
            own.add_argument("--missing-only", action="store_true", help="tune only kernels that have no preset")

    own = command("verify", "verifying", "Check that a job computes what the plain model does")
    _add_recipe_flags(own, trains=True)
    _add_verification_flags(own)

    own = command("rehearse", "rehearsing", "Run one rank of a large job on one device, and measure it")
    _add_recipe_flags(own, trains=True)
    _add_rehearsal_flags(own)

    own = command("eval", "evaluating", "Give a checkpoint's loss and perplexity on each of some datasets")
    own.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a --save folder, or one step in it")
    own.add_argument("--json", action="store_true")
    _add_recipe_flags(own, trains=True, evaluates=True)

    command("patches", "inspecting", "List the installed patches").add_argument("--json", action="store_true")
    command("explain", "inspecting", "Show a patch's options, targets and source changes").add_argument("name")
    command("doctor", "inspecting", "Check versions, devices and every patch's targets")

    own = command("prepare", "preparing", "Tokenize text, JSON Lines, CSV, TSV or Parquet into a Megatron dataset")
    own.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="files or folders")
    own.add_argument("--output", required=True, type=Path, metavar="PREFIX")
    own.add_argument("--tokenizer", default="bytes", metavar="NAME|DIR|bytes")
    own.add_argument("--text-key", metavar="KEY", help="the field or column that holds the text (text)")
    own.add_argument("--by-line", action="store_true", help="each line of a text file is a document")
    own.add_argument("--skip-bad-records", action="store_true", help="count them and go on")
    own.add_argument("--max-record-mib", type=int, default=64, metavar="MIB", help="the largest record (64)")

    own = command("import-hf", "importing", "Turn a Hugging Face model into a checkpoint and a recipe")
    own.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    own.add_argument("--output", required=True, type=Path, metavar="DIR")
    own.add_argument(
        "--set-config", action="append", default=[], metavar="FIELD=VALUE", help="as if config.json had it"
    )
    own = command("export-hf", "exporting", "Turn a checkpoint into a model that transformers loads")
    own.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a --save folder, or one step in it")
    own.add_argument("--output", required=True, type=Path, metavar="DIR")
    own.add_argument("--tokenizer", metavar="NAME|DIR|bytes", help="by default the one that the data had")
    own.add_argument("--recipe", metavar="NAME|FILE", help="describes a checkpoint that has no manifest")
    own.add_argument("--ignore-patch", action="append", default=[], metavar="NAME", help="export as if it was off")
    own.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="by default as stored")
    own.add_argument("--max-shard-gib", type=float, default=2.0, metavar="GIB")

    own = command("report", "reporting", "Plot one or several --metrics files")
    own.add_argument("files", nargs="+", type=Path, metavar="FILE")
    own.add_argument("--output", type=Path, default=Path("report.png"), metavar="IMAGE")

    if argv and not argv[0].startswith("-") and argv[0] not in commands.choices:
        raise ConfigError(f"Unknown command '{argv[0]}'. {suggest(argv[0], commands.choices)}")
    if argv[:1] == ["verify"] and "--against" in argv[:-1]:  # argparse would take a value such as --bf16 for a flag
        place = argv.index("--against")
        argv = [*argv[:place], f"--against={argv[place + 1]}", *argv[place + 2 :]]
    args, flags = parser.parse_known_args(argv)
    if flags and args.command not in _PASSES_FLAGS_ON:
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(flags)}")
    args.flags = flags
    return args


def _add_verification_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--blame", action="store_true", help="find the fewest patches, axes and flags that differ")
    parser.add_argument("--against", metavar="'FLAGS'", help="compare with the job as these flags change it")
    parser.add_argument("--shrink", action="store_true", help="cut the model to a few layers, experts and tokens")
    parser.add_argument("--script", type=Path, metavar="FILE", help="your own script, as `yunmo run` starts it")
    parser.add_argument("--steps", type=int, default=2, metavar="N", help="optimizer steps to compare (2)")
    parser.add_argument("--world-size", type=int, metavar="N", help="ranks to start; by default the fewest that fit")
    parser.add_argument("--json", action="store_true")


def _add_rehearsal_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--world-size", type=int, required=True, metavar="N", help="the job's ranks")
    parser.add_argument("--rank", type=int, metavar="R", help="by default the first of each pipeline stage")
    parser.add_argument("--timed-steps", type=int, default=1, metavar="N", help="more give steadier times (1)")
    parser.add_argument("--whole-steps", action="store_true", help="run all of a step's micro-batches")
    parser.add_argument("--gpus-per-node", type=int, default=8, metavar="N", help="for the projection (8)")
    for flag, default in (("--intra-node-bandwidth", 360.0), ("--inter-node-bandwidth", 45.0)):
        parser.add_argument(flag, type=float, default=default, metavar="GB/S", help=f"of one GPU ({default:g})")
    parser.add_argument("--latency-us", type=float, default=20.0, metavar="US", help="of one collective (20)")
    parser.add_argument("--json", action="store_true")


def _add_recipe_flags(parser: ArgumentParser, *, trains: bool, evaluates: bool = False) -> None:
    recipes = (
        "describes a checkpoint that has no manifest" if evaluates else f"built in: {', '.join(built_in_recipes())}"
    )
    parser.add_argument("--recipe", metavar="NAME|FILE", help=recipes)
    parser.add_argument("--patch", action="append", default=[], metavar="A,B", help="switch patches on")
    parser.add_argument("--no-patch", action="append", default=[], metavar="A,B", help="switch patches off")
    parser.add_argument(
        "--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="of engine, model, megatron or a patch"
    )
    if not evaluates:
        parser.add_argument("--metrics", type=Path, metavar="FILE", help="append one JSON object a step")
    parser.set_defaults(metrics=None, log_dir=None, verbose=False, keep_checkpoints=None)
    parser.set_defaults(on_bad_step=None, max_bad_steps=None, spike_sigmas=None, rollback_steps=None)
    if trains:
        parser.add_argument("--log-dir", type=Path, metavar="DIR", help="for Megatron's output (yunmo-logs/TIME)")
        parser.add_argument("--verbose", action="store_true", help="leave Megatron's output in the terminal")
    parser.add_argument(
        "--allow-change", action="append", default=[], metavar="A,B|all", help="resume although these differ"
    )
    parser.add_argument("--audit-interval", type=int, metavar="N", help="steps between comparisons of replicas (100)")
    parser.add_argument("--stall-seconds", type=float, metavar="N", help="end the job after so long without progress")
    parser.add_argument("--no-audit", action="store_true", help="compare neither batches nor weights between ranks")
    if not evaluates:
        _add_unattended_flags(parser)


def _add_unattended_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--on-bad-step", choices=["stop", "skip", "rollback"], help="at a step that is not finite, or at a spike"
    )
    parser.add_argument("--max-bad-steps", type=int, metavar="N", help="stop at so many in a row (5)")
    parser.add_argument("--spike-sigmas", type=float, metavar="X", help="how far above the noise a spike is (6)")
    parser.add_argument("--rollback-steps", type=int, metavar="N", help="also pass over so many earlier batches (0)")
    parser.add_argument("--keep-checkpoints", type=int, metavar="N", help="remove older ones, never the last good one")
