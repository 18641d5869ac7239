"""Drops more of a truncated chat's media, once the items' headers show that they fill the context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial

from hpu_mm.errors import ContextError
from hpu_mm.inputs.answer_room import AnswerRoom
from hpu_mm.inputs.draft import Draft
from hpu_mm.inputs.media_loader import MediaLoader, OpenedByKind
from hpu_mm.inputs.truncation import stable_cut


def with_room_to_answer(
    draft: Draft, items: OpenedByKind, loader: MediaLoader, context: int
) -> tuple[Draft, OpenedByKind]:
    """Returns the draft and its opened items, without the media that `truncation` lets make way."""
    if not (chat := draft.truncated) or len(rounds := chat.history.rounds()) < 2:
        return draft, items
    # A new draft names the same objects as its sources, so no item is downloaded or opened twice.
    places = {(kind, id(x)): n for kind, listed in chat.sources.items() for n, x in enumerate(listed)}

    @cache
    def without(count: int) -> tuple[Draft, OpenedByKind]:
        if not count:
            return draft, items
        shorter = chat.redraft(chat.history.without(count))
        kept = {kind: [places[kind, id(x)] for x in listed] for kind, listed in shorter.sources.items()}
        sources = {kind: [draft.sources[kind][n] for n in kept[kind]] for kind in kept}
        return shorter._replace(sources=sources), {x: [items[x][n] for n in kept[x]] for x in kept}

    @cache
    def length(count: int, item_tokens: int = context) -> int:
        try:
            shorter, remaining = without(count)
        except ContextError as error:  # The texts that mark the items' places have filled the context.
            return error.tokens
        return loader.prompt_length(shorter.request, remaining, item_tokens)

    room = AnswerRoom.of(draft.request, context)
    return without(items_to_drop(rounds, room, length, partial(length, item_tokens=1)))


def items_to_drop(
    rounds: Sequence[int], room: AnswerRoom, length: Callable[[int], int], least_length: Callable[[int], int]
) -> int:
    """Returns how many of a chat's oldest items must go to leave the answer its room. The newest one stays.

    `rounds` numbers the turn of each item. `length` gives the prompt's tokens without that many items, and
    `least_length` does so with the others scaled down as far as they go.

    Earlier turns' media is dropped and never scaled down, because a size that follows the growing text would
    change the prompt's start in every turn. Media of a fixed size may take half of what the text leaves,
    so that an answer which could not get all its room anyway does not cost every earlier item.
    """
    most = len(rounds) - 1
    # An image of a cross-attention model takes fewer tokens than the text that would mark its place.
    if length(0) + room.wanted <= room.context or length(most) >= length(0):
        return 0
    shared = room.share_of(room.context - length(most))

    def fits(count: int) -> bool:
        is_fixed = least_length(count) == length(count)
        return length(count) + (shared if is_fixed else room.wanted) <= room.context

    def fits_scaled_down(count: int) -> bool:
        return least_length(count) + room.least <= room.context

    earlier = bisect_left(rounds, rounds[-1])
    if not fits(earlier):
        return bisect_left(range(most), True, earlier, key=fits_scaled_down)
    excess = bisect_left(range(earlier), True, key=fits)
    return cut if fits(cut := stable_cut(rounds, excess)) else excess
