"""Write a report: one self-contained page, with its figures and tables as files beside it."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from parsp_mm import ranks
from parsp_mm.console import notice, printable
from parsp_mm.errors import first_line, require
from parsp_mm.files import file_name, replacing, write_text
from parsp_mm.registry import sections as added_sections
from parsp_mm.report.figures import STYLE, to_one_column
from parsp_mm.report.run_sections import FOLLOWING, LEADING
from parsp_mm.report.summary import MOST_COLUMNS, SUMMARIES, run_label
from parsp_mm.report.tables import is_numeric, shown, to_csv, to_latex, to_markdown
from parsp_mm.section import Section
from parsp_mm.store.folder import RunFolder, holds_run
from parsp_mm.store.report_files import FORMS, PAGE, make_room
from parsp_mm.store.results import averaged_tasks

MOST_OPEN_ROWS = 30
MEANINGS = {
    "AP": "mean score when learned",
    "FP": "mean score at the end",
    "Forget": "what was lost in between",
    "BWT": "mean change of earlier tasks",
}


def write_run_report(run: RunFolder) -> None:
    assert run.path is not None
    if ranks.index() > 0:
        return
    record, results = run.record, run.results
    with rc_context(STYLE):
        sections = [*(build(run) for build in LEADING), *_added(run), *(build(run) for build in FOLLOWING)]
        for table in (table for section in sections if section for table in section.tables):
            if len(table.rows) > MOST_OPEN_ROWS and len(record.tasks) > MOST_COLUMNS and not table.folded_under:
                table.folded_under = f"All {len(table.rows)} rows"
        write_page(
            run.path,
            title=f"{run_label(run)} on {Path(record.setup.model).name or 'a model'}",
            subtitle=_in_order(results["tasks"]) or "No task has been learned yet.",
            headlines={
                name: (shown(results[key]) or "n/a", MEANINGS[name])
                for name, key in SUMMARIES.items()
                if averaged_tasks(record)
            },
            sections=[section for section in sections if section],
        )


def _in_order(names: Sequence[str]) -> str:
    return f"{len(names)} tasks, from {names[0]} to {names[-1]}" if len(names) > MOST_COLUMNS else " → ".join(names)


def write_comparison(runs: Sequence[RunFolder], folder: Path, against: str | None = None) -> list[Section]:
    # Here, so that one run's report does not need scipy.
    from parsp_mm.report.comparison import comparison_sections

    require(not holds_run(folder), f"{folder} holds a run, whose report would be replaced; choose another folder")
    models = dict.fromkeys(Path(run.record.setup.model).name for run in runs)
    with rc_context(STYLE):
        sections = comparison_sections(runs, against)
        write_page(
            folder, title=f"{len(runs)} runs compared", subtitle=", ".join(models), headlines={}, sections=sections
        )
    return sections


def _added(run: RunFolder) -> list[Section | None]:
    found = []
    for name, build in added_sections.entries().items():
        try:
            found.append(build(run))
        except Exception as error:  # A plug-in's fault must not cost a finished run its report.
            notice(f"The report's section '{name}' failed: {type(error).__name__}: {first_line(error)}")
    return found


def _save(figure: Figure, stem: Path, form: str) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        # The tables show a name in any script, and of any length; a figure has one font and little room.
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        figure.savefig(content, format=form, bbox_inches=None if form == "png" else "tight")
    drawn = printable(content.getvalue().decode()).encode() if form == "svg" else content.getvalue()
    with replacing(Path(f"{stem}.{form}")) as partial:
        partial.write_bytes(drawn)
    return drawn


def write_page(
    folder: Path, *, title: str, subtitle: str, headlines: Mapping[str, tuple[str, str]], sections: Sequence[Section]
) -> None:
    is_ours = not (folder / PAGE).is_file() or holds_run(folder) or b"parsp-mm" in (folder / PAGE).read_bytes()
    require(is_ours, f"{folder / PAGE} is not a report of ours, and would be replaced; choose another folder")
    stems = [("figures", name) for section in sections for name in section.figures]
    stems += [("tables", table.name) for section in sections for table in section.tables]
    make_room(folder, {f"{place}/{file_name(name)}.{form}" for place, name in stems for form in FORMS[place]})
    images = {}
    for section in sections:
        for name, figure in section.figures.items():
            images[figure] = base64.b64encode(_save(figure, folder / "figures" / file_name(name), "png")).decode()
            to_one_column(figure)
            for form in ("pdf", "svg"):
                _save(figure, folder / "figures" / file_name(name), form)
        for table in section.tables:
            stem = folder / "tables" / file_name(table.name)
            # The byte order mark tells Excel that this is UTF-8.
            write_text(Path(f"{stem}.csv"), to_csv(table), "utf-8-sig")
            write_text(Path(f"{stem}.md"), to_markdown(table))
            write_text(Path(f"{stem}.tex"), to_latex(table))
    environment = Environment(loader=PackageLoader("parsp_mm.report", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("page.html.jinja").render(
        title=title,
        subtitle=subtitle,
        headlines=headlines,
        sections=sections,
        images=images,
        shown=shown,
        is_numeric=is_numeric,
    )
    write_text(folder / PAGE, printable(page))
