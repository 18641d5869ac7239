"""These tests send faulty requests. An error must say what is wrong and where, and no content may be lost."""

import base64

import pytest

from tests.support import scripted
from tests.support.chats import user


@pytest.fixture(scope="module")
def client(checkpoint):
    with scripted.in_process(checkpoint("qwen2.5-vl-tiny"), max_model_len=256) as client:
        yield client


def refusal(client, path, **body):
    reply = client.post(path, json=body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("truncation", ["auto", "disabled"])
@pytest.mark.parametrize("data", [7, [[]], {"url": "a"}])
def test_file_data_of_a_wrong_type(client, data, truncation):
    messages = [user({"type": "file", "file": {"file_data": data}})]
    message = refusal(client, "/v1/chat/completions", messages=messages, truncation=truncation)
    assert "file_data must be a data URL" in message


def test_an_error_names_the_place_of_its_item_in_the_request(client):
    items = [{"type": "reasoning", "summary": []}, user("a"), {"content": "b"}]
    fields = {"instructions": "c", "reasoning": {"context": "current_turn"}}
    assert refusal(client, "/v1/responses", input=items, **fields).startswith(
        "input.2: an item lacks its role"
    )
    messages = [user("a"), {"role": "assistant", "content": [{"type": "tool_use", "name": "b", "input": {}}]}]
    message = refusal(client, "/v1/messages", system="c", messages=messages)
    assert message.startswith("messages.1: an item of type 'tool_use' lacks its id")


BROKEN_PDF = base64.b64encode(b"%PDF-1.4 and no more").decode()


@pytest.mark.parametrize("truncation", ["auto", "disabled"])
def test_the_chat_parsers_errors_name_the_place_that_the_client_wrote(client, truncation):
    def place(path, **body):
        return refusal(client, path, truncation=truncation, **body).partition(":")[0]

    call = {"type": "function_call", "call_id": "a", "name": "b", "arguments": "{}"}
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "c"}]}
    file = {"type": "input_file", "file_data": f"data:application/pdf;base64,{BROKEN_PDF}"}
    result = {"type": "function_call_output", "call_id": "a", "output": [file]}
    assert place("/v1/responses", input=[user("a"), thought, call, call, result]) == "input.4"
    answer = {"role": "assistant", "content": [{"type": "output_text", "txet": "d"}]}
    assert place("/v1/responses", input=[user("a"), thought, answer, call], instructions="e") == "input.2"
    more = [call, {"role": "assistant", "content": "f"}] * 2
    assert place("/v1/responses", input=[user("a"), answer, *more]) == "input.1 to input.5"

    source = {"type": "base64", "media_type": "application/pdf", "data": BROKEN_PDF}
    results = user(*({"type": "tool_result", "tool_use_id": name, "content": "a"} for name in "ab"))
    messages = [results, user({"type": "document", "source": source})]
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        assert place(path, messages=messages, system="b") == "messages.1"
        assert place(path, messages=[user("a")], system=[{"type": "text", "text": "b", "c": 1}]) == "system"


@pytest.mark.parametrize("truncation", ["auto", "disabled"])
def test_an_error_page_that_is_sent_as_a_pdf_is_not_read_as_text(client, truncation):
    data = base64.b64encode(b"<html>Not Found</html>").decode()
    document = {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": data},
    }
    message = refusal(client, "/v1/messages", messages=[user(document)], max_tokens=1, truncation=truncation)
    assert "not in a supported format" in message


def test_a_tool_or_a_choice_in_the_form_of_another_api(client):
    nested, flat = {"type": "function", "function": {"name": "a"}}, {"type": "function", "name": "a"}
    assert 'parameters beside "type"' in refusal(client, "/v1/responses", input="a", tools=[nested])
    assert 'needs its "name"' in refusal(client, "/v1/responses", input="a", tools=[flat], tool_choice=nested)
    choice = {"type": "tool"}
    assert "needs its name" in refusal(client, "/v1/messages", messages=[user("a")], tool_choice=choice)


def test_a_last_call_without_a_result_stays_in_the_prompt(client):
    def count(arguments):
        call = {"type": "tool_use", "id": "a", "name": "b", "input": arguments}
        messages = [user("a"), {"role": "assistant", "content": [call]}]
        return client.post("/v1/messages/count_tokens", json={"messages": messages}).json()["input_tokens"]

    assert count({"path": "notes.txt"}) > count({})
