from dataclasses import dataclass

from facekit.core.errors import FacekitError, check_choice, check_share
from facekit.pruning.device import Device
from facekit.pruning.graph.layers import Layer

# Writing one activation takes about as long as this many multiply-accumulates.
MACS_AN_ACTIVATION = 24
_KINDS = ("macs", "params", "latency", "max_loss")


@dataclass(frozen=True)
class Budget:
    """How small a pruned model must be. Set at most one of the four limits, each from 0 to 1.

    Args:
        macs: The share of the parent's multiply-accumulates that may stay.
        params: The share of the weights of its convolutions and linear layers that may stay.
        latency: The share of its time that the child may take.
        max_loss: The accuracy that may be lost. The child is the smallest that a search finds within it.
        spread: `error` takes most where it hurts least for each unit of cost; `uniform` takes alike everywhere.

    Example:
        Budget(macs=0.5)
    """

    macs: float | None = None
    params: float | None = None
    latency: float | None = None
    max_loss: float | None = None
    spread: str = "error"

    def __post_init__(self) -> None:
        check_choice("budget.spread", self.spread, ("error", "uniform"))
        given = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if len(given) > 1:
            raise FacekitError(f"budget.{given[0]} and budget.{given[1]} are both set; choose one")
        for kind in given:
            check_share(f"budget.{kind}", getattr(self, kind))

    @property
    def kind(self) -> str | None:
        return next((kind for kind in _KINDS if getattr(self, kind) is not None), None)

    @property
    def share(self) -> float | None:
        """The limit, if it is one of cost."""
        return next((share for share in (self.macs, self.params, self.latency) if share is not None), None)


class Meter:
    """Prices a model's layers in a budget's unit, as shares of the parent's total."""

    def __init__(self, kind: str | None, uncut: list[Layer], device: Device) -> None:
        self.kind = kind
        self.unit = {"params": "parameters", "latency": "time"}.get(kind or "", "MACs")
        self._rates = dict.fromkeys((layer.name for layer in uncut), 1.0)
        self._fixed, self._scale = 0.0, 1.0
        if kind == "latency":
            times, self._fixed = device.layer_times(uncut)
            work = {layer.name: sum(self._work(layer)) for layer in uncut}
            # What the runtime did not time by itself is taken to run at the model's usual speed.
            usual = (sum(times.values()) or self._fixed) / sum(work.values())
            self._rates = {name: times[name] / work[name] or usual for name in work}
        self._scale = (device.uncut_share if kind == "latency" else 1) / self.share(uncut)

    def _work(self, layer: Layer) -> tuple[float, float]:
        if self.kind == "latency":
            return layer.macs, MACS_AN_ACTIVATION * layer.activations
        return layer.parameters if self.kind == "params" else layer.macs, 0

    def prices(self, layers: list[Layer]) -> tuple[dict[str, float], dict[str, float], float]:
        """As `CostModel` takes them: what grows with inputs times outputs, with outputs alone, and not at all."""
        whole, written = (
            {x.name: self._work(x)[part] * self._rates[x.name] * self._scale for x in layers} for part in (0, 1)
        )
        return whole, written, self._fixed * self._scale

    def share(self, layers: list[Layer]) -> float:
        whole, written, fixed = self.prices(layers)
        return sum(whole.values()) + sum(written.values()) + fixed
