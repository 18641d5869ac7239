"""This module checks that a head with a checkpoint of its own fits its target and the number of ranks."""

from hpu_mm.errors import ConfigError, ModelError
from hpu_mm.loading.checkpoint import Checkpoint


def misfit(head: Checkpoint, target: Checkpoint, reason: str) -> ConfigError:
    """Returns the error for a head that was trained for another model. `reason` says what shows that."""
    return ConfigError(
        f"the drafter {head.name} does not fit {target.name}: {reason}; "
        "use a drafter that was trained for this model"
    )


def require_equal(head: Checkpoint, target: Checkpoint, what: str, expected: int, found: int) -> None:
    """Raises unless the size `what` that the head expects of its target is the one that was found."""
    if expected != found:
        raise misfit(head, target, f"it expects a {what} of {expected}, and the model's is {found}")


def require_divisible(head: Checkpoint, ranks: int, query_heads: int, kv_heads: int) -> None:
    """Raises unless tensor parallelism can split these attention heads, with copies of scarce KV heads."""
    if query_heads % kv_heads:
        raise ModelError(
            f"the {kv_heads} KV heads of the drafter {head.name} do not divide its {query_heads} query "
            "heads; restore its config.json"
        )
    if query_heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        raise ConfigError(
            f"tensor_parallel_size {ranks} does not divide the {query_heads} query heads and {kv_heads} KV "
            f"heads of the drafter {head.name}; use a size that does, or the method ngram"
        )
