"""Asks for the vectors of a folder run, and writes them as a NumPy archive or as JSON Lines.

Both hold only current vectors, so that a search never finds a file that is gone or has changed.
"""

import base64
import json
import logging
import zipfile
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from hpu_mm.batch.journal import Entry, JournaledOutput, journal_of
from hpu_mm.batch.mirror import MirroredFile
from hpu_mm.batch.questions import Json, Question
from hpu_mm.utils import files

logger = logging.getLogger(__name__)

FORMAT = 1
_SIGNATURE = b"hpu-mm vectors"  # This is the archive's comment, which `numpy.savez` does not write again.
_FLOAT = "<f4"


class EmbeddingQuestion(Question):
    """An embedding question asks for a vector. Its row keeps only the reply, with the vector in base64."""

    def __init__(self, fields: Json) -> None:
        """`fields` are those of each request's body, besides its input."""
        self.options = {name: value for name, value in fields.items() if value is not None}

    def request(self, part: Json) -> Json:
        packing = {"encoding_format": "base64", "endianness": "little"}
        return {"url": "/v1/embeddings", "body": self.options | packing | {"input": {"content": [part]}}}

    def fields(self, reply: Json) -> Json:
        return {}


class _VectorOutput(JournaledOutput):
    """A vector output shows the rows of an `EmbeddingQuestion`."""

    def _write_view(self, entries: Sequence[Entry], is_complete: bool) -> None:
        current = [entry for entry in entries if entry.state == "current" and entry.row.is_answered]
        self._write_vectors(current, is_complete)
        if not is_complete:
            return
        if others := [entry for entry in entries if entry.state != "current"]:
            logger.warning(
                "%s leaves out %d earlier vectors whose files are gone or changed, or that were made with "
                "other options, such as that of %s; embed their folder again to renew them",
                *(self.name, len(others), others[0].path),
            )
        if failed := sum(not entry.row.is_answered for entry in entries):
            logger.warning("%s lacks %d of its vectors; %s says why", self.name, failed, self._path)

    @abstractmethod
    def _write_vectors(self, entries: Sequence[Entry], is_complete: bool) -> None:
        """Replaces the user's file with one that holds the vectors of `entries`."""


class VectorArchive(_VectorOutput):
    """A vector archive is an .npz file. It is written before and after a run, one vector at a time."""

    def _is_unedited(self) -> bool:
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(self._view) as archive:
            return archive.comment == _SIGNATURE
        return False

    def _write_vectors(self, entries: Sequence[Entry], is_complete: bool) -> None:
        first = next((row for _, row in self._contents(entries[:1])), None)
        arrays = {
            "format": np.array(FORMAT),
            "file": np.array([entry.row.name for entry in entries], str),
            "page": np.array([entry.row.page or 1 for entry in entries], "<i4"),
            "path": np.array([entry.path for entry in entries], str),
            "made_by": np.array(json.dumps(first and first["made_by"])),
            "options": np.array(json.dumps(self._options)),
            "complete": np.array(is_complete),
        }
        shape = (len(entries), len(_vector_of(first)) if first else 0)
        with files.replacing(self._view, self._journal) as file, zipfile.ZipFile(file, "w") as archive:
            archive.comment = _SIGNATURE
            for name, array in arrays.items():
                member = zipfile.ZipInfo(f"{name}.npy")  # Its date is fixed, so equal runs give equal bytes.
                member.compress_type = zipfile.ZIP_DEFLATED
                with archive.open(member, "w", force_zip64=True) as stream:
                    np.lib.format.write_array(stream, array, allow_pickle=False)
            with archive.open(zipfile.ZipInfo("embeddings.npy"), "w", force_zip64=True) as stream:
                header = {"descr": _FLOAT, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(stream, header)
                for _, row in self._contents(entries):
                    stream.write(_vector_of(row).tobytes())


class VectorLines(_VectorOutput):
    """Vector lines are a JSON Lines file with one vector on each line, which grows as the vectors arrive."""

    def __init__(self, name: str, question: Question, cleanup: ExitStack) -> None:
        self._mirror = MirroredFile(Path(name).expanduser(), journal_of(name))
        super().__init__(name, question, cleanup)

    def append(self, row: dict[str, Any], text: Iterable[str]) -> None:
        super().append(row, text)
        if not row["error"]:
            with self._write_errors():
                self._mirror.append(self._line(row, row["source"]["path"]))

    def _is_unedited(self) -> bool:
        return self._mirror.is_unedited()

    def _write_vectors(self, entries: Sequence[Entry], is_complete: bool) -> None:
        self._mirror.replace(self._line(row, entry.path) for entry, row in self._contents(entries))

    def _line(self, row: Mapping[str, Any], path: str) -> bytes:
        line = {
            "format": FORMAT,
            "file": row["custom_id"],
            "page": row.get("page") or 1,
            "path": path,
            # Nine digits tell all float32 values apart, and take half the space of a float64's 17.
            "embedding": [float(f"{value:.9g}") for value in _vector_of(row).tolist()],
            "made_by": row["made_by"],
            "options": self._options,
        }
        return json.dumps(line).encode() + b"\n"


def _vector_of(row: Mapping[str, Any]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(row["response"]["body"]["data"][0]["embedding"]), _FLOAT)
