"""These tests divide the cards and cores of made-up hosts among the engines of data parallelism."""

import os
import random
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from hpu_mm import LLM, ConfigError, env
from hpu_mm.backends.recipe_cache import RecipeCache
from hpu_mm.config import EngineConfig
from hpu_mm.engine.parallel import placement
from hpu_mm.engine.parallel.placement import divide_cores, place_engines
from hpu_mm.engine.parallel.recipes import must_compile_first, with_shared_recipes
from hpu_mm.executors.remote import reserved_port

MODULES = [5, 4, 7, 6, 2, 3, 0, 1]  # As on a real host, a card's index is not its module id.


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes up a host with eight cards, and two NUMA nodes of eight cores. CPU n + 16 is CPU n's twin."""
    for index, module in enumerate(MODULES):
        address = f"0000:{index:02x}:00.0"
        write(tmp_path / f"class/accel/accel{index}/device/module_id", module)
        write(tmp_path / f"class/accel/accel{index}/device/pci_addr", address)
        nearby = "0-7,16-23" if module > 3 else "8-15,24-31"
        write(tmp_path / f"bus/pci/devices/{address}/local_cpulist", nearby)
        write(tmp_path / f"dev/accel{index}", "")
    for cpu in range(32):
        twins = f"{cpu % 16},{cpu % 16 + 16}"
        write(tmp_path / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", twins)
    monkeypatch.setattr(placement, "_SYSFS", tmp_path)
    monkeypatch.setattr(placement, "_DEVICES", tmp_path / "dev")
    monkeypatch.setattr(placement, "set_up_stack", lambda config: config.may_use_card)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)
    for name in ("OMP_NUM_THREADS", "HABANA_VISIBLE_MODULES", "PT_HPU_RECIPE_CACHE_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def place(engines, ranks=1, **settings):
    config = EngineConfig(model="m", data_parallel_size=engines, tensor_parallel_size=ranks, **settings)
    return place_engines(config)


def test_each_engine_gets_neighbouring_modules_and_whole_cores_beside_them(host, monkeypatch):
    monkeypatch.setenv("HLS_MODULE_ID", "3")
    places = place(4, 2)
    assert list(map(str, places)) == [
        "the Gaudi modules 0, 1 and the CPUs 8-11,24-27",
        "the Gaudi modules 2, 3 and the CPUs 12-15,28-31",
        "the Gaudi modules 4, 5 and the CPUs 0-3,16-19",
        "the Gaudi modules 6, 7 and the CPUs 4-7,20-23",
    ]
    variables = places[2].variables
    assert (variables["HABANA_VISIBLE_MODULES"], variables["OMP_NUM_THREADS"]) == ("4,5", "2")
    assert "HLS_MODULE_ID" not in variables
    assert {(x.config.device, x.config.gpu_memory_utilization) for x in places} == {("hpu", 0.9)}


def test_the_operators_list_and_a_containers_devices_limit_the_cards(host, monkeypatch):
    for index in (0, 1, 6, 7):
        (host / f"dev/accel{index}").unlink()
    assert [x.modules for x in place(4)] == [(2,), (3,), (6,), (7,)]
    with pytest.raises(ConfigError, match="tensor_parallel_size 2 needs 6 Gaudi cards, and this host has 4;"):
        place(3, 2)
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "7, 2,7,0")
    assert [x.modules for x in place(2)] == [(7,), (2,)]
    with pytest.raises(ConfigError, match="needs 3 Gaudi cards, and HABANA_VISIBLE_MODULES names 2 that"):
        place(3)
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "0;1")
    with pytest.raises(ConfigError, match="must list module ids"):
        place(2)


def test_engines_on_the_cpu_share_its_memory(host):
    places = place(4, device="cpu", gpu_memory_utilization=0.02, profile_dir="traces")
    assert [x.config.gpu_memory_utilization for x in places] == [0.005] * 4
    assert [x.config.profile_dir for x in places] == [f"traces/engine{number}" for number in range(4)]
    assert str(places[1]) == "the CPUs 4-7,20-23"
    assert str(places[1]._replace(modules=(3,))) == "the Gaudi module 3 and the CPUs 4-7,20-23"
    assert "HABANA_VISIBLE_MODULES" not in places[1].variables
    assert str(place(17, device="cpu")[0]) == "every CPU"


@pytest.mark.parametrize("seed", range(30))
def test_shares_of_cores_never_overlap_and_none_is_empty_while_there_are_enough(seed):
    rng = random.Random(seed)
    cores = [frozenset({cpu, cpu + 24}) for cpu in sorted(rng.sample(range(24), rng.randint(1, 24)))]
    nodes = [
        frozenset(cpu for cpu in range(48) if cpu % 24 // size == node)
        for size, node in ((12, 0), (12, 1), (24, 0), (24, 1))
    ]
    nearby = rng.choices(nodes[: rng.choice([2, 4])], k=rng.randint(2, 8))
    shares = divide_cores(cores, nearby)
    given = [core for share in shares for core in share]
    assert len(given) == len(set(given))
    assert set(map(bool, shares)) == {len(cores) >= len(nearby)}


def test_one_engine_compiles_first_until_the_cache_has_these_settings(host, tmp_path, monkeypatch):
    first = place(2, recipe_cache=tmp_path / "recipes")[0]
    assert must_compile_first(first)
    RecipeCache(first.config.recipe_cache, replace(first.config, seed=5, device="auto")).mark_warm()
    assert not must_compile_first(first)
    assert must_compile_first(first._replace(config=replace(first.config, max_num_seqs=7)))
    assert not must_compile_first(place(2, device="cpu", recipe_cache=tmp_path / "other")[0])
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "/own,false,1024")
    (own, _) = with_shared_recipes(place(2), ExitStack())
    assert (own.config.recipe_cache, must_compile_first(own)) == (None, True)


def test_a_temporary_cache_ends_with_its_group_or_with_the_next_group(host, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write(left := tmp_path / "hpu-mm-recipes-killed/in-use", "")
    with ExitStack() as cleanup:
        groups = [with_shared_recipes(place(2), cleanup) for _ in range(2)]
        (first,), (second,) = ({Path(x.config.recipe_cache) for x in group} for group in groups)
        assert (first.is_dir(), second.is_dir(), left.parent.exists()) == (True, True, False)
    assert not list(tmp_path.glob("hpu-mm-recipes-*"))


def test_a_lone_module_is_opened_by_its_id(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HABANA_VISIBLE_MODULES": "3,4"})
    env.pin_only_module()
    assert "HLS_MODULE_ID" not in os.environ
    os.environ["HABANA_VISIBLE_MODULES"] = "3"
    env.pin_only_module()
    assert os.environ["HLS_MODULE_ID"] == "3"


def test_engines_that_start_together_get_different_ports():
    with ExitStack() as held:  # By chance alone, 600 ports that are not held would almost surely repeat.
        assert len({held.enter_context(reserved_port("127.0.0.1")) for _ in range(600)}) == 600


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs hpu-mm serve, .* or AsyncLLM"),
        ({"device": "cuda"}, "runs on one GPU"),
        ({"distributed_executor_backend": "ray"}, "without Ray"),
        ({"data_parallel_size": 0}, "data_parallel_size must be"),
        ({"data_parallel_size": 8000}, "data_parallel_size must be"),
    ],
)
def test_what_cannot_run_several_engines_says_so(settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM("m", **{"data_parallel_size": 2, **settings})
