"""Renders the report's templates. All markup lives in templates/, and every value that enters it is escaped."""

from typing import Any

import jinja2

from async_rlhf.tracking.text import duration, number, printable


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: round(value, 2) if isinstance(value, float) else value,  # coordinates
    )
    environment.filters |= {"duration": duration, "number": number, "percent": "{:.0%}".format}
    return printable(environment.get_template(template).render(values)) + "\n"
