"""The report as one self-contained page."""

import base64
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import jinja2

from latentbench.files import safe_name
from latentbench.report.formats import Table
from latentbench.report.gallery import Picture
from latentbench.report.results import Section
from latentbench.report.score_plots import MAX_ROWS, MAX_TASKS
from latentbench.report.tables import provenance
from latentbench.report.verdicts import NOT_RUN, Judged


def render(
    sections: Sequence[Section],
    judged: Sequence[Judged],
    overview: Sequence[Table],
    tables: Mapping[str, Sequence[Table]],
    pictures: Sequence[Picture],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("latentbench.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "safe_name": safe_name,
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    environment.tests["finite"] = math.isfinite
    entries = [entry for section in sections for entry in section.entries]
    return environment.get_template("page.html.jinja").render(
        sections=sections,
        provenance=provenance(entries),
        quick=any(entry.budget == "quick" for entry in entries),
        failed=sum(entry.failed for entry in entries),
        crowded=len(sections) > MAX_TASKS or any(len(s.entries) > MAX_ROWS for s in sections),
        limits=(MAX_TASKS, MAX_ROWS),
        claims=judged,
        # A report of the user's own recordings should open on those.
        any_verdict=any(claim.verdict != NOT_RUN for claim in judged),
        overview={table.name: table for table in overview},
        tables=tables,
        pictures=pictures,
        gaps={section.name: _gaps(section) for section in sections},
    )


def _gaps(section: Section) -> dict[tuple[str, str], dict[str, list[int]]]:
    """The seeds of each row that has no scores, by status and reason."""
    gaps: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for entry in section.entries:
        for record in entry.records:
            if record.status != "ok":
                gaps[record.status, record.reason][entry.label].append(record.seed)
    return gaps
