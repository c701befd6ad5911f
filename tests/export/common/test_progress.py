import logging
import sys

import pytest

from bcsdk_export.common.progress import logger, track_progress


@pytest.mark.parametrize(
    ("is_terminal", "level", "is_shown"),
    [(True, logging.INFO, True), (True, logging.WARNING, False), (False, logging.INFO, False)],
)
def test_bar_requires_terminal_and_info_level(
    capsys, caplog, monkeypatch, is_terminal, level, is_shown
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    caplog.set_level(level, logger.name)
    assert list(track_progress(range(3), "reading")) == [0, 1, 2]
    assert ("reading" in capsys.readouterr().err) == is_shown
