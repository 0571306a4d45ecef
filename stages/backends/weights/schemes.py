"""The formats of the compressed-tensors library, which does all their arithmetic, and recipes from checkpoints."""

import importlib
import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from refit.pipeline.errors import ConfigError, whole_number
from refit.pipeline.geometry.tensors import Dims
from refit.stages.backends.weights.blocks import Format, Range, Recipe
from refit.stages.backends.weights.checkpoints import locate, open_checkpoint
from refit.stages.backends.weights.documents import read_json
from refit.stages.backends.weights.fp8 import Fp8Recipe

_WORD = 32  # this many values of any width fill whole words
_SCALE_NAMES = (".weight_scale", ".weight_scale_inv", "_proj_scale_inv")
_CALIBRATED = tuple(
    f".{owner}_{kind}"
    for owner in ("input", "output", "q", "k", "v")
    for kind in ("scale", "global_scale", "zero_point")
)


@cache
def _library(part: str) -> Any:
    try:
        return importlib.import_module(f"compressed_tensors.{part}")
    except ImportError as error:
        raise ConfigError(
            f"capture=quantized needs the compressed-tensors library: pip install 'rl-refit[quantized]'. ({error})"
        ) from error


class SchemeFormat(Format):
    """A scheme's weights, rounded to the nearest value, with scales from each block's least and greatest weight."""

    def __init__(self, scheme: Any) -> None:
        self._scheme, self._weights = scheme, (weights := scheme.weights)
        if weights.type == "codebook" or weights.dynamic or (weights.strategy == "tensor" and not weights.symmetric):
            raise ConfigError(
                f"capture=quantized cannot make the format {scheme.format}: its scales must be stored, and follow from "
                "the weights' range. A codebook, or a zero point for a whole tensor, is not supported."
            )
        self._compressor = _library("compressors").BaseCompressor.get_value_from_registry(scheme.format)
        names = self._compressor.compression_param_names(scheme)
        self.suffixes = [name.removeprefix("weight") for name in names if name.startswith("weight")]
        packed = "_packed" in self.suffixes  # zero points are packed down the rows
        self.word = (_WORD if packed and not weights.symmetric else 1, _WORD if packed else 1)
        self.tensor_wide = weights.strategy in ("tensor", "tensor_group")
        self.hides_nonfinite = self.tensor_wide or weights.scale_dtype is not None

    def fits(self, shape: Dims) -> bool:
        bits, group = self._weights.num_bits, max(self._weights.group_size or 1, 1)
        return shape[1] % group == 0 and all(n * bits % word == 0 for n, word in zip(shape, self.word, strict=True))

    def block(self, shape: Dims) -> tuple[int, int]:
        if self._weights.strategy == "block":
            return tuple(self._weights.block_structure)
        grouped = self._weights.strategy in ("group", "tensor_group")
        return 1, self._weights.group_size if grouped else -(-shape[1] // self.word[1]) * self.word[1]

    def __call__(self, band: torch.Tensor, ranges: Range, bound: float | None, shape: Dims) -> dict[str, torch.Tensor]:
        helpers, state = _library("quantization.utils"), {"weight": band}
        if bound is not None:
            largest = band.new_full((1,), bound)
            if self._weights.strategy == "tensor":
                ranges = -largest, largest
            else:
                state["weight_global_scale"] = helpers.generate_gparam(-largest, largest)
        scale, zero = helpers.calculate_qparams(*ranges, self._weights, state.get("weight_global_scale"))
        state |= {"weight_scale": scale, "weight_zero_point": zero}
        results = self._compressor.compress(state, self._scheme)
        if "weight_shape" in results:
            results["weight_shape"] = torch.tensor(shape, device="cpu")
        return {suffix: results[f"weight{suffix}"] for suffix in self.suffixes}


class SchemeRecipe(Recipe):
    """A compressed-tensors config. Packed experts become a matrix for each expert and projection."""

    needs = (
        "A matrix's columns must be a multiple of the group size (see capture.group_size), and engines take the "
        "experts of gpt-oss in none of these formats."
    )
    keeps_experts_packed = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self._ignored = config, list(config.get("ignore") or ())
        parsed = _library("quantization").QuantizationConfig.model_validate(config)
        self.needs_calibration = parsed.requires_calibration_data()
        self._matches = _library("utils.match").match_name
        self._formats: dict[str, SchemeFormat] = {}
        for scheme in parsed.config_groups.values():
            if scheme.weights is not None:
                scheme.format = scheme.format or parsed.format
                self._formats |= dict.fromkeys(scheme.targets, SchemeFormat(scheme))

    def ignores(self, module: str) -> bool:
        return any(self._matches(module, ignored) for ignored in self._ignored) or self._target(module) is None

    def format_of(self, name: str, shape: Dims) -> Format | None:
        format = self._target(name.removesuffix(".weight"))
        return format if format and format.fits(shape) else None

    def _target(self, module: str) -> SchemeFormat | None:
        """As in the library, a name counts for more than a pattern, and that for more than a class."""
        formats = self._formats
        patterned = (format for target, format in formats.items() if self._matches(module, target))
        kind = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        return formats.get(module) or next(patterned, None) or formats.get(kind)

    def described(self, modules: Sequence[str], experts: Sequence[str]) -> dict[str, Any]:
        inside = [f"re:{module}\\..*" for module in self.unlisted(experts)]  # engines ask about each projection
        return {**self._config, "ignore": self._ignored + self.unlisted([*modules, *experts]) + inside}


def of_preset(name: object, group_size: int | None) -> Recipe:
    presets = _library("quantization.quant_scheme")
    legal = [preset for preset, scheme in presets.PRESET_SCHEMES.items() if scheme]
    if not isinstance(name, str) or name.upper() not in legal:
        raise ConfigError(f"capture.scheme is {name!r}; it can be {', '.join(legal)}.")
    scheme = presets.preset_name_to_scheme(name, ["Linear"])
    if group_size is not None:
        if scheme.weights.type != "int" or scheme.weights.strategy != "group":
            raise ConfigError(f"capture.group_size is for integer schemes with groups, such as W4A16, and not {name}.")
        scheme.weights.group_size = whole_number("capture.group_size", group_size)
    scheme.format = _library("compressors.format").infer_module_format(torch.nn.Linear, scheme).value
    config = {"quant_method": "compressed-tensors", "format": scheme.format, "quantization_status": "compressed"}
    recipe = SchemeRecipe(config | {"config_groups": {"group_0": scheme.model_dump(mode="json")}})
    if recipe.needs_calibration:
        raise ConfigError(
            f"capture.scheme={name} has activation scales that need calibration, which Refit does not do. Give a "
            "calibrated checkpoint with capture.like, or choose a scheme such as NVFP4A16 or FP8_DYNAMIC."
        )
    return recipe


def like_checkpoint(source: str | os.PathLike[str]) -> Recipe:
    """The checkpoint's own config. Its weights, if it has any, say what is quantised, and give the calibration."""
    folder = locate(source)
    model = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    config = model.get("quantization_config") or model.get("text_config", {}).get("quantization_config") or {}
    recipe, needs_calibration = _of_config(config, f"capture.like is {os.fspath(source)!r}")
    if any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        tensors = open_checkpoint(folder)[0]
        quantised = [name.rpartition("_scale")[0] for name in tensors if name.endswith(_SCALE_NAMES)]
        recipe.follow(quantised, {name: tensors[name].clone() for name in tensors if name.endswith(_CALIBRATED)})
    if needs_calibration and not recipe.calibrated:
        raise ConfigError(f"capture.like: the format of {folder} needs calibration, but it has no calibrated scales.")
    return recipe


def _of_config(config: Mapping[str, Any], where: str) -> tuple[Recipe, bool]:
    """The recipe, and whether it needs calibration."""
    method = config.get("quant_method")
    if method == "fp8" and config.get("weight_block_size"):
        return Fp8Recipe(config), config.get("activation_scheme") == "static"
    if method != "compressed-tensors":
        found = f"is quantised with {method!r}" if method else "has no config.json with a quantization_config"
        raise ConfigError(f"{where}, which {found}. Give a checkpoint of compressed-tensors or of block-wise FP8.")
    if unmade := [key for key in ("transform_config", "sparsity_config") if config.get(key)]:
        raise ConfigError(f"{where}, which has a {unmade[0]}. Refit does not rotate or prune weights.")
    try:
        recipe = SchemeRecipe(config)
    except (ValueError, KeyError, NotImplementedError) as error:
        raise ConfigError(f"{where}, whose quantization_config the library refuses: {error}") from error
    return recipe, recipe.needs_calibration
