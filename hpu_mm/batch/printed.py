"""Prints the answers of a run by page that has no output file."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, TextIO

from tqdm import tqdm

from hpu_mm.batch.files import BatchOutput


class PrintedAnswers(BatchOutput):
    """This output stores nothing. It prints each answer under its file and page, or as a line of JSON."""

    def __init__(self, as_json: bool, cleanup: ExitStack) -> None:
        super().__init__(os.devnull, cleanup)
        self._as_json = as_json

    def is_same_file(self, stream: TextIO) -> bool:
        return stream is sys.stdout

    def append(self, row: dict[str, Any], text: Iterable[str]) -> None:
        super().append(row, ())
        name, page, answer = row["custom_id"], row.get("page"), row.get("answer")
        error = row["error"] and row["response"]["body"]["error"]["message"]
        if self._as_json:
            printed = json.dumps({"file": name, "page": page, "answer": answer, "error": error})
        else:
            heading = f"==> {name}, page {page} <==" if page else f"==> {name} <=="
            answer = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
            printed = f"{heading}\n{f'(no answer: {error})' if error else answer}\n"
        with tqdm.external_write_mode():  # This keeps the progress bar out of the answers on a terminal.
            print(printed.encode(errors="backslashreplace").decode(), flush=True)
