"""Every benchmark runs to its end. No time is judged here."""

import re

import pytest

from bctd_nb.cli import main


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "last"),
    [
        ("forward", "bctdnet_s in 8 bits"),
        ("scene", "your own bctdnet_s"),
        ("products", "bctdnet"),
        ("training", "as training runs it"),
        ("others", "reproduce one table"),
        ("notebooks", "compare"),
    ],
)
def test_a_job_reports_its_figures(job, last, capsys):
    assert main(["bench", "--job", job, "--side", "1024" if job in ("others", "notebooks") else "256"]) == 0
    assert re.search(rf"{last}.* \d+\.\d", capsys.readouterr().out)
