"""Rewriting a stored version with all its hashes in order, as someone who can write to the store could."""

import json

import msgspec
import zstandard

from refit.pipeline.history.format import ref


class Forgery:
    """Change `entry`, `manifest` or `layout`, which are plain JSON, and `save`."""

    def __init__(self, objects, number):
        self._objects, self._key = objects, f"_refit/log/{number:012d}.json"
        self.entry = json.loads(objects[self._key])
        self._folder = self.entry["manifest"]["key"].rpartition("/")[0]
        self.manifest = json.loads(zstandard.decompress(objects[self.entry["manifest"]["key"]]))
        self.layout = json.loads(zstandard.decompress(objects[self.manifest["layout"]["key"]]))
        self._refs = dict(self.entry["manifest"]), dict(self.manifest["layout"])

    def put(self, name, data):
        self._objects[key := f"{self._folder}/forged-{name}"] = data
        return msgspec.structs.asdict(ref(key, data))

    def save(self, layout=None, manifest=None, entry=None):
        """Each argument is that object's stored bytes, in place of its JSON. A reference that was changed stays."""
        if self.manifest["layout"] == self._refs[1]:
            self.manifest["layout"] = self.put("layout", packed(self.layout) if layout is None else layout)
        if self.entry["manifest"] == self._refs[0]:
            self.entry["manifest"] = self.put("manifest", packed(self.manifest) if manifest is None else manifest)
        self._objects[self._key] = text(self.entry) if entry is None else entry


def text(document):
    return json.dumps(document, separators=(",", ":")).encode()


def packed(document):
    return zstandard.compress(document if isinstance(document, bytes) else text(document), 1)
