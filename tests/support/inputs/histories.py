"""This module builds conversations in every form that OpenAI's API allows."""

import itertools
import json

from hypothesis import strategies as st

from tests.support import chats

TOOLS = [{"type": "function", "function": {"name": "look", "description": "weather", "parameters": {}}}]

# These strategies draw the shapes of conversations, which `written` fills with distinct texts and media.
_CONTENT = st.just("string") | st.lists(
    st.sampled_from(["text", "text", "empty", "image", "video"]), max_size=3
)
_ARGUMENTS = st.sampled_from(["json", "broken", "empty", "object", "custom"])
_SAYING = st.tuples(
    st.sampled_from(["user", "user", "assistant", "system", "developer", "refusal"]), _CONTENT
)
_CALLING = st.lists(st.tuples(_ARGUMENTS, st.none() | _CONTENT), min_size=1, max_size=3).flatmap(
    lambda calls: st.tuples(
        st.just("calls"), st.none() | _CONTENT, st.just(calls), st.permutations(range(len(calls)))
    )
)
_ODD = st.tuples(st.sampled_from(["orphan", "legacy", "null"]), _CONTENT)
HISTORIES = st.lists(_SAYING | _CALLING | _ODD, min_size=1, max_size=5)


def call(key, arguments, name="look"):
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(key, content):
    return {"role": "tool", "tool_call_id": key, "content": content}


def image(seed):
    return {"type": "image_pil", "image_pil": chats.picture(seed, (60, 60))}


def written(history, kinds, changed=None):
    """Returns the messages, their texts and their media count. Item number `changed` gets other pixels."""
    texts, media, keys = [], [], (f"call{number}" for number in itertools.count())

    def text():
        texts.append(f"word{len(texts)}z")
        return texts[-1]

    def part(kind):
        if kind not in kinds or media.count(kind) >= {"image": 3, "video": 1}[kind]:
            return {"type": "text", "text": "" if kind == "empty" else text()}
        seed = len(media) + 50 * (len(media) == changed)
        media.append(kind)
        return image(seed) if kind == "image" else chats.video(seed, 2, (60, 60))

    def content(shape):
        return shape and (text() if shape == "string" else list(map(part, shape)))

    def a_call(key, form):
        if form == "custom":
            return {"id": key, "type": "custom", "custom": {"name": "look", "input": text()}}
        if form == "empty":
            return call(key, "")
        arguments = {"at": text()}
        return call(
            key, {"json": json.dumps(arguments), "broken": json.dumps(arguments)[:-2]}.get(form, arguments)
        )

    messages = []
    for kind, shape, *more in history:
        if kind == "calls":
            calls = [a_call(next(keys), form) for form, _ in more[0]]
            messages.append({"role": "assistant", "content": content(shape), "tool_calls": calls})
            messages += [
                result(calls[i]["id"], content(more[0][i][1])) for i in more[1] if more[0][i][1] is not None
            ]
        elif kind == "legacy":
            messages.append({"role": "assistant", "function_call": a_call("", "json")["function"]})
            messages.append({"role": "function", "name": "look", "content": content(shape)})
        elif kind == "refusal":
            messages.append({"role": "assistant", "content": None, "refusal": text(), "tool_calls": []})
        elif kind == "orphan":
            messages.append(result("unknown", content(shape)))
        else:
            messages.append(
                {"role": "assistant"} if kind == "null" else {"role": kind, "content": content(shape)}
            )
    return messages, texts, len(media)
