"""A model that has a loader of its own, as in vLLM and SGLang: where its tensors land, and how each is updated."""
