"""Drops a chat's oldest media, when the chat has more than the limits allow or the context holds.

The rule reads only the chat, so any server gives the same prompt. Each drop changes the prompt from that item
on, and so costs a miss in the prefix cache. Several turns' media therefore goes at once, and the turns that
follow extend the prompt before them.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from hpu_mm.chat.conversation import MediaPart, Turn
from hpu_mm.errors import RequestError
from hpu_mm.multimodal.documents import UnopenedDocument
from hpu_mm.multimodal.sources import split_options, with_options
from hpu_mm.outputs import DroppedMedia

_SHORTEST_CYCLE = 3  # With a drop every third turn, two turns in three extend the prompt before them.


def stable_cut(rounds: Sequence[int], excess: int) -> int:
    """Returns how many of the oldest items to drop, given that at least `excess` must go.

    `rounds` numbers the turn of each item, in ascending order. Turns lose their media as a whole, except for
    the newest, which loses only what it must. Of the cuts that keep about half of the turns that fit, the one
    at the roundest number wins, so that a growing chat picks the same cut for as long as possible. The sizes
    of the items before the cut play no part, which is why they need not be opened.
    """
    if excess <= 0:
        return 0
    first = rounds[excess - 1] + 1
    if not (fitting := rounds[-1] + 1 - first):
        return excess
    cycle = min(fitting, max(_SHORTEST_CYCLE, fitting // 2 + 1))

    def roundness(number: int) -> tuple[bool, int]:
        return cycle >= _SHORTEST_CYCLE and number % _SHORTEST_CYCLE == 0, number & -number

    return bisect_left(rounds, max(range(first, first + cycle), key=roundness))


class _Attachment(NamedTuple):
    """An attachment is one media part of a message. A document has an item for each of its pages."""

    kind: str  # A document's kind is "image", because its pages count as images.
    round: int  # This numbers the turns with media. All results of one answer's tool calls are one turn.
    items: Sequence[MediaPart]  # the items that the model still sees
    is_document: bool
    num_dropped: int = 0  # the number of items before those

    @property
    def name(self) -> str:
        return "document" if self.is_document else self.kind

    @property
    def parts(self) -> list[str | MediaPart]:
        """Returns the items for the prompt, with a short text in the place of what was dropped."""
        if not self.items:
            return [f"[{self.name} omitted]"]
        return ["[earlier pages omitted]", *self.items] if self.num_dropped else [*self.items]

    def opened(self) -> "_Attachment":
        """Returns a document with its last pages as its items, and any other attachment as it is."""
        if not self.is_document:
            return self
        document, options = split_options(self.items[0].source)
        pages, skipped = document.last_pages()
        items = [MediaPart("image", with_options(page, options)) for page in pages]
        return self._replace(items=items, num_dropped=skipped)


class History(NamedTuple):
    """A history is a whole chat, together with the media that the model still sees of it."""

    given: Sequence[Turn]
    attachments: Sequence[_Attachment]

    @classmethod
    def within(
        cls, turns: Sequence[Turn], max_items: Mapping[str, int], place_of: Callable[[int], str]
    ) -> "History":
        """Drops media until each kind is within its limit, and opens the documents that remain.

        A kind that the model does not take stays, so that the request is refused. `place_of` names a turn in
        an error.
        """
        attachments: list[_Attachment] = []
        messages = []  # the index of each attachment's message
        is_new_round = False
        for index, turn in enumerate(turns):
            is_new_round |= turn.role == "assistant" or not turns[index - 1].is_result
            for part in turn.media:
                number = attachments[-1].round + is_new_round if attachments else 0
                is_document = isinstance(split_options(part.source)[0], UnopenedDocument)
                attachments.append(_Attachment(part.kind, number, [part], is_document))
                messages.append(index)
                is_new_round = False
        # Documents are opened from the newest back, until the limit is passed. The older ones must all go.
        counts = dict.fromkeys(max_items, 0)
        for place, attachment in reversed(list(enumerate(attachments))):
            if counts.get(kind := attachment.kind, 0) <= max_items.get(kind, 0):
                try:
                    attachments[place] = attachment.opened()
                except RequestError as error:
                    raise error.at(place_of(messages[place])) from None
                counts[kind] = counts.get(kind, 0) + len(attachments[place].items)
        history = cls(turns, attachments)
        for kind, limit in max_items.items():
            if limit and len(rounds := history.rounds(kind)) > limit:
                # The turns without this kind are not counted, so that every cycle has the same length.
                dense = list(accumulate((a != b for a, b in pairwise(rounds)), initial=0))
                history = history.without(stable_cut(dense, len(rounds) - limit), kind)
        return history

    def rounds(self, kind: str | None = None) -> list[int]:
        """Returns the number of the turn of each item that the model sees, of one kind or of all kinds."""
        return [x.round for x in self.attachments if kind in (None, x.kind) for _ in x.items]

    def without(self, count: int, kind: str | None = None) -> "History":
        """Returns the history without its oldest `count` remaining items, of one kind or of any kind."""
        attachments = []
        for attachment in self.attachments:
            if kind in (None, attachment.kind) and (lost := min(count, len(attachment.items))):
                count -= lost
                pages = attachment.num_dropped + lost
                attachment = attachment._replace(items=attachment.items[lost:], num_dropped=pages)
            attachments.append(attachment)
        return self._replace(attachments=attachments)

    @property
    def turns(self) -> list[Turn]:
        """Returns the turns that the model sees."""
        attachments = iter(self.attachments)

        def shown(part: str | MediaPart) -> list[str | MediaPart]:
            return [part] if isinstance(part, str) else next(attachments).parts

        return [turn._replace(parts=[x for part in turn.parts for x in shown(part)]) for turn in self.given]

    @property
    def dropped(self) -> tuple[DroppedMedia, ...]:
        """Returns the attachments that the model does not see, or sees only the end of."""
        dropped = []
        counts: dict[str, int] = {}
        for attachment in self.attachments:
            index = counts[attachment.name] = counts.get(attachment.name, -1) + 1
            if attachment.num_dropped:
                pages = attachment.num_dropped if attachment.items else None
                dropped.append(DroppedMedia(attachment.name, index, pages))
        return tuple(dropped)
