"""These tests cover LoRA adapters that the server offers as models."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import chats, reference, scripted
from tests.support.serving import as_json, serving, wait_for
from tests.support.weights import adapters

CHAT = chats.mixed_chats()[0]
FLAGS = ["--device=cpu", "--dtype=float32", "--max-model-len=128", "--enable-lora"]


def logprobs(server, model):
    reply = server.client.chat.completions.create(
        model=model, messages=as_json(CHAT), temperature=0, max_tokens=4, logprobs=True
    )
    assert reply.model == model
    return pytest.approx([entry.logprob for entry in reply.choices[0].logprobs.content], abs=1e-3)


@pytest.mark.lengthy
def test_adapters_are_listed_loaded_and_unloaded(mllama, tmp_path, monkeypatch):
    wanted = {"m": reference.greedy(mllama, CHAT, 4).logprobs}
    for seed, name in enumerate("ab"):
        tuned = adapters.write(mllama, tmp_path / name, seed, target_modules=adapters.EVERY_MAP)
        wanted[name] = tuned.greedy(CHAT, 4).logprobs
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    modules = [f"a={tmp_path / 'a'}", f'{{"name": "b", "path": "{tmp_path / "b"}"}}']
    with serving(mllama, *FLAGS, "--lora-modules", *modules) as server:

        def post(action, **body):
            return server.http.post(f"/v1/{action}_lora_adapter", json=body).status_code

        cards = server.http.get("/v1/models").json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [("m", None), ("a", "m"), ("b", "m")]
        assert all(wanted[name] == logprobs(server, name) for name in "amb")

        other = str(tmp_path / "b")
        assert [post("load", lora_name=name, lora_path=other) for name in "amc"] == [400, 400, 200]
        assert post("load", lora_name="a", lora_path=str(tmp_path), load_inplace=True) == 400
        assert wanted["a"] == logprobs(server, "a")
        assert post("load", lora_name="a", lora_path=other, load_inplace=True) == 200
        assert wanted["b"] == logprobs(server, "a")
        assert [post("unload", lora_name=name) for name in "aam"] == [200, 404, 404]
        assert server.http.post("/v1/completions", json={"model": "a", "prompt": "hi"}).status_code == 404


@pytest.mark.lengthy
def test_a_metric_names_the_adapters_that_run_and_wait(checkpoint, tmp_path):
    model = checkpoint("llama-tiny")
    for seed, name in enumerate("abc"):
        adapters.write(model, tmp_path / name, seed, target_modules=["q_proj"])
    modules = {"lora_modules": [f"{name}={tmp_path / name}" for name in "abc"]}

    def in_use():
        families = text_string_to_metric_families(client.get("/metrics").text)
        (info,) = (x for family in families for x in family.samples if x.name == "vllm:lora_requests_info")
        return [info.labels[name] for name in ("max_lora", "running_lora_adapters", "waiting_lora_adapters")]

    def ask(name, tokens):
        body = {"model": name, "prompt": "a", "max_tokens": tokens, "ignore_eos": True}
        return pool.submit(client.post, "/v1/completions", json=body)

    with scripted.in_process(model, modules, enable_lora=True) as client, ThreadPoolExecutor(2) as pool:
        assert in_use() == ["1", "", ""]
        replies = [ask("b", 1000)]
        wait_for(lambda: in_use() == ["1", "b", ""], 20)
        replies.append(ask("a", 1))
        wait_for(lambda: in_use() == ["1", "b", "a"], 20)
        assert all(reply.result().is_success for reply in replies)
        wait_for(lambda: in_use() == ["1", "", ""], 20)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--lora-modules=a=b"], "set --enable-lora"), (["--enable-lora", "--lora-modules=a"], "NAME=PATH")],
)
def test_wrong_modules_stop_the_start(run, mllama, monkeypatch, flags, message):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    status, _, said = run("serve", mllama, "--port=0", "--device=cpu", *flags)
    assert (status, message in said) == (2, True)
