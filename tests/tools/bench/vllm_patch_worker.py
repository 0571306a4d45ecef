"""A worker extension that gives a file of changes to vLLM's `checkpoint_weight_patch`, which has no route by itself."""

import json

from safetensors import safe_open


class PatchWorker:
    def load_patches(self, path):
        from vllm.model_executor.model_loader import checkpoint_weight_patch as patching

        with safe_open(path, "pt") as file:
            patches = []
            for name, shape in file.metadata().items():
                values, indices = (file.get_tensor(f"{name}/{part}") for part in ("values", "indices"))
                patches.append(
                    patching.CheckpointWeightPatch(name, tuple(json.loads(shape)), values.dtype, values, indices)
                )
        patching.load_checkpoint_weight_patches(self.get_model(), patches, validate_unique_indices=False)
