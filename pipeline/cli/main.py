"""The `refit` command: its arguments, its help, and how a failure reaches the user.

A command NAME is conf/command/NAME.yaml, with its keys, and the function NAME(config), whose docstring is its help.
"""

import argparse
import ast
import difflib
import io
import logging
import os
import sys
import textwrap
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

from refit.pipeline.errors import ConfigError, RefitError, printable, redact

_HERE = Path(__file__).parent
_CONF = _HERE.parents[1] / "conf"

_MODULE_OF = {  # where each command's function is
    **dict.fromkeys(["publish", "pull"], "checkpoints"),
    **dict.fromkeys(["inspect", "report", "graph", "rollback", "pin", "gc"], "histories"),
    **dict.fromkeys(["serve", "status", "relay"], "services"),
    **dict.fromkeys(["follow", "check"], "servers"),
    **{"verify": "verify", "doctor": "doctor", "demo": "demo", "bench": "bench.command"},
}

_COMMON = """\
  uri=DIR | s3://BUCKET/PREFIX | gs://... | az://... | mooncake://HOST:PORT/PREFIX
  graph={graphs}
  seed=DIR                    a checkpoint that both sides have
  store.endpoint_url=URL      an S3 server other than AWS
  control.address=HOST:PORT   the control plane
  timeout_s=SECONDS           the deadline of every wait"""

_FLAGS = """\
  --cfg job [--resolve] [--package KEY]   print every key and its value, and run nothing
  --multirun                              run once for each combination of key=a,b,c
  --verbose                               log a line for each publish, install, snapshot and clean-up
  --config-dir DIR [--config-name NAME]   look in DIR for your own YAML files too
  --info [defaults | searchpath | ...]    show how the config was composed"""


def command_names() -> list[str]:
    return sorted(_MODULE_OF)


def own_keys(command: str) -> str:
    """The command's YAML file, whose comments say what its keys mean."""
    lines = (_CONF / "command" / f"{command}.yaml").read_text(encoding="utf-8").splitlines()
    return "\n".join(line for line in lines if "@package" not in line).strip()


def overview() -> str:
    listing = "\n".join(f"  {name:<9} {_docstring(name).partition(chr(10))[0]}" for name in command_names())
    return (
        "Move RL policy weights from a trainer into inference engines, bit for bit.\n\n"
        f"usage: refit COMMAND [key=value ...] [flags]\n\ncommands:\n{listing}\n\n"
        "`refit COMMAND --help` shows a command's keys, and `refit --version` this release."
    )


def usage(command: str) -> str:
    graphs = " | ".join(sorted(path.stem for path in (_CONF / "graph").glob("*.yaml")))
    keys = own_keys(command)
    sections = [
        f"usage: refit {command} [key=value ...] [flags]",
        _docstring(command),
        f"its keys, with their defaults:\n{textwrap.indent(keys, '  ')}" if keys else "",
        f"keys that commands share:\n{_COMMON.format(graphs=graphs)}",
        f"flags:\n{_FLAGS}",
    ]
    return "\n\n".join(filter(None, sections))


def _docstring(command: str) -> str:
    """Read from the source, since importing a command may take seconds."""
    module = ast.parse((_HERE / f"{_MODULE_OF[command].replace('.', '/')}.py").read_bytes())
    [function] = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == command]
    return ast.get_docstring(function) or ""


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 for a failure, 2 for a mistake in the command line or the config, 130 if interrupted."""
    secrets: set[str] = set()  # filled as they become known
    if isinstance(sys.stdout, io.TextIOWrapper):  # an accent must not fail a command in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _logging(secrets):
            _dispatch(list(sys.argv[1:] if arguments is None else arguments), secrets)
        sys.stdout.flush()
    except RefitError as error:
        full = os.environ.get("HYDRA_FULL_ERROR") == "1"
        print(_safe(traceback.format_exc() if full else f"refit: {error}", secrets), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("refit: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `refit inspect | head`; Python would report it again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:  # a fault in our code or in a user's stage, so the traceback is what helps
        print(_safe(traceback.format_exc(), secrets), file=sys.stderr)
        return 1
    return 0


def _dispatch(arguments: list[str], secrets: set[str]) -> None:
    flags, unknown = _parser().parse_known_intermixed_args(arguments)
    if flags.command == "help":
        flags.command, flags.help = next(iter(flags.overrides), None), True
    if flags.version and flags.command is None:
        from importlib.metadata import version

        print(f"refit {version('rl-refit')}")
    elif flags.command is None and not unknown:
        print(overview())
        if not flags.help:
            raise ConfigError("Give a command.")
    else:
        _check(flags, ["--version"] if flags.version else unknown)
        if flags.help:
            print(usage(flags.command))
        else:
            _run(flags, secrets)


def _run(flags: argparse.Namespace, secrets: set[str]) -> None:
    # Imported here, so that --help does not load Hydra.
    from refit.pipeline.cli.jobs import Invocation, run_jobs
    from refit.pipeline.config.values import secrets_in

    secrets.update(secrets_in(flags.overrides))
    if flags.verbose:
        logging.getLogger("refit").setLevel(logging.INFO)
    module = f"refit.pipeline.cli.{_MODULE_OF[flags.command]}"
    run_jobs(Invocation(flags, module, secrets), flags.overrides, flags.multirun)


def _check(flags: argparse.Namespace, unknown: Sequence[str]) -> None:
    """Messages name keys and not values, as a value may be a secret."""
    commands = command_names()
    if unknown:
        flag = unknown[0].partition("=")[0]
        key = flag.lstrip("-").replace("-", "_")
        raise ConfigError(f"There is no flag {flag}. Settings are written key=value, as in {key}=VALUE.")
    if flags.command not in commands:
        close = difflib.get_close_matches(flags.command, commands, 1)
        hint = f"Did you mean {close[0]}?" if close else f"The commands are {', '.join(commands)}."
        raise ConfigError(f"There is no command {flags.command.partition('=')[0]!r}. {hint}")
    for place, override in enumerate(flags.overrides, 1):
        if ("=" not in override and not override.startswith("~")) or override.startswith(("~/", "=")):
            raise ConfigError(
                f"Argument {place} of `refit {flags.command}` is not of the form key=value, with no spaces around "
                f"the =. See `refit {flags.command} --help`."
            )
    if flags.config_path:
        raise ConfigError(
            "Your files add to Refit's config and cannot replace it: use --config-dir, and --config-name."
        )
    if (flags.resolve or flags.package) and not flags.cfg:
        raise ConfigError("--resolve and --package go with --cfg job.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}.")


def _parser() -> argparse.ArgumentParser:
    """Hydra's flags. Its own entry point is not used, because that saves the config, with its secrets, in a folder."""
    parser = _Parser(prog="refit", add_help=False, allow_abbrev=False)
    parser.add_argument("command", nargs="?")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", "--hydra-help", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--verbose", "-v", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=topics)
    return parser


def _safe(text: str, secrets: set[str]) -> str:
    return "\n".join(map(printable, redact(text, secrets).rstrip().split("\n")))


@contextmanager
def _logging(secrets: set[str]) -> Iterator[None]:
    """Print Refit's warnings, its other lines if a command or --verbose turns them on, and a sweep's progress."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
            text = self.format(record).lstrip("\t")  # Hydra indents a sweep's jobs
            # sys.stderr is looked up each time, as a progress bar stands in for it.
            print(_safe(f"{when} refit: {record.levelname.lower()}: {text}", secrets), file=sys.stderr)

    handler = Handler()
    with ExitStack() as stack:
        for name in ("refit", "hydra._internal.core_plugins", "hydra_plugins"):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(logging.WARNING if name == "refit" else logging.INFO)
            logger.addHandler(handler)
        yield
