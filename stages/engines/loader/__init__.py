"""Updating a model that has a loader of its own, as in vLLM and SGLang. Read the modules in this order.

`host` is what the engine provides. `trace` finds where the loader puts each tensor of the engine's checkpoint, or of
a published version. `layouts` learns how post-processing then moves them. `evidence` checks all of that against live
memory, and from it `paths` chooses how each tensor is updated: in place, or through a `mirror`. `served` carries
that out, and with `watch` guards what a version's digests do not reach.

Throughout, a name is a tensor of a checkpoint or version, and an owner is a tensor of the model.
"""
