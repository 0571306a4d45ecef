"""The commands and their help, read from files so that nothing heavy is imported.

A command NAME is conf/command/NAME.yaml, with its keys, and the module or package NAME here, with `run(config)`.
"""

import ast
import textwrap
from pathlib import Path

_HERE = Path(__file__).parent
_CONF = _HERE.parents[1] / "conf"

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


def commands() -> list[str]:
    return sorted(path.stem for path in (_CONF / "command").glob("*.yaml") if _source(path.stem).exists())


def own_keys(command: str) -> str:
    """The command's YAML file, whose comments say what its keys mean."""
    lines = (_CONF / "command" / f"{command}.yaml").read_text(encoding="utf-8").splitlines()
    return "\n".join(line for line in lines if "@package" not in line).strip()


def overview() -> str:
    listing = "\n".join(f"  {name:<9} {_docstring(name).partition(chr(10))[0]}" for name in commands())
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


def _source(command: str) -> Path:
    package = _HERE / command / "__init__.py"
    return package if package.exists() else _HERE / f"{command}.py"


def _docstring(command: str) -> str:
    return ast.get_docstring(ast.parse(_source(command).read_bytes())) or ""
