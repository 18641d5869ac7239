"""Captions every picture in a folder with Ray Data, using one engine for each card.

python examples/ray_data_batch.py MODEL FOLDER OUTPUT_FOLDER --engines 8
"""

import argparse
from typing import Any

import ray

from hpu_mm import LLM, RequestError, SamplingParams
from hpu_mm.executors.on_ray import join_or_start_cluster


class Captioner:
    """A captioner is a Ray Data actor that holds one engine and captions batches of image files."""

    def __init__(self, model: str) -> None:
        self.llm = LLM(model, limit_mm_per_prompt={"image": 1})

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"path": batch["path"], "caption": self._captions(list(batch["bytes"]))}

    def _captions(self, files: list[bytes]) -> list[str]:
        chats = [
            [{"role": "user", "content": [{"type": "image", "image": file}, "Describe it."]}]
            for file in files
        ]
        try:
            results = self.llm.chat(chats, SamplingParams(temperature=0, max_tokens=64))
        # The files are retried one by one, so that a broken file does not fail the rest of its batch.
        except RequestError as error:
            return [f"error: {error}"] if len(files) == 1 else [self._captions([file])[0] for file in files]
        return [result.outputs[0].text.strip() for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "folder", "output"):
        parser.add_argument(name)
    parser.add_argument("--engines", type=int, default=1)
    arguments = parser.parse_args()

    join_or_start_cluster()
    device = {"resources": {"HPU": 1}} if "HPU" in ray.cluster_resources() else {"num_cpus": 1}
    pictures = ray.data.read_binary_files(
        arguments.folder, include_paths=True, file_extensions=["jpg", "jpeg", "png"]
    )
    pool = ray.data.ActorPoolStrategy(size=arguments.engines)
    captions = pictures.map_batches(
        Captioner, fn_constructor_args=[arguments.model], batch_size=64, compute=pool, **device
    )
    captions.write_json(arguments.output)


if __name__ == "__main__":
    main()
