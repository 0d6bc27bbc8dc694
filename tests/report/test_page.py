import pytest

from convolt.errors import ConvoltError
from convolt.report.page import Page, validate_page_path


def test_save_with_failing_write_keeps_existing_page(tmp_path):
    path = tmp_path / "page.html"
    Page("original").save(path)
    with pytest.raises(UnicodeEncodeError):
        Page("\ud800").save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]


def test_validate_page_path_with_report_name_in_other_case_raises(tmp_path):
    (tmp_path / "run.json").touch()
    with pytest.raises(ConvoltError, match="run's own report"):
        validate_page_path(tmp_path / "Report.HTML")
