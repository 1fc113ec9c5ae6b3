"""Find the devices, and describe the environment."""

from ...protocol import Survey
from ..hardware.survey import describe_environment, find_devices
from ..workspace import Workspace


def survey(_: Workspace) -> Survey:
    devices = find_devices()
    return Survey(devices, describe_environment(devices))
