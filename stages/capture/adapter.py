"""Only a PEFT adapter, for generators that keep the base model and apply the adapter themselves."""

from refit.stages.capture.default import Capture
from refit.stages.weights.adapter_files import read_adapter
from refit.stages.weights.sources import Wanted, Weights


class AdapterCapture(Capture):
    """Takes a PEFT model or a saved adapter's folder. Names and `adapter_config.json` are as PEFT saves them."""

    def _read(self, weights: object, wanted: Wanted) -> Weights:
        return read_adapter(weights, wanted)
