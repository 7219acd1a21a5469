"""Keeps the tests' process groups off the network."""

import os
import sys

import pytest


def use_loopback():
    if sys.platform == "win32":
        pytest.skip("gloo needs the loopback interface's name, which varies on Windows")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
