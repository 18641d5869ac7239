"""These tests cover Qwen2.5-VL's image sizes and video timing, in the forms that its users send."""

import base64
import io

import numpy as np
import pytest
import torch

from hpu_mm import LLM, RequestError, SamplingParams
from tests.support import chats
from tests.support.chats import picture, user
from tests.support.inputs.recordings import video_file
from tests.support.serving import data_url

SCORED = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
FRAMES = [picture(seed, (56, 56)) for seed in range(8)]
PROMPT = "<|vision_start|><|video_pad|><|vision_end|>what?"


@pytest.fixture(scope="module")
def qwen(checkpoint):
    with LLM(checkpoint("qwen2.5-vl-tiny"), device="cpu", dtype="float32", max_model_len=240) as llm:
        yield llm


def media_tokens(llm, *parts, params=SCORED, **options):
    ids = llm.chat([user(*parts)], params, **options)[0].prompt_token_ids
    pads = llm.get_tokenizer().convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])
    return sum(token in pads for token in ids)


def score(llm, video, **settings):
    prompt = {"prompt": PROMPT, "multi_modal_data": {"video": video}, "mm_processor_kwargs": settings}
    return llm.generate(prompt, SCORED)[0].outputs[0].cumulative_logprob


def test_given_frames_are_scaled_to_fit_and_a_small_picture_is_left_alone(qwen):
    assert media_tokens(qwen, picture(0, (28 * 14, 28 * 13)), "what?") == 14 * 13
    assert 100 < media_tokens(qwen, chats.video(0, 8, (640, 480))) < 200


def test_a_size_that_the_user_set_is_never_changed(qwen):
    pixels = {"max_pixels": 256 * 28 * 28}
    photo = {"type": "image", "image": picture(0, (4032, 3024))}
    for parts, settings in (([photo], pixels), ([photo | pixels], None)):
        with pytest.raises(RequestError, match="This model's maximum context length is 240 tokens"):
            media_tokens(qwen, *parts, mm_processor_kwargs=settings)


def test_pixel_limits_work_on_any_part(qwen):
    image, limit = picture(0, (280, 280)), {"max_pixels": 9 * 28 * 28}
    clip = "data:video/mp4;base64," + base64.b64encode(video_file([image] * 4, 2)).decode()
    for part, tokens in [
        ({"type": "image_pil", "image_pil": image, **limit}, 9),
        ({"type": "image_url", "image_url": {"url": data_url(image)}, **limit}, 9),
        ({"type": "image_url", "image_url": {"url": data_url(image), **limit}}, 9),
        ({"type": "image", "image": picture(0, (28, 28)), "min_pixels": 25 * 28 * 28}, 25),
        ({"image": image, "resized_height": 56, "resized_width": 84}, 6),
        ({"type": "video", "video": [image] * 4, **limit}, 18),
        ({"type": "video", "video": [image] * 4, "total_pixels": 8 * 28 * 28}, 8),
        ({"type": "video_url", "video_url": {"url": clip}, **limit}, 18),
    ]:
        assert media_tokens(qwen, part, FRAMES[0]) == tokens + 4
    with pytest.raises(RequestError, match="has 'video_start'"):
        media_tokens(qwen, {"type": "video", "video": FRAMES, "video_start": 1})


def test_pixel_limits_on_a_part_work_for_other_families_too(llm):
    image = picture(0, (200, 200))
    limited = llm.chat([user({"type": "image", "image": image, "max_pixels": 2500})], SCORED)
    resized = llm.chat([user(image.resize((50, 50)))], SCORED)
    assert limited[0].outputs[0].cumulative_logprob == pytest.approx(
        resized[0].outputs[0].cumulative_logprob, abs=1e-4
    )


def test_the_forms_of_vllm_and_qwen_vl_utils(qwen):
    array = np.stack(FRAMES)
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2)
    metadata = {"fps": 30, "total_num_frames": 120, "duration": 4.0, "video_backend": "opencv"}
    sampled = metadata | {"frames_indices": list(range(0, 120, 15)), "do_sample_frames": False}
    whole = {"fps": 6, "total_num_frames": 22, "frames_indices": list(range(22))}
    wanted = pytest.approx(score(qwen, FRAMES, fps=2), abs=1e-4)
    assert score(qwen, FRAMES, fps=30) != wanted
    assert score(qwen, (array, sampled)) == wanted
    assert score(qwen, [(tensor.float(), sampled)], do_sample_frames=False) == wanted
    assert score(qwen, [tensor.float()], fps=[2.0]) == wanted
    assert score(qwen, tensor / 255) == score(qwen, list(tensor)) == wanted
    every_third = (array.repeat(3, 0)[:22], whole)
    assert score(qwen, every_third, do_sample_frames=True, nframes=8) == pytest.approx(
        score(qwen, FRAMES, fps=8 / 22 * 6), abs=1e-4
    )
    assert media_tokens(qwen, FRAMES[0], mm_processor_kwargs={"fps": [], "do_sample_frames": False}) == 4


def test_frames_as_jpegs_in_one_url(qwen):
    files = []
    for frame in FRAMES[:3]:
        frame.save(buffer := io.BytesIO(), "JPEG")
        files.append(buffer.getvalue())
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)
    parts = {"type": "video_url", "video_url": {"url": url}}, {"type": "video", "video": files}
    first, second = (qwen.chat([user(part)], SCORED)[0].outputs[0] for part in parts)
    assert first.cumulative_logprob == pytest.approx(second.cumulative_logprob, abs=1e-4)


@pytest.mark.parametrize(
    ("frames", "settings", "sampled"),
    [
        (5, {}, 4),
        (1, {}, 1),
        (3, {}, 2),
        (39, {}, 6),
        (40, {}, 8),
        (60, {"max_frames": 7}, 6),
        (60, {"nframes": 2}, 2),
    ],
)
def test_a_file_gives_an_even_number_of_frames_and_at_least_four(qwen, frames, settings, sampled):
    part = {"type": "video", "video": video_file([FRAMES[0]] * frames, 10), **settings}
    assert media_tokens(qwen, part) == 4 * -(-sampled // 2)
