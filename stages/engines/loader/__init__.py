"""Updating a model that has a loader of its own, as in vLLM and SGLang. Each module builds on those before it.

`host` is what the engine provides, and `copies` is geometry. `trace` finds where the loader puts each tensor of the
engine's checkpoint, and `version` does so for a published version. `layouts` learns how post-processing then moves
them. `evidence` checks all of that against live memory, and from it `paths` chooses how each tensor is updated.
`served` carries that out at each install, and with `watch` guards the memory that a version's digests do not reach.

Throughout, a name is a tensor of a checkpoint or version, and an owner is a tensor of the model.
"""
