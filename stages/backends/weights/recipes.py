"""Recipes: which weights are quantised, in what formats, and the `quantization_config` that says so.

The compressed-tensors library does the arithmetic of every format but block-wise FP8.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from refit.pipeline.errors import ConfigError, WeightsError, optional_module, whole_number
from refit.pipeline.geometry.tensors import Dims, Shard
from refit.stages.backends.weights.blocks import WORD, Blocks, Format, Range
from refit.stages.backends.weights.checkpoints import locate, open_checkpoint
from refit.stages.backends.weights.documents import CONFIG, read_json
from refit.stages.backends.weights.fp8 import BlockFp8

_PACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj")
_GPT_OSS = "The experts of gpt-oss can only have its own format: give its released checkpoint as capture.like."
_SCALE_NAMES = (".weight_scale", ".weight_scale_inv", "_proj_scale_inv", "_proj_scales")
_CALIBRATED = tuple(
    f".{owner}_{kind}"
    for owner in ("input", "output", "q", "k", "v")
    for kind in ("scale", "global_scale", "zero_point")
)


def _library(part: str) -> Any:
    return optional_module(f"compressed_tensors.{part}", "capture=quantized", "quantized")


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
        self.suffixes = self._made = [name.removeprefix("weight") for name in names if name.startswith("weight")]
        packed = "_packed" in self.suffixes  # zero points are packed down the rows
        self.word = (WORD if packed and not weights.symmetric else 1, WORD if packed else 1)
        self.tensor_wide = weights.strategy in ("tensor", "tensor_group")
        self.hides_nonfinite = self.tensor_wide or weights.scale_dtype is not None
        self.slow_on_host = weights.type == "float" and weights.num_bits == 4 and weights.group_size in (16, WORD)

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
        return {suffix: results[f"weight{suffix}"] for suffix in self._made}


class _GptOssFormat(SchemeFormat):
    """MXFP4 under the names that gpt-oss has, and with the 16 bytes of each group as a dimension of their own."""

    def __init__(self) -> None:
        super().__init__(_preset("MXFP4A16"))
        self.suffixes = ("_blocks", "_scales")

    def __call__(self, band: torch.Tensor, ranges: Range, bound: float | None, shape: Dims) -> dict[str, torch.Tensor]:
        results = super().__call__(band, ranges, bound, shape)
        return {"_blocks": results["_packed"].unflatten(1, (-1, 16)), "_scales": results["_scale"]}


class Recipe:
    """Begins with a `quantization_config`, which lists under `ignore_key` the modules that it leaves out."""

    needs: str  # a sentence on what fits its formats
    needs_calibration = False

    def __init__(self, config: Mapping[str, Any], ignore_key: str = "modules_to_not_convert") -> None:
        self._config, self._ignore_key, self._ignored = config, ignore_key, list(config.get(ignore_key) or ())
        self._followed: Collection[str] | None = None  # what is quantised in the checkpoint that it follows
        self.calibrated: Mapping[str, torch.Tensor] = {}  # published as they are

    def follow(self, checkpoint: Mapping[str, torch.Tensor]) -> None:
        """Choose the weights that have scales there, whatever the patterns say, and take its calibration."""
        self._followed = {as_one(name.rpartition("_scale")[0]) for name in checkpoint if name.endswith(_SCALE_NAMES)}
        self.calibrated = {name: checkpoint[name].clone() for name in checkpoint if name.endswith(_CALIBRATED)}

    def chooses(self, name: str, matches_patterns: bool) -> bool:
        if self._followed is None:
            return matches_patterns and not self._ignores(name.removesuffix(".weight"))
        return name.endswith((".weight", "_proj")) and as_one(name) in self._followed

    def matrices(self, shard: Shard, model: Mapping[str, Any]) -> list[Blocks] | None:
        """The matrices of which `shard` holds a part, or None if they do not fit. `model` is the model's config."""
        name, tensor = shard[:2]
        if tensor.ndim == 3:
            return self._experts(shard, model) if _PACKED_EXPERTS.fullmatch(name) else None
        if (format := self._format_of(name, _shape(shard))) is None:
            return None
        return [Blocks(shard, format)] if tensor.numel() else []

    def described(self, modules: Sequence[str], experts: Sequence[str]) -> dict[str, Any]:
        """The config, given the modules and the packed experts that are published unquantised."""
        return {**self._config, self._ignore_key: self._ignored + self._unlisted([*modules, *experts])}

    def _unlisted(self, modules: Sequence[str]) -> list[str]:
        """Those that the config would have quantised."""
        return [module for module in modules if self.chooses(f"{module}.weight", True)]

    def _ignores(self, module: str) -> bool:
        raise NotImplementedError

    def _format_of(self, name: str, shape: Dims) -> Format | None:
        return None

    def _experts(self, packed: Shard, model: Mapping[str, Any]) -> list[Blocks] | None:
        raise NotImplementedError


class Fp8Recipe(Recipe):
    """One format for all matrices. Packed experts stay packed, and get their scales packed likewise."""

    needs = f"Packed experts need square blocks, and engines do not take those of Llama 4 in block FP8. {_GPT_OSS}"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config, "ignored_layers" if config.get("ignored_layers") else "modules_to_not_convert")
        self._format = BlockFp8(tuple(config["weight_block_size"]), scales_in(config))
        self.needs_calibration = config.get("activation_scheme") == "static"

    def _ignores(self, module: str) -> bool:
        return any(f".{ignored}." in f".{module}." for ignored in self._ignored)

    def _format_of(self, name: str, shape: Dims) -> Format | None:
        return self._format

    def _experts(self, packed: Shard, model: Mapping[str, Any]) -> list[Blocks] | None:
        height, width = self._format.size  # the experts may be stored transposed
        if height != width or ".feed_forward.experts." in packed.name or model.get("model_type") == "gpt_oss":
            return None
        return [Blocks(expert, self._format, among) for among, expert in _each_expert(packed, transposed=False)]


class GptOssRecipe(Recipe):
    """As gpt-oss is released: only the experts are quantised, and they stay packed."""

    needs = "This format takes only the packed experts of gpt-oss, whose widths must be multiples of 32."

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._format = _GptOssFormat()

    def _ignores(self, module: str) -> bool:
        return ".experts" not in module

    def _experts(self, packed: Shard, model: Mapping[str, Any]) -> list[Blocks] | None:
        if model.get("model_type", "gpt_oss") != "gpt_oss" or not self._format.fits(_shape(packed)[:0:-1]):
            return None
        return [Blocks(expert, self._format, among) for among, expert in _each_expert(packed, transposed=True)]


class SchemeRecipe(Recipe):
    """A compressed-tensors config. Packed experts become a matrix for each expert and projection."""

    needs = f"A matrix's columns must be a multiple of the group size (see capture.group_size). {_GPT_OSS}"

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config, "ignore")
        parsed = _library("quantization").QuantizationConfig.model_validate(config)
        self.needs_calibration = parsed.requires_calibration_data()
        self._matches = _library("utils.match").match_name
        self._formats: dict[str, SchemeFormat] = {}
        for scheme in parsed.config_groups.values():
            if scheme.weights is not None:
                scheme.format = scheme.format or parsed.format
                self._formats |= dict.fromkeys(scheme.targets, SchemeFormat(scheme))

    def _ignores(self, module: str) -> bool:
        return any(self._matches(module, ignored) for ignored in self._ignored) or self._target(module) is None

    def _format_of(self, name: str, shape: Dims) -> Format | None:
        format = self._target(name.removesuffix(".weight"))
        return format if format and format.fits(shape) else None

    def _target(self, module: str) -> SchemeFormat | None:
        """As in the library, a name counts for more than a pattern, and that for more than a class."""
        formats = self._formats
        patterned = (format for target, format in formats.items() if self._matches(module, target))
        kind = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        return formats.get(module) or next(patterned, None) or formats.get(kind)

    def _experts(self, packed: Shard, model: Mapping[str, Any]) -> list[Blocks] | None:
        if model.get("model_type") == "gpt_oss":
            return None
        module, _, joined = packed.name.rpartition(".")
        parts, shape = joined.split("_")[:-1], _shape(packed)
        transposed = _is_transposed(packed.name, shape, model)
        height, width = shape[:0:-1] if transposed else shape[1:]
        height //= len(parts)
        if (format := self._format_of(f"{module}.0.{parts[0]}_proj.weight", (height, width))) is None:
            return None
        matrices = []
        for (number, _), expert in _each_expert(packed, transposed):
            top, left = expert.offset or (0, 0)
            for index, part in enumerate(parts):
                first = top - index * height
                if len(rows := expert.tensor[max(-first, 0) : max(height - first, 0)]):
                    box = (height, width), (max(first, 0), left), packed.dtype
                    matrices.append(Blocks(Shard(f"{module}.{number}.{part}_proj.weight", rows, *box), format))
        return matrices

    def described(self, modules: Sequence[str], experts: Sequence[str]) -> dict[str, Any]:
        config = super().described(modules, experts)
        config["ignore"] += [f"re:{module}\\..*" for module in self._unlisted(experts)]  # engines ask about each part
        return config


def as_one(name: str) -> str:
    """A layer's experts count as one weight, packed or not."""
    return "".join(name.partition(".experts")[:2])


def _shape(shard: Shard) -> Dims:
    return shard.shape or tuple(shard.tensor.shape)


def _each_expert(packed: Shard, transposed: bool) -> Iterator[tuple[tuple[int, int], Shard]]:
    """An expert's number and the count of all, with what `packed` holds of its matrix."""
    (count, *shape), (first, *offset) = _shape(packed), packed.offset or (0, 0, 0)
    tensor = packed.tensor
    if transposed:
        tensor, shape, offset = tensor.mT, shape[::-1], offset[::-1]
    for number, matrix in enumerate(tensor if tensor.numel() else (), first):
        yield (number, count), Shard(packed.name, matrix, tuple(shape), tuple(offset), packed.dtype)


def _is_transposed(name: str, shape: Sequence[int], config: Mapping[str, Any]) -> bool:
    """Whether packed experts are stored as inputs by outputs, unlike a linear layer."""
    hidden = config.get("text_config", config).get("hidden_size")
    if hidden not in shape[1:]:
        raise WeightsError(
            f"{name!r} holds packed experts, and only a config's hidden_size tells their inputs from their outputs. "
            "Give the model's config with capture.files."
        )
    if shape[1] == shape[2]:
        return str(config.get("model_type")).startswith(("qwen3_vl_moe", "llama4"))
    return (shape[2] if name.endswith("down_proj") else shape[1]) == hidden


def scales_in(config: Mapping[str, Any]) -> str:
    """The kind of block-wise FP8 scales that a `quantization_config` declares."""
    return "power_of_two" if config.get("scale_fmt") == "ue8m0" else "float"


def of_blocks(block: Sequence[int], scales: str) -> Recipe:
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    return Fp8Recipe(config if scales == "float" else config | {"scale_fmt": "ue8m0"})


def _preset(name: object) -> Any:
    presets = _library("quantization.quant_scheme")
    legal = [preset for preset, scheme in presets.PRESET_SCHEMES.items() if scheme]
    if not isinstance(name, str) or name.upper() not in legal:
        raise ConfigError(f"capture.scheme is {name!r}; it can be {', '.join(legal)}.")
    scheme = presets.preset_name_to_scheme(name, ["Linear"])
    scheme.format = _library("compressors.format").infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def of_preset(name: object, group_size: int | None) -> Recipe:
    scheme = _preset(name)
    if group_size is not None:
        if scheme.weights.type != "int" or scheme.weights.strategy != "group":
            raise ConfigError(f"capture.group_size is for integer schemes with groups, such as W4A16, and not {name}.")
        scheme.weights.group_size = whole_number("capture.group_size", group_size)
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
    model = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    config = model.get("quantization_config") or model.get("text_config", {}).get("quantization_config") or {}
    recipe = _of_config(config, f"capture.like is {os.fspath(source)!r}")
    if any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        recipe.follow(open_checkpoint(folder)[0])
    if recipe.needs_calibration and not recipe.calibrated:
        raise ConfigError(f"capture.like: the format of {folder} needs calibration, but it has no calibrated scales.")
    return recipe


def _of_config(config: Mapping[str, Any], where: str) -> Recipe:
    method = config.get("quant_method")
    if method == "fp8" and config.get("weight_block_size"):
        return Fp8Recipe(config)
    if method == "mxfp4":
        return GptOssRecipe(config)
    if method != "compressed-tensors":
        found = f"is quantised with {method!r}" if method else "has no config.json with a quantization_config"
        raise ConfigError(f"{where}, which {found}. Give one of compressed-tensors, block-wise FP8 or gpt-oss.")
    if unmade := [key for key in ("transform_config", "sparsity_config") if config.get(key)]:
        raise ConfigError(f"{where}, which has a {unmade[0]}. Refit does not rotate or prune weights.")
    try:
        return SchemeRecipe(config)
    except (ValueError, KeyError, NotImplementedError) as error:
        raise ConfigError(f"{where}, whose quantization_config the library refuses: {error}") from error
