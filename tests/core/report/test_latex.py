import shutil
import string
import subprocess

import pytest

from parsp_mm import Table
from parsp_mm.report.tables import to_latex


def test_a_users_text_stays_text():
    lines = to_latex(Table("t", ["a_b", "n"], [[r"\input{x} & 5% $", 1.5], ["[1]--^^5c\n\nz", None]])).splitlines()
    assert lines[:3] == [r"\begin{tabular}{lr}", r"\toprule", r"a\_b & n \\"]
    assert lines[4] == r"\textbackslash{}input\{x\} \& 5\% \$ & 1.50 \\"
    assert lines[5] == r"{}[1]-{}-\textasciicircum{}\textasciicircum{}5c z &  \\"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_every_ascii_sign_compiles_with_booktabs_alone(tmp_path):
    table = to_latex(Table("t", ["sign", "n"], [[f"{sign}a{sign}", 1] for sign in string.punctuation]))
    (tmp_path / "a.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}" + table + r"\end{document}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout
