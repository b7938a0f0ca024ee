import logging
from contextlib import closing

from sonant.utils.console import log, logging_to


def test_a_users_text_is_escaped_for_every_log_handler(tmp_path):
    handler = logging.FileHandler(tmp_path / "log.txt", encoding="utf-8")
    with closing(handler), logging_to(handler):
        log.warning("The column %s is unknown.", "te\ud800\x1b[2J 100%s")
    expected = "The column te\\ud800\\x1b[2J 100%s is unknown.\n"
    assert (tmp_path / "log.txt").read_text("utf-8") == expected
