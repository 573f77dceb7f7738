from parsp_mm import Table
from parsp_mm.report.tables import to_latex


def test_a_users_text_stays_text():
    lines = to_latex(Table("t", ["a_b", "n"], [[r"\input{x} & 5% $", 1.5], ["[1]--^^5c\n\nz", None]])).splitlines()
    assert lines[:3] == [r"\begin{tabular}{lr}", r"\toprule", r"a\_b & n \\"]
    assert lines[4] == r"\textbackslash{}input\{x\} \& 5\% \$ & 1.50 \\"
    assert lines[5] == r"{}[1]-{}-\textasciicircum{}\textasciicircum{}5c z &  \\"
