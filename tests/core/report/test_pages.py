import csv
import shutil

import pytest

from parsp_mm import Section, Table, registry
from parsp_mm.report.pages import write_comparison, write_run_report
from parsp_mm.report.tables import to_csv, to_markdown
from parsp_mm.store.folder import RunFolder

SCRIPT = "<script>document.title='run'</script><img src=x onerror=alert(1)>"
FORMULA = "=HYPERLINK(A1)"
ODD_NAME = "$\\frac$ <b>税"


@pytest.fixture
def hostile(finished_hard, tmp_path):
    """A run whose model answered with markup and a formula, on a task with an odd name."""
    run = RunFolder.open(shutil.copytree(finished_hard, tmp_path / "copy"))
    for stage, text in ((1, SCRIPT), (2, FORMULA)):
        rows = [row | {"prediction": text} for row in run.predictions(stage, "colours")]
        run.add(run.record.predictions[stage]["colours"], rows)
    run.record.tasks[0].settings["name"] = ODD_NAME
    for by_name in (*run.record.scores, *run.record.predictions):
        by_name[ODD_NAME] = by_name.pop("colours")
    write_run_report(run)
    return run


def test_the_page_is_whole_on_its_own_and_shows_model_output_as_text(page, hostile, tmp_path):
    alone = shutil.copy(hostile.path / "report.html", tmp_path / "alone.html")
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(alone.as_uri())

    assert (requests, complaints) == ([alone.as_uri()], [])
    assert page.locator("h2").all_inner_texts() == [
        *("Learned and lost", "Scores", "Anchors", "Spill-over", "Confidence", "Where each task lives", "Capacity"),
        *("Training", "Sample predictions", "Settings"),
    ]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
    assert page.locator("script").count() == 0
    cells = page.locator("td").all_inner_texts()
    assert {SCRIPT, FORMULA, ODD_NAME} <= set(cells)

    page.get_by_text("Every setting and version").click()
    assert page.get_by_text("method.sparsity").is_visible()
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_comparison_has_a_row_per_run(page, hostile, finished, tmp_path):
    write_comparison([RunFolder.open(finished), hostile], tmp_path / "comparison")
    page.goto((tmp_path / "comparison/report.html").as_uri())
    assert page.locator("#section-1 tbody td:first-child").all_inner_texts() == ["run", "copy"]
    assert page.evaluate("document.images[0].naturalWidth") > 0


def test_model_output_stays_text_in_the_files(hostile):
    with (hostile.path / "tables/samples.csv").open(encoding="utf-8-sig", newline="") as file:
        row = next(csv.DictReader(file))
    assert (row["when learned"], row["at the end"]) == (SCRIPT, f"'{FORMULA}")
    assert (
        "<script>" not in (hostile.path / "report.html").read_text() + (hostile.path / "tables/samples.md").read_text()
    )
    assert (hostile.path / "figures/scores.png").read_bytes().startswith(b"\x89PNG")


def test_text_is_defused_and_numbers_stay_numbers():
    table = Table("t", ["=a", "b"], [[" +1|\n*x*", -1.5], ["@x", None]])
    assert list(csv.reader(to_csv(table).splitlines(keepends=True))) == [
        ["'=a", "b"],
        ["' +1|\n*x*", "-1.5"],
        ["'@x", ""],
    ]
    assert to_markdown(table) == "| =a | b |\n| --- | --: |\n| +1\\| \\*x\\* | -1.50 |\n| @x |  |\n"


def test_a_study_adds_a_section_and_a_failing_one_costs_nothing(run_copy, monkeypatch, capsys, no_figures):
    monkeypatch.setattr(registry.sections, "_entries", {})
    registry.register_section("failing")(lambda run: 1 / 0)
    registry.register_section("mine")(
        lambda run: Section("Mine", tables=[Table("mine", ["FP"], [[run.results["fp"]]])])
    )
    write_run_report(RunFolder.open(run_copy))
    assert "<h2>Mine</h2>" in (run_copy / "report.html").read_text()
    assert (run_copy / "tables/mine.csv").exists()
    assert "section 'failing' failed" in capsys.readouterr().err
