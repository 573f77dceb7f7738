from bs4 import BeautifulSoup

import tiny
from parsp_mm import Example, Task
from parsp_mm.report import pages


def test_a_long_run_leads_with_what_was_not_learned_and_folds_its_tables(tmp_path, monkeypatch, no_figures):
    monkeypatch.setattr(pages, "MOST_COLUMNS", 1)
    monkeypatch.setattr(pages, "MOST_OPEN_ROWS", 1)
    learner = tiny.learner()
    learner.learn(tiny.task("colours", 32, epochs=6))
    learner.learn(Task("stuck", [Example(word, "never said") for word in tiny.FILLERS], lr=1e-9))
    learner.save(tmp_path / "run")
    page = BeautifulSoup((tmp_path / "run/report.html").read_text(), "html.parser")
    assert page.header.p.text == "2 tasks, from colours to stuck"
    assert "Not learned, with most training rows wrong: stuck (0.00)." in page.section.p.text
    assert page.section.details.summary.text == "All 2 rows"
