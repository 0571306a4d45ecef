"""The code in the trainers' guides, with a tiny model in place of the one that they name."""

import re
from pathlib import Path

GUIDES = Path(__file__).parents[3] / "docs" / "guides"


def blocks(page, language, model="", url=""):
    text = (GUIDES / page).read_text().replace("Qwen/Qwen3-0.6B", str(model)).replace("http://127.0.0.1:8000", url)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page, name, model="", url=""):
    """The arguments after `refit NAME`, for each such line."""
    lines = (line.split() for block in blocks(page, "sh", model, url) for line in block.splitlines())
    return [words[2:] for words in lines if words[:2] == ["refit", name]]


def serve_flags(page):
    """What follows the model on the page's first `vllm serve` line."""
    line = next(line for block in blocks(page, "sh", "MODEL") for line in block.splitlines() if "vllm serve" in line)
    return line.partition("MODEL")[2].split()
