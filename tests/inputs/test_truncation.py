"""Checks the rule by which a chat's oldest media makes way, and that the model sees exactly what is left."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_mm import LLM, ConfigError, DroppedMedia, RequestError, SamplingParams
from hpu_mm.chat.conversation import MediaPart, Turn
from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.inputs.answer_room import AnswerRoom
from hpu_mm.inputs.full_context import items_to_drop
from hpu_mm.inputs.truncation import History
from hpu_mm.multimodal import documents
from tests.models.test_media_sizes import PUBLISHED, with_files
from tests.support import chats, reference
from tests.support.chats import assistant, picture, user
from tests.support.inputs.documents import file_part, rendered, saved
from tests.support.marks import cases
from tests.support.parity import assert_same_answers

PROMPT = {"add_generation_prompt": True}
OMITTED = "[image omitted]"
SHORT = SamplingParams(max_tokens=16)


def growing(rounds):
    """Yields a chat after each of its turns. A round lists the kinds of its items, whose sources count up."""
    turns, numbers = [], itertools.count()
    for kinds in rounds:
        turns.append(Turn("user", [*(MediaPart(kind, next(numbers)) for kind in kinds), "look"]))
        yield list(turns)
        turns.append(Turn("assistant", ["seen"]))


def sources(turns, kind):
    return [part.source for turn in turns for part in turn.media if part.kind == kind]


@given(
    st.lists(st.lists(st.sampled_from(["image", "image", "video"]), max_size=5), min_size=1, max_size=25),
    st.fixed_dictionaries({"image": st.integers(1, 12), "video": st.integers(1, 3)}),
)
def test_a_history_keeps_its_newest_items_within_the_limits(rounds, limits):
    for turns in growing(rounds):
        history = History.within(turns, limits, str)
        for kind, limit in limits.items():
            sent, seen = sources(turns, kind), sources(history.turns, kind)
            assert seen == sent[len(sent) - len(seen) :]
            assert min(limit, len(sources(turns[-1:], kind))) <= len(seen) <= limit
            assert seen[-1:] == sent[-1:]
            assert seen == sent or len(sent) > limit
            assert [x.index for x in history.dropped if x.kind == kind] == list(range(len(sent) - len(seen)))
        for sent, seen in zip(turns, history.turns, strict=True):
            for before, after in zip(sent.parts, seen.parts, strict=True):
                assert after in (before, f"[{getattr(before, 'kind', '')} omitted]")
        assert History.within(history.turns, limits, str).turns == history.turns


@settings(max_examples=12)
@given(st.integers(3, 16), st.integers(1, 3), st.integers(0, 1))
def test_two_turns_in_three_extend_the_turn_before(fitting, per_turn, pause):
    rounds = [["image"] * per_turn, *[[]] * pause] * 40
    seen = [History.within(turns, {"image": fitting * per_turn}, str).turns for turns in growing(rounds)]
    misses = sum(after[: len(before)] != before for before, after in itertools.pairwise(seen))
    assert 0 < misses <= (40 - fitting + 2) // 3 + 1
    assert min(len(sources(turns, "image")) for turns in seen[fitting * (1 + pause) :]) >= (
        fitting // 2 * per_turn
    )


@given(
    st.lists(st.tuples(st.booleans(), st.integers(1, 900)), min_size=1, max_size=20),
    st.integers(0, 4200),
    st.integers(1, 2000),
    st.sampled_from([1, 2]),
)
def test_the_context_keeps_the_newest_item_and_the_answers_room(items, text, wanted, scale):
    rounds = list(itertools.accumulate(is_new for is_new, _ in items))
    sizes, room = [size for _, size in items], AnswerRoom(4096, wanted)

    def length(count, scale=1):
        return text + sum(-(-size // scale) for size in sizes[count:])

    count = items_to_drop(rounds, room, length, lambda count: length(count, scale))
    assert count < len(items)
    if length(0) + wanted <= 4096:
        assert count == 0
    if count < len(items) - 1:
        assert length(count, scale) + room.least <= 4096
    if rounds[count] < rounds[-1]:  # Earlier turns' media stays only if nothing has to be scaled down.
        assert length(count) + wanted <= 4096 or length(count, scale) == length(count)
    if count and rounds[count - 1] == rounds[-1]:  # The newest turn loses only what it must.
        assert length(count - 1, scale) + room.least > 4096


def chat_of(*contents):
    """Returns a chat with one question about each content, which is a part or a list of parts."""
    turns = (user(*(x if isinstance(x, list) else [x]), f"step {n}") for n, x in enumerate(contents))
    return [message for turn in turns for message in (turn, assistant("done"))][:-1]


def processor_of(folder, **options):
    return EngineBuilder(EngineConfig(model=str(folder), device="cpu", **options)).processor


def finished(processor, chat, params=SHORT, **options):
    return processor.finish_local(processor.draft_chat(chat, params, PROMPT, **options))


def as_seen(request):
    return request.token_ids, [(span.start, span.media.key) for span in request.spans]


@pytest.fixture(scope="module")
def qwen(checkpoint):
    return processor_of(checkpoint("qwen2.5-vl-tiny"), truncation="auto", max_model_len=2048)


@pytest.mark.parametrize(
    "name", cases(["mllama-tiny", "idefics3-tiny", "qwen3.5-tiny"], quick=lambda name: False)
)
def test_a_truncated_chat_gets_the_references_answer_to_the_chat_shortened_by_hand(name, checkpoint):
    pictures = [picture(seed, (60, 40)) for seed in range(8)]
    with LLM(checkpoint(name), dtype="float32", max_model_len=1024, block_size=16, truncation="auto") as llm:
        for count, dropped in {4: 0, 5: 3, 6: 3, 7: 3, 8: 6}.items():  # Each turn finds the last one cached.
            (result,) = llm.chat(chat_of(*pictures[:count]), chats.GREEDY)
            assert result.dropped_media == [DroppedMedia("image", index) for index in range(dropped)]
            if count >= 7:
                by_hand = chat_of(*[OMITTED] * dropped, *pictures[dropped:count])
                expected = reference.greedy(checkpoint(name), by_hand, chats.ANSWER_TOKENS)
                assert_same_answers([result], [expected])
            if count == 7:
                assert result.num_cached_tokens > len(result.prompt_token_ids) // 2
        with pytest.raises(RequestError, match=r"limit is 4; .*set truncation to auto"):
            llm.chat(chat_of(*pictures), truncation="disabled")


def test_dropped_items_are_never_opened(qwen, monkeypatch):
    unreadable = [
        {"type": "image_url", "image_url": "data:image/png;base64,AAAA"},
        {"type": "file", "file": {"file_data": "/missing/report.pdf"}},
        [file_part(b"%PDF-1.4 broken"), {"type": "video", "video": "/missing/clip.mp4"}],
    ]
    kept = [picture(0), [chats.video(1, 2, (56, 56)), picture(2)], picture(3), picture(4)]
    extra = {"type": "image", "image": "/missing/picture.png"}
    monkeypatch.setattr(documents, "_contents", None)
    request = finished(qwen, chat_of(*unreadable[:2], [*unreadable[2], extra], *kept))
    omitted = [OMITTED, "[document omitted]", ["[document omitted]", "[video omitted]", OMITTED]]
    assert as_seen(request) == as_seen(finished(qwen, chat_of(*omitted, *kept), truncation="disabled"))
    assert [(x.kind, x.index) for x in request.dropped_media] == [
        *(("image", 0), ("document", 0), ("document", 1), ("video", 0), ("image", 1))
    ]


def test_a_second_video_leaves_the_pictures_alone(qwen):
    first, second = (chats.video(seed, 2, (56, 56)) for seed in (0, 5))
    request = finished(qwen, chat_of(picture(0), first, second))
    assert request.dropped_media == (DroppedMedia("video", 0),)
    assert [span.media.kind for span in request.spans] == ["image", "video"]


def test_a_documents_pages_count_as_images_and_a_text_file_stays(qwen):
    pdf = saved([picture(seed, (56, 56)) for seed in range(6)], "PDF")
    notes = {"type": "file", "file": {"file_data": b"the notes"}}
    request = finished(qwen, chat_of(notes, picture(9), file_part(pdf)))
    by_hand = chat_of(notes, OMITTED, ["[earlier pages omitted]", *rendered(pdf)[2:]])
    assert as_seen(request) == as_seen(finished(qwen, by_hand))
    assert request.dropped_media == (DroppedMedia("image", 0), DroppedMedia("document", 0, pages=2))

    chosen = file_part(pdf) | {"pages": "2,5", "max_pixels": 28 * 28}
    chat = chat_of(picture(9), chosen)
    assert as_seen(finished(qwen, chat)) == as_seen(finished(qwen, chat, truncation="disabled"))
    with pytest.raises(RequestError, match="set truncation to auto"):
        finished(qwen, chat_of(chosen, chosen, chosen), truncation="disabled")
    with pytest.raises(RequestError, match="message 2: the PDF cannot be read"):
        finished(qwen, chat_of(picture(0), file_part(b"%PDF-1.4 broken")))


def test_the_results_of_parallel_calls_stay_together(qwen):
    def exchange(*contents):
        calls = [{"id": f"c{n}", "function": {"name": "look"}} for n in range(len(contents))]
        results = [user(x) | {"role": "tool", "tool_call_id": f"c{n}"} for n, x in enumerate(contents)]
        return [{"role": "assistant", "tool_calls": calls}, *reversed(results)]

    a, b, c, d, e = (picture(seed, (56, 28 * seed)) for seed in range(1, 6))
    request = finished(qwen, [user("go"), *exchange(a, b), *exchange(c, d, e)])
    by_hand = [user("go"), *exchange(OMITTED, OMITTED), *exchange(c, d, e)]
    assert as_seen(request) == as_seen(finished(qwen, by_hand))


def test_a_full_context_drops_old_pictures_in_place_of_scaling_them_down(checkpoint, tmp_path):
    folder = with_files(checkpoint("qwen2.5-vl-tiny"), tmp_path / "model", {"preprocessor_config": PUBLISHED})
    processor = processor_of(folder, max_model_len=8192, limit_mm_per_prompt={"image": 50})
    screen, params = picture(0, (1288, 784)), SamplingParams(max_tokens=None)

    def outlined(count, **options):
        draft = processor.draft_chat(chat_of(*[screen] * count), params, PROMPT, **options)
        return processor.outline_local(draft).request

    assert outlined(5).is_shrunk_to_fit
    with pytest.raises(RequestError, match=r"set truncation to auto.*maximum context length"):
        outlined(9)
    requests = [outlined(count, truncation="auto") for count in range(1, 13)]
    assert [len(request.spans) for request in requests] == [1, 2, 3, 4, 2, 3, 4, 2, 3, 4, 2, 3]
    assert {span.media.seen for request in requests for span in request.spans} == {(1288, 784, 1)}
    assert max(len(request.token_ids) for request in requests) <= 8192 - 2048
    assert len(requests[-1].dropped_media) == 9


def test_a_full_context_drops_fixed_sizes_until_only_the_text_is_too_long(checkpoint):
    processor = processor_of(checkpoint("idefics3-tiny"), max_model_len=512, truncation="auto")
    pictures = [picture(seed) for seed in range(4)]
    whole = len(finished(processor, chat_of(*pictures)).token_ids)
    text = [{"role": "system", "content": "~" * (512 - whole + 8)}]
    with pytest.raises(RequestError, match=r"set truncation to auto.*maximum context length"):
        finished(processor, text + chat_of(*pictures), truncation="disabled")
    request = finished(processor, text + chat_of(*pictures))
    count = len(request.dropped_media)
    by_hand = text + chat_of(*[OMITTED] * count, *pictures[count:])
    assert count
    assert as_seen(request) == as_seen(finished(processor, by_hand, truncation="disabled"))
    with pytest.raises(RequestError, match="maximum context length") as error:
        finished(processor, [user("~" * 600), *chat_of(*pictures)])
    assert "truncation" not in str(error.value)


def test_a_cross_attention_model_keeps_its_pictures_when_text_fills_the_context(mllama):
    processor = processor_of(mllama, max_model_len=256, truncation="auto")
    chat = chat_of(picture(0), picture(1), picture(2))
    request = finished(processor, [user("~" * 60), *chat], replace(SHORT, max_tokens=128))
    assert len(request.token_ids) > 128
    assert (len(request.spans), request.dropped_media) == (3, ())


def test_what_truncation_cannot_mend_is_still_refused(qwen, checkpoint):
    with pytest.raises(RequestError, match="this model takes no audio"):
        finished(qwen, chat_of(chats.clip(0, 1), picture(0)))
    with pytest.raises(RequestError, match="truncation must be one of 'auto', 'disabled'"):
        finished(qwen, chat_of(picture(0)), truncation="left")
    with pytest.raises(RequestError, match=r"limit is 4; send fewer, or raise limit_mm_per_prompt$"):
        qwen.draft_prompt({"prompt": "a", "multi_modal_data": {"image": [picture(0)] * 5}}, SHORT)
    with pytest.raises(ConfigError, match="leave out truncation"):
        processor_of(checkpoint("qwen3-embedding-tiny"), truncation="auto")
