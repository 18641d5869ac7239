"""Lists the files of a folder run: those in a folder, those that a glob matches, or those named singly."""

import glob
import logging
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hpu_mm.batch.journal import journal_of
from hpu_mm.errors import ConfigError
from hpu_mm.multimodal.sources import kind_of

logger = logging.getLogger(__name__)


class NothingToReadError(ConfigError):
    """This error says that a folder has no file of a kind that the model takes."""


class ListedFile(NamedTuple):
    """A listed file is one input of a folder run."""

    name: str  # its rows' custom_id
    path: Path
    kind: str  # "image" (which includes documents), "video", "audio" or "text"


class Listing(NamedTuple):
    """A listing holds a run's files in the order of their rows."""

    files: list[ListedFile]
    root: Path  # the folder to which the files' names are relative


def names_several(source: str) -> bool:
    """Tells whether `--input` names a folder or a glob, and not a single file."""
    path = os.path.expanduser(source)  # noqa: PTH111 - Unlike Path's, these never raise.
    return os.path.isdir(path) or (glob.has_magic(path) and not os.path.exists(path))  # noqa: PTH110, PTH112


def list_folder(source: str, kinds: Collection[str], excluded: Iterable[str | Path | None] = ()) -> Listing:
    """Lists the files of the given kinds in a folder or a glob, without hidden ones, like macOS's ._ files.

    Text files count only where there is no media, since beside media they are usually notes or labels.
    `excluded` names the run's own files, such as its output and its schema.
    """
    root = Path(source).expanduser()
    pattern = f"{glob.escape(str(root))}/**" if root.is_dir() else str(root)
    paths = sorted(Path(name) for name in set(_matches(pattern)) if os.path.isfile(name))  # noqa: PTH113
    own = {os.path.realpath(os.path.expanduser(name)) for name in excluded if name}  # noqa: PTH111
    files = [
        ListedFile(str(path.relative_to(root) if root.is_dir() else path), path, kind_of(path))
        for path in paths
        if os.path.realpath(path) not in own and not _is_stored_output(path)
    ]
    taken = [file for file in files if file.kind in kinds]
    media = [file for file in taken if file.kind != "text"]
    if not taken:
        raise NothingToReadError(
            f"{source} has no {' or '.join(kinds)} files that this model takes; check it"
        )
    if others := [file.name for file in files if file.kind not in kinds]:
        logger.warning(
            "%d files are not media that this model takes, and are left out, such as %s",
            len(others),
            others[0],
        )
    if media and (texts := [file for file in taken if file.kind == "text"]):
        logger.warning(
            "%d text files lie among the media, and are left out, such as %s; "
            "a second run takes them if its --input is a glob of only those, such as '%s'",
            len(texts),
            texts[0].name,
            (root / "**" if root.is_dir() else texts[0].path.parent) / f"*{texts[0].path.suffix}",
        )
    return Listing(media or taken, root if root.is_dir() else Path())


def list_named(kinds: Mapping[str, str]) -> Listing:
    """Lists files that were named one by one, with their kinds. One alone is named as in its folder."""
    paths = {name: Path(os.path.expanduser(name)) for name in kinds}  # noqa: PTH111
    for name, path in paths.items():
        if not os.path.isfile(path):  # noqa: PTH113
            cause = "is not a regular file" if os.path.exists(path) else "does not exist"  # noqa: PTH110
            raise ConfigError(f"{name} {cause}; give the path of a file on this host")
    if len(paths) == 1:
        ((name, path),) = paths.items()
        return Listing([ListedFile(path.name, path, kinds[name])], path.parent)
    return Listing([ListedFile(str(path), path, kinds[name]) for name, path in paths.items()], Path())


def _is_stored_output(path: Path) -> bool:
    """Tells whether a file is in the journal of any run's output, or is an output that has a journal."""
    if kind_of(path) not in ("text", ""):
        return False
    return path.parent.suffix == ".journal" or os.path.isdir(journal_of(path))  # noqa: PTH112


def _matches(pattern: str) -> Iterator[str]:
    """Yields what `glob` does, but lets ** enter each folder only once, however many links lead to it."""
    before, stars, after = f"/{pattern}/".partition("/**/")
    if not stars:
        yield from glob.glob(pattern)  # noqa: PTH207
        return
    roots = glob.glob(before[1:] + "/") if before else [""]  # noqa: PTH207
    for folder in _folders_under(roots):
        yield from _matches(os.path.join(glob.escape(folder), after[:-1] or "*"))  # noqa: PTH118


def _folders_under(roots: list[str]) -> Iterator[str]:
    """Yields each folder once. Links are followed last, so a folder gets its real name where possible."""
    pending = deque(sorted(roots))
    seen = set()
    while pending:
        folder = pending.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        yield folder
        for child in sorted(glob.glob(os.path.join(glob.escape(folder), "*", ""))):  # noqa: PTH118, PTH207
            if not Path(child).is_symlink():
                pending.appendleft(child)
            elif not any(
                Path(os.path.realpath(root)).is_relative_to(os.path.realpath(child)) for root in roots
            ):
                pending.append(
                    child
                )  # A link to a parent folder is skipped, as it would lead out of the tree.
