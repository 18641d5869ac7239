"""Writes reports as self-contained HTML pages, from the Jinja templates in the package."""

from datetime import datetime, timezone
from typing import Any

import jinja2

from hpu_mm.utils import files


def date_and_time() -> str:
    """Returns the current UTC time in ISO 8601 form, to the second."""
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def write_page(path: str, template: str, **values: Any) -> None:
    """Renders a Jinja template to the file `path`, escaping every value that is not marked safe."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hpu_mm"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    files.write_text(path, environment.get_template(template).render(values, date=date_and_time()))
