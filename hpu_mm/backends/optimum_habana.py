"""These helpers run a transformers model on a Gaudi through optimum-habana, as a benchmark's baseline."""

from typing import Any

from habana_frameworks.torch import hpu
from habana_frameworks.torch.utils.internal import is_lazy


def adapt_transformers() -> None:
    """Replaces transformers' model classes with optimum-habana's, for the whole process.

    Call this before the model is loaded.
    """
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

    adapt_transformers_to_gaudi()


def on_card(model: Any) -> tuple[Any, dict[str, Any]]:
    """Moves `model` to the card, and returns it with the options that its `generate` method needs there."""
    model = model.to("hpu")
    lazy = is_lazy()
    return hpu.wrap_in_hpu_graph(model) if lazy else model, {"lazy_mode": lazy, "hpu_graphs": lazy}
