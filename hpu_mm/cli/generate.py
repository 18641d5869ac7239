"""Answer one prompt, about any number of images."""

import argparse

from hpu_mm.cli.options import engine_config
from hpu_mm.cli.tables import print_json
from hpu_mm.engine.llm import prepare, run_to_end
from hpu_mm.errors import RequestError
from hpu_mm.sampling_params import SamplingParams


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the user's message; the images come before it")
    add("--image", action="append", default=[], metavar="FILE", help="a file or a URL; repeat it for more")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--max-tokens", type=int, default=256, metavar="N", help="longest answer (default: 256)")
    add("--temperature", type=float, default=0.0, metavar="X", help="0 is greedy (default: 0)")
    add("--top-p", type=float, default=1.0, metavar="X", help="probability to sample from (default: 1)")
    add("--top-k", type=int, default=0, metavar="N", help="tokens to sample from (default: all)")
    add("--stop", action="append", metavar="TEXT", help="end the answer before this; repeat it for more")
    add("--ignore-eos", action="store_true", help="go on past the model's end token")


def run(arguments: argparse.Namespace) -> None:
    names = ("max_tokens", "temperature", "top_p", "top_k", "stop", "ignore_eos")
    params = SamplingParams(**{name: getattr(arguments, name) for name in names})
    if not (arguments.prompt.strip() or arguments.image):
        raise RequestError("the prompt is empty; give --prompt some text")

    startup = prepare(engine_config(arguments))  # the request is checked before any weight is loaded
    if arguments.raw or not startup.tokenizer.has_chat_template:
        prompt = {"prompt": arguments.prompt, "multi_modal_data": {"image": arguments.image}}
        request = startup.requests.from_prompt(prompt, params)
    else:
        content = [*({"type": "image", "image": image} for image in arguments.image), arguments.prompt]
        messages = [{"role": "user", "content": content}]
        request = startup.requests.from_chat(messages, params, {"add_generation_prompt": True})

    (result,) = run_to_end(startup.serve(), [request], show_progress=False)
    (output,) = result.outputs
    if output.finish_reason == "error":
        raise RequestError(str(output.stop_reason))
    if arguments.json:
        print_json(
            {
                "text": output.text,
                "token_ids": output.token_ids,
                "finish_reason": output.finish_reason,
                "prompt_tokens": len(result.prompt_token_ids),
            }
        )
    else:
        print(output.text.strip(), flush=True)
