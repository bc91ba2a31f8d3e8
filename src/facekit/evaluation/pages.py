"""Writing the pages in `templates`. They show faces, so they are private."""

from typing import Any

import jinja2

from facekit.core.files import PathLike, write_bytes


def write_page(path: PathLike, template: str, **values: Any) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("facekit.evaluation"), autoescape=True)
    write_bytes(path, environment.get_template(template).render(**values).encode(errors="replace"), private=True)
