"""These checks refuse a draft model that cannot read its target's prompts. They need no weights."""

from typing import Any

from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import Extent, Media
from hpu_mm.models.prompts import Prompter
from hpu_mm.request import Request
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.worker.drafter_config import DrafterConfig, blaming_the_drafter
from hpu_mm.worker.resolved_config import ResolvedConfig

# Both models lay out items of these sizes, and must agree on the result.
_PROBES = {
    "image": (Extent(64, 48), Extent(500, 1300), Extent(8000, 6000)),
    "video": (Extent(320, 240, frames=4, fps=2.0),),
    "audio": (Extent(duration=1.5),),
}


def check_drafter(drafter: DrafterConfig) -> frozenset[int]:
    """Raises `ConfigError` unless the drafter can read the target's tokens, and any media that it takes.

    Returns the target's foreign tokens, which the drafter lacks or knows as other tokens.
    """
    target = drafter.target
    target_tokenizer = target.load_tokenizer()
    with blaming_the_drafter(drafter.checkpoint.name):
        tokenizer = drafter.load_tokenizer()
        foreign_ids = _differing_ids(target_tokenizer, tokenizer)
        if drafter.spec.media:
            _require_same_media(
                drafter,
                target.family.prompter(target_tokenizer, target.limits),
                drafter.family.prompter(tokenizer, drafter.limits),
            )
    return frozenset({*foreign_ids, *range(drafter.spec.embedded_tokens, target.spec.embedded_tokens)})


def _differing_ids(target: Tokenizer, drafter: Tokenizer) -> set[int]:
    """Returns the ids that stand for different tokens in the two tokenizers.

    Only added tokens may differ, as when a vision model gives its media tokens ids that were reserved.
    """
    wanted, found = (
        {token_id: token for token, token_id in tokenizer.reference.get_vocab().items()}
        for tokenizer in (target, drafter)
    )
    differing = {token_id for token_id, token in wanted.items() if found.get(token_id) != token}
    if ordinary := differing - target.reference.added_tokens_decoder.keys():
        first = min(ordinary)
        raise ConfigError(
            f"its tokenizer differs from the target's in {len(ordinary)} tokens, such as id {first}, which "
            f"is {wanted[first]!r} for the target and {found.get(first)!r} for the drafter; choose a drafter "
            "with the target's tokenizer, or use the method ngram"
        )
    return differing & found.keys()


def _require_same_media(drafter: DrafterConfig, target_prompter: Prompter, prompter: Prompter) -> None:
    """Raises unless the drafter can take the tiles, tokens and positions that were made for the target."""
    target = drafter.target
    if drafter.limits.max_model_len < target.limits.max_model_len:
        raise ConfigError(
            f"it has {drafter.limits.max_model_len} positions, and a drafter that takes media needs the "
            f"target's {target.limits.max_model_len}; lower max_model_len, or choose another drafter"
        )
    for kind in (kind for kind, count in drafter.limits.max_items.items() if count):
        wanted, found = _reading(target, target_prompter, kind), _reading(drafter, prompter, kind)
        for aspect in wanted | found:
            if wanted.get(aspect) != found.get(aspect):
                raise ConfigError(
                    f"it reads {kind} input with other {aspect} than the target, whose preprocessed media it "
                    "would get; choose a drafter with the target's preprocessor, give mm_processor_kwargs on "
                    "which both agree, or use a text model or the method ngram"
                )


def _reading(model: ResolvedConfig, prompter: Prompter, kind: str) -> dict[str, list[Any]]:
    """Describes how a model cuts the probes of one kind into tiles and writes them into a prompt."""
    assert model.spec.media is not None
    length = model.limits.max_model_len
    placeholder = [prompter.placeholders[kind]] if kind in prompter.placeholders else []
    bare = Request((*prompter.encode("", add_start=False), *placeholder), SamplingParams())
    tiles: list[Any] = [model.spec.media.block_size]
    tokens: list[Any] = []
    positions: list[Any] = []
    for extent in _PROBES[kind]:
        try:
            item = model.family.inputs[kind].layout(extent, {}, length - 1)
            request = prompter.place(bare, {kind: [item]})
        except RequestError:  # The limits leave no room for an item of this size.
            continue
        tiles.append(_tile_layout(item))
        tokens.append((request.token_ids, [(x.start, x.end, x.positions) for x in request.spans]))
        if request.positions:
            positions.append(list(map(list, request.positions.get(0, len(request.token_ids) + 1, length))))
    return {"tiles": tiles, "prompt tokens": tokens, "positions": positions}


def _tile_layout(item: Media) -> tuple[Any, ...]:
    pieces = [(piece.tiles.shape, piece.tiles.dtype, piece.info, piece.labels.shape) for piece in item.pieces]
    return pieces, list(item.slots)
