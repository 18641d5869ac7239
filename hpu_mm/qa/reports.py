"""This module writes QA results as JSON, as JUnit XML, and as a single HTML page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from PIL.Image import Image

from hpu_mm.multimodal.pixels import encode_image_url
from hpu_mm.qa.labels.comparison import RESULTS_FORMAT
from hpu_mm.qa.results import CardResult, CheckResult
from hpu_mm.utils import files
from hpu_mm.utils.html import date_and_time, write_page
from hpu_mm.utils.validation import printable
from hpu_mm.utils.versions import versions


def as_json(results: Sequence[CardResult]) -> dict[str, Any]:
    """Returns the JSON report: the verdict, the package versions, and every check of every QA card."""
    cards = [
        {
            "card": r.card,
            "model": r.model,
            "device": r.device,
            "facts": r.facts,
            "limits": r.limits,
            "notices": r.notices,
            "not_run": r.not_run,
            "checks": [_fields(c) | ({"labels": c.labels.as_json()} if c.labels else {}) for c in r.checks],
        }
        for r in results
    ]
    passed = not any(result.with_status("failed") for result in results)
    head = {"format": RESULTS_FORMAT, "date": date_and_time(), "passed": passed, "verdict": verdict(results)}
    return head | {"versions": versions(), "cards": cards}


def verdict(results: Sequence[CardResult]) -> str:
    """Returns a one-line summary of all checks, such as "Failed: 1 failed, 5 passed"."""
    counts = Counter(check.status for result in results for check in result.checks)
    listed = ", ".join(
        f"{counts[status]} {status}" for status in ("failed", "passed", "skipped") if counts[status]
    )
    outcome = "Failed" if counts["failed"] else "Passed" if counts["passed"] else "Nothing was checked"
    return f"{outcome}: {listed}"


def _fields(check: CheckResult) -> dict[str, Any]:
    """Returns a check's fields for a report, including the text of its evidence if it has any."""
    shown = {
        name: getattr(check.evidence, name) for name in ("prompt", "answer", "wrong_token") if check.evidence
    }
    return {name: getattr(check, name) for name in ("name", "status", "detail", "seconds", "repeat")} | shown


def _label_lines(check: CheckResult) -> list[str]:
    """Returns a line for each field's accuracy and for each miss, if the check ran on a dataset."""
    if not check.labels:
        return []
    return [
        *(f"field {name}: {share}" for name, share in check.labels.by_field.items()),
        *(
            f"line {row.line}, {', '.join(filter(None, (row.item, row.field)))}: "
            f"expected {row.expected!r}, got {row.answer!r}"
            for row in check.labels.miss_rows
        ),
    ]


def write_junit(path: str, results: Sequence[CardResult]) -> None:
    """Writes a JUnit XML report, with a test suite for each QA card and a test case for each check."""

    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(
            parent, tag, {name: printable(str(x)) for name, x in attributes.items()}
        )

    root = ElementTree.Element("testsuites")
    for result in results:
        failures = len(result.with_status("failed"))
        skipped = len(result.with_status("skipped"))
        suite = add(
            root,
            "testsuite",
            name=result.card,
            tests=len(result.checks),
            failures=failures,
            errors=0,
            timestamp=date_and_time(),
            skipped=skipped,
        )
        properties = add(suite, "properties")
        for name, value in {
            "format": RESULTS_FORMAT,
            "model": result.model,
            "device": result.device,
            "limits": result.limits,
            **result.facts,
            **versions(),
        }.items():
            add(properties, "property", name=name, value=value)
        for check in result.checks:
            case = add(
                suite,
                "testcase",
                classname=Path(result.card).stem,
                name=check.name,
                time=f"{check.seconds:.3f}",
            )
            if check.status == "passed":
                add(case, "system-out").text = printable("\n".join([check.detail, *_label_lines(check)]))
            else:
                outcome = add(
                    case, "failure" if check.status == "failed" else "skipped", message=check.detail
                )
                lines = [f"{name}: {value}" for name, value in _fields(check).items()]
                outcome.text = printable("\n".join([*lines, *_label_lines(check)]))
    ElementTree.indent(root)
    files.write_text(
        path, '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
    )


def write_html(path: str, results: Sequence[CardResult]) -> None:
    """Writes a self-contained HTML report, which shows each failure's prompt and pictures."""
    write_page(
        path,
        "qa.html",
        results=results,
        verdict=verdict(results),
        versions=versions(),
        printable=printable,
        data_url=_data_url,
    )


def _data_url(image: Image) -> str:
    """Returns a thumbnail of the image as a data URL."""
    small = image.copy()
    small.thumbnail((320, 320))
    return encode_image_url(small)
