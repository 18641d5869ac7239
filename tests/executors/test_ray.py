"""These tests run the Ray executor on a real cluster of two nodes, bound to loopback."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import httpx
import openai
import pytest

from hpu_mm import LLM, EngineError
from hpu_mm.executors.remote import free_port
from tests.support import chats
from tests.support.parity import assert_same_answers
from tests.support.serving import as_json, wait_for

# The first variable turns off Ray's usage statistics, and the second keeps the cluster on loopback.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
os.environ.update(PRIVATE)
pytestmark = pytest.mark.slow
ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    node = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
    home = tmp_path_factory.mktemp("home")
    # Without this file, Ray queries the cloud providers' metadata hosts.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        nodes.add_node(include_dashboard=False, **node)
        nodes.add_node(**node)
        ray.init(nodes.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        yield nodes
        ray.shutdown()
        nodes.shutdown()


def test_ranks_on_two_nodes_and_two_replicas(cluster, mllama, expected, llm, monkeypatch):
    options = {"device": "cpu", "dtype": "float32", "max_model_len": 256}
    with LLM(mllama, tensor_parallel_size=2, distributed_executor_backend="ray", **options) as shared:
        assert_same_answers(shared.chat(chats.mixed_chats(), chats.GREEDY), expected("mllama-tiny"))
        (group,) = ray.util.placement_group_table().values()
        assert len(set(group["bundles_to_node_id"].values())) == 2
        ray.kill(shared._engine.core.executor._actors[1])
        with pytest.raises(EngineError, match="rank 1: the worker's Ray actor died"):
            shared.generate("a")

    from ray import serve

    from hpu_mm.server.replicas import application

    monkeypatch.setenv("VLLM_API_KEY", "secret")
    port = free_port("127.0.0.1")
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(
            application(
                {"model": str(mllama), "replicas": "2", "served_model_name": "m", "seed": "5", **options}
            )
        )
        assert serve.status().applications["default"].deployments["hpu-mm"].replica_states == {"RUNNING": 2}
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret")
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        unseeded = {
            "model": "m",
            "prompt": "a",
            "temperature": 1,
            "max_tokens": 30,
            "extra_body": {"ignore_eos": True},
        }
        assert len({client.completions.create(**unseeded).choices[0].text for _ in range(12)}) == 12
        create = client.chat.completions.create
        for chat in chats.mixed_chats()[:6]:
            ask = {
                "model": "m",
                "messages": as_json(chat),
                "temperature": 0,
                "max_tokens": chats.ANSWER_TOKENS,
            }
            wanted = llm.chat(chat, chats.GREEDY)[0].outputs[0].text
            assert create(**ask).choices[0].message.content == wanted
            assert "".join(chunk.choices[0].delta.content for chunk in create(stream=True, **ask)) == wanted

        def tokens_by_replica():
            page = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
            found = re.findall(r'^vllm:generation_tokens_total\{engine="(\d)".*\} (\S+)', page, re.MULTILINE)
            return {engine: float(count) for engine, count in found}

        # The replicas' metrics take a while to appear after start-up.
        wait_for(lambda: tokens_by_replica().keys() == {"0", "1"}, 40)
        wait_for(lambda: sum(tokens_by_replica().values()) > 12 * 30, 40)
    finally:
        serve.shutdown()


def test_the_ray_data_example(cluster, mllama, tmp_path, monkeypatch):
    (folder := tmp_path / "pictures").mkdir()
    chats.picture(0, (60, 40)).save(folder / "a.png")
    (folder / "broken.jpg").write_text("no picture")
    monkeypatch.setattr(sys, "argv", ["example", str(mllama), str(folder), str(tmp_path / "rows")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/ray_data_batch.py"), run_name="__main__")
    rows = [
        json.loads(line) for file in (tmp_path / "rows").iterdir() for line in file.read_text().splitlines()
    ]
    captions = {Path(row["path"]).name: row["caption"] for row in rows}
    assert captions.pop("broken.jpg").startswith("error: ")
    assert (list(captions), captions["a.png"][:6] not in ("", "error:")) == (["a.png"], True)
