"""Keeps the start of a run short. The fixtures are in support/fixtures.py."""

import gc


def pytest_sessionstart(session):
    gc.disable()  # importing the SDKs makes thousands of classes, which every full collection would scan again
    plugins = session.config.pluginmanager
    if not plugins.has_plugin("dsession"):  # the process that only hands tests to workers needs none of them
        plugins.import_plugin("tests.support.fixtures")


def pytest_runtestloop():
    gc.freeze()
    gc.enable()
