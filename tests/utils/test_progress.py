import pytest

from convolt.utils.progress import ProgressReporter


@pytest.mark.parametrize(("quiet", "expected"), [(False, "[bold]100%s\n"), (True, "")])
def test_log_info_unless_quiet_writes_unprefixed_text(capsys, quiet, expected):
    ProgressReporter(quiet).log_info("[bold]100%s")
    assert capsys.readouterr() == ("", expected)
