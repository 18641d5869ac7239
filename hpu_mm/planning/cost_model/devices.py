"""The cards, by their published limits, and the shares of those that published results reach."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hpu_mm.backends.cost import Cost

# Assumed, as nobody publishes them. Together they are a few percent of a step.
_LAUNCH_SECONDS = 20e-6
_COLLECTIVE_SECONDS = 20e-6


class DeviceSpec(NamedTuple):
    name: str
    memory: int
    bfloat16_flops: float
    fp8_flops: float
    bytes_per_second: float
    link_bytes_per_second: float  # each way, between two cards of a host
    # Fitted to two results for Llama 8B; docs/capacity.md lists them, and those that were held out.
    matmul_efficiency: float
    bandwidth_efficiency: float

    def seconds(self, cost: "Cost", ranks: int) -> float:
        """Reads and matmuls add. That fits the published results better than a roofline does."""
        matmuls = (cost.flops - cost.fp8_flops) / self.bfloat16_flops + cost.fp8_flops / self.fp8_flops
        return (
            matmuls / self.matmul_efficiency
            + cost.bytes / self.bytes_per_second / self.bandwidth_efficiency
            + cost.launches * _LAUNCH_SECONDS
            + cost.collectives * _COLLECTIVE_SECONDS
            + cost.exchanged_bytes / ranks / self.link_bytes_per_second  # a share to each peer, all at once
        )

    @property
    def least_scale(self) -> float:
        """Of these times, below which a step would pass the card's limits."""
        return max(self.matmul_efficiency, self.bandwidth_efficiency)


# Gaudi 2's memory is what the stack reports in a published log. For Gaudi 3 we assume the same reserve.
CARDS = {
    "gaudi2": DeviceSpec("gaudi2", int(94.62 * 2**30), 432e12, 865e12, 2.45e12, 37.5e9, 0.82, 0.81),
    "gaudi3": DeviceSpec("gaudi3", int(126.62 * 2**30), 1835e12, 1835e12, 3.7e12, 75e9, 0.48, 0.67),
}
