import json

import pytest

from hpu_mm.qa.doctor import conflicts
from tests.support import on_card


def test_without_a_card(run):
    status, printed, _ = run("doctor", "--json")
    report = json.loads(printed)
    assert (status, report["facts"]["device"], report["checks"][-1]["status"]) == (0, "CPU", "skipped")


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.MODES)
def test_a_wrong_kernel_is_named_and_can_be_switched_off(mode):
    sound, broken, mended = on_card.scenario("doctor_with_a_wrong_kernel", on_card.environment(mode))
    assert (sound, mended) == ({}, {})
    assert list(broken) == ["fused rotate"]
    assert broken["fused rotate"].endswith("set disabled_kernels to rotate")


@pytest.mark.card
def test_an_operator_that_the_release_lacks_is_reported_as_skipped():
    done = on_card.command(on_card.environment(GAUDI_SIM_RELEASE="1.21"), "doctor", "--json")
    statuses = {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, statuses["FP8 experts"], statuses["FP8 attention"]) == (0, "skipped", "passed")


def test_conflicts(monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    sound = {
        "torch": "2.6.0+hpu_1.21.0",
        "habana-torch-plugin": "1.21.0.555",
        "transformers": "4.55.4",
        "optimum-habana": "1",
    }
    assert list(conflicts(sound, has_stack=True)) == []
    replaced, lazy, pin = conflicts(sound | {"torch": "2.13.0+cpu", "transformers": "5.1.0"}, has_stack=True)
    assert ("needs torch 2.6" in replaced, "PT_HPU_LAZY_MODE=0" in lazy, "4.55" in pin) == (True, True, True)
