"""Tests that need something which a contributor may lack, but which CI must have."""

import os

import pytest


def skip_outside_ci(reason):
    """Skips the test, or fails it in CI, where a skip would hide that it never runs."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
