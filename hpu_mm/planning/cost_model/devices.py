"""Describes each Gaudi card by its published peak rates, and turns counted work into a step time."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hpu_mm.backends.cost import Cost

# The overheads of a launch and of a collective are assumed, as nobody publishes them. Together they make up
# about a tenth of the shortest steps.
_LAUNCH_SECONDS = 20e-6
_COLLECTIVE_SECONDS = 20e-6


class DeviceSpec(NamedTuple):
    """A device spec estimates step times from a card's peak rates and the fractions reached in practice."""

    name: str
    memory: int  # The device memory is in bytes.
    bfloat16_flops: float  # Matmul rates are in FLOP/s.
    fp8_flops: float
    bytes_per_second: float  # This is the bandwidth of the device memory.
    link_bytes_per_second: float  # A link between two cards of a host carries this in each direction.
    # The efficiencies are fractions of the peak rates, fitted to two published results for Llama 8B with the
    # streamed bytes and no overhead for launches. docs/capacity.md lists those and the held-out results.
    matmul_efficiency: float
    bandwidth_efficiency: float

    def seconds(self, cost: "Cost", ranks: int, copies: bool = True) -> float:
        """Returns the estimated time of the counted work on one of `ranks` tensor-parallel cards.

        Matmul time and memory time are added. That fits the published results better than a roofline model,
        which would take the larger of the two. With `copies`, large temporaries pass through memory.
        """
        matmuls = (cost.flops - cost.fp8_flops) / self.bfloat16_flops + cost.fp8_flops / self.fp8_flops
        moved = cost.copied_bytes if copies else cost.streamed_bytes
        return (
            matmuls / self.matmul_efficiency
            + moved / self.bytes_per_second / self.bandwidth_efficiency
            # A graph launches each of its recipes, and a collective cuts a region's recipe in two.
            + (cost.launches + cost.collectives) * _LAUNCH_SECONDS
            + cost.collectives * _COLLECTIVE_SECONDS
            # A rank sends a share to each peer, over all links in parallel.
            + cost.exchanged_bytes / ranks / self.link_bytes_per_second
        )

    @property
    def min_time_scale(self) -> float:
        """Returns the smallest factor on estimated times that keeps a step within the card's peak rates."""
        return max(self.matmul_efficiency, self.bandwidth_efficiency)


# Gaudi 2's memory is what Intel's stack reports in a published log. Gaudi 3 is assumed to reserve as much of
# its 128 GiB as Gaudi 2 does of its 96.
CARDS = {
    "gaudi2": DeviceSpec("gaudi2", int(94.62 * 2**30), 432e12, 865e12, 2.45e12, 37.5e9, 0.82, 0.81),
    "gaudi3": DeviceSpec("gaudi3", int(126.62 * 2**30), 1835e12, 1835e12, 3.7e12, 75e9, 0.48, 0.67),
}
