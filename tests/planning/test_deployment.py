"""Tests the search for the fewest cards, its range, and that every output describes the chosen replica."""

import json
import shlex

import pytest

from hpu_mm.cli import build_parser
from hpu_mm.cli.options import engine_config
from hpu_mm.config import EngineConfig
from hpu_mm.planning.traffic.synthetic import RequestSizes, synthetic_traffic
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support.published import CONFIGS

SMALL = ["--max-model-len=256", "--max-num-seqs=2", "--max-num-batched-tokens=128"]


@pytest.mark.lengthy
def test_the_fewest_cards(run, tmp_path):
    """The launch command's settings give the printed figures, and miss the targets on one card fewer."""
    model, plan, page = CONFIGS / "llama-3.1-8b", tmp_path / "plan.json", tmp_path / "plan.html"
    sizes = "--text-tokens=500-1500", "--output-tokens=10-30", "--max-model-len=2048"
    targets = "--first-token-ms=400", "--per-token-ms=60"
    found = json.loads(
        run("plan", model, "--rate=60", *sizes, *targets, "--output", plan, "--report", page, "--json")[1]
    )
    deployment, cards, predicted = found["deployment"], found["cards_needed"], found["predicted"]
    assert (cards, deployment["quantization"], found["quantization"]) == (
        deployment["replicas"],
        "fp8",
        "fp8",
    )
    assert cards > 60 * 1000 * 14e9 / 865e12
    assert (predicted["arrivals_per_second"], predicted["notices"]) == (60 / cards, [])
    assert predicted["per_token_ms"] == deployment["per_token_ms"]

    command = shlex.split(deployment["command"])
    assert (command[:3], deployment["needs_ray"]) == (["hpu-mm", "serve", str(model)], False)
    settings = command[3:]
    given = dict(zip(settings[::2], settings[1::2], strict=True))
    assert (given["--bucket-plan"], given["--data-parallel-size"]) == (str(plan), str(cards))

    def served(count):
        flags = *settings, f"--data-parallel-size={count}", "--json"
        return json.loads(run("plan", model, "--rate=60", *sizes[:2], *flags)[1])

    def meets(metrics):
        return metrics["first_token_ms"]["p99"] <= 400 and metrics["per_token_ms"]["p99"] <= 60

    fewest, most = found["cards_needed_range"]
    assert fewest < cards < most
    by_count = {count: served(count) for count in {fewest - 1, fewest, cards - 1, cards, most - 1, most}}
    for key in ("weights_bytes", "limits", "buckets", "kv_blocks"):
        assert by_count[cards][key] == found[key]
    assert by_count[cards]["predicted"]["first_token_ms"] == pytest.approx(predicted["first_token_ms"])
    for count, result in by_count.items():
        ends = result["predicted"]["range"]
        met = meets(ends["fast"]), meets(result["predicted"]), meets(ends["slow"])
        assert met == (count >= fewest, count >= cards, count >= most)

    text = page.read_text()
    for words in (f"to {most} at its slow end", "FP8 weights", f"--bucket-plan {plan}", "range of the p99"):
        assert words in text


@pytest.mark.lengthy
def test_a_target_that_only_fast_steps_meet_and_one_that_none_do(run, checkpoint):
    ask = ["plan", checkpoint("llama-tiny"), *SMALL, "--rate=1", "--requests=9", "--words=9"]
    ask += ["--output-tokens=4", "--tensor-parallel-size=1"]
    alone = json.loads(run(*ask, "--json")[1])["predicted"]["per_token_ms"]["p99"]
    found = json.loads(run(*ask, f"--per-token-ms={1.1 * alone}", "--json")[1])
    assert (found["cards_needed"], found["cards_needed_range"]) == (1, [1, None])
    status, printed, _ = run(*ask, f"--per-token-ms={alone / 2}")
    assert (status, "No number of cards meets" in printed, "The given replica" in printed) == (1, True, True)


@pytest.mark.parametrize(
    ("flags", "start", "reason"),
    [
        ("--data-parallel-size=8", "hpu-mm serve", None),
        pytest.param(
            "--data-parallel-size=4 --tensor-parallel-size=2", "hpu-mm serve", None, marks=pytest.mark.slow
        ),
        ("--data-parallel-size=9 --tensor-parallel-size=2", "serve run", "its 18 cards take 3 hosts"),
    ],
)
def test_the_command_needs_ray_only_for_several_hosts_and_says_so(run, checkpoint, flags, start, reason):
    ask = [checkpoint("llama-tiny"), *SMALL, *flags.split()]
    *_, note, command = run("plan", *ask)[1].splitlines()
    assert command.startswith(start)
    if reason:
        assert f"needs Ray, because {reason}" in note
        assert ("replicas=9" in command, "data_parallel_size" in command) == (True, False)
    else:
        assert "Ray" not in note
        words = shlex.split(command)[1:], ["serve", *map(str, ask)]
        printed, asked = (engine_config(build_parser().parse_args(each)) for each in words)
        assert printed == asked


def images_of(name, side=None, images=(1, 1), **settings):
    resolved = ResolvedConfig.read(EngineConfig(model=CONFIGS / name, **settings))
    return synthetic_traffic(resolved, RequestSizes(images=images, image_side=side), None, 20).rows


@pytest.mark.lengthy
def test_images_are_sized_by_the_models_preprocessor():
    """Llama's tile is 560 pixels a side, and each of Qwen3-VL's tokens covers 32."""
    for side, tiles in ((None, 4), ((100, 560), 1), ((561, 1120), 4)):
        assert {row.image_tiles for row in images_of("llama-3.2-11b-vision", side)} == {(tiles,)}
    for side, tokens in ((None, 126 * 94), ((640, 640), 400)):
        assert {row.image_tokens for row in images_of("qwen3-vl-8b", side, max_model_len=32768)} == {
            (tokens,)
        }
    for row in images_of("qwen3-vl-8b", images=(2, 2), max_model_len=4096):
        assert 3800 < row.text_tokens + sum(row.image_tokens) + row.output_tokens <= 4096


@pytest.mark.lengthy
def test_the_assumed_images_are_named(run, mllama):
    ask = ["plan", mllama, *SMALL, "--requests=3", "--words=5", "--output-tokens=2"]
    assert "4,032 by 3,024 pixels (assumed to be a phone's photo" in run(*ask)[1]
    sizes = json.loads(run(*ask, "--image-side=8-9", "--json")[1])["predicted"]["traffic"]
    assert (sizes["image_width"], sizes["image_tiles"], sizes["assumed_image"]) == ([8, 9], [1, 1], None)


@pytest.mark.parametrize("words", ["--words", "--text-tokens", "--prompt-tokens"])
def test_plan_and_bench_take_the_same_traffic(words):
    flags = f"--requests=7 --rate=2 --images=0-3 --image-side=9-90 {words}=4-8 --output-tokens=5 --trace=t"
    wanted = {"requests": 7, "rate": 2, "images": (0, 3), "image_side": (9, 90), "words": (4, 8)}
    for command in ("plan", "bench"):
        parsed = vars(build_parser().parse_args([command, "model", *flags.split()]))
        assert parsed.items() >= (wanted | {"output_tokens": (5, 5), "trace": "t"}).items()
