"""This module draws random tools, calls and conversations, in the form that chat templates take."""

WORDS = [
    "Rome",
    "a b",
    " é漢 ",
    "2",
    "true",
    "null",
    "x:{y},z",
    'say "hi"',
    "two\nlines",
    "back\\n",
    "<b>",
    "",
]
KEYS = ["city", "n", "Unit", "items", "a_b", "x-1", "when"]


def random_schema(rng, depth=2):
    kind = rng.choice(["string", "integer", "number", "boolean", *["array", "object"] * depth])
    schema = {"type": kind} | ({"description": rng.choice(WORDS)} if rng.random() < 0.4 else {})
    if kind == "string" and rng.random() < 0.3:
        return schema | {"enum": rng.sample(WORDS, 3)}
    if kind == "array":
        return schema | {"items": random_schema(rng, depth - 1)}
    return schema | random_object(rng, depth - 1) if kind == "object" else schema


def random_object(rng, depth=2):
    keys = rng.sample(KEYS, rng.randint(0, 4))
    properties = {key: random_schema(rng, depth) for key in keys}
    return {"type": "object", "properties": properties, "required": [k for k in keys if rng.random() < 0.6]}


def random_value(rng, schema):
    match schema["type"]:
        case "string":
            return rng.choice(schema.get("enum", WORDS))
        case "array":
            return [random_value(rng, schema["items"]) for _ in range(rng.randint(0, 3))]
        case "object":
            given = [key for key in schema["properties"] if key in schema["required"] or rng.random() < 0.5]
            return {key: random_value(rng, schema["properties"][key]) for key in given}
    return rng.choice(
        {"integer": [0, -7, 10**12], "number": [1.5, -2e-07, 3]}.get(schema["type"], [True, False])
    )


def random_tools(rng):
    functions = [
        {"name": name, "description": f"Does {name}.", "parameters": random_object(rng)}
        for name in rng.sample(["f", "get_weather", "files.read", "look-up"], rng.randint(1, 3))
    ]
    return [{"type": "function", "function": function} for function in functions]


def random_calls(rng, tools):
    functions = [rng.choice(tools)["function"] for _ in range(rng.choice([1, 1, 2, 3]))]
    return [
        {
            "id": f"call_{rng.getrandbits(32)}",
            "type": "function",
            "function": {"name": function["name"], "arguments": random_value(rng, function["parameters"])},
        }
        for function in functions
    ]


def random_chat(rng, kinds=()):
    """Returns a conversation that awaits the model's answer, and its tools. It has media of `kinds`."""

    def text():
        return f"{rng.choice(WORDS)} w{rng.randrange(1000)}{rng.choice(WORDS)}"

    def content():
        if not kinds or rng.random() < 0.6:
            return text()
        return [{"type": rng.choice(kinds)}, {"type": "text", "text": text()}][:: rng.choice([1, -1])]

    def answer(said):
        thinking = {"reasoning_content": text()} if rng.random() < 0.5 else {}
        return {"role": "assistant", "content": said, **thinking}

    tools = random_tools(rng) if rng.random() < 0.7 else None
    messages = [{"role": "system", "content": text()}] if rng.random() < 0.5 else []
    for left in reversed(range(rng.randint(1, 3))):
        messages.append({"role": "user", "content": content()})
        for _ in range(rng.randint(0, 2) if tools else 0):
            calls = random_calls(rng, tools)
            messages.append(answer(rng.choice(["", text()])) | {"tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": content()} for call in calls]
        messages += [answer(text())] if left else []
    return messages, tools
