"""Draw the graph and check that its stages fit. Moves no bytes.

    refit graph
    refit graph graph=xor_delta checksum=xxh3
    refit graph --config-dir my_conf encode=mine out=graph.svg

Each line is a node: its stage, how often it runs, and where each of its ports is wired from.
"""

from pathlib import Path

from omegaconf import DictConfig

from refit.pipeline.config.build import build_graph, open_store
from refit.pipeline.errors import ConfigError


def run(config: DictConfig) -> None:
    graph = build_graph(config)
    if config.uri is not None:
        open_store(config).close()  # a store checks its settings when it is built, and connects only when it is used
    print(graph)
    if config.out is not None:
        path = Path(str(config.out)).expanduser()
        if path.suffix != ".svg":
            raise ConfigError(f"out={config.out} must end in .svg.")
        try:
            path.write_text(graph._repr_svg_(), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
