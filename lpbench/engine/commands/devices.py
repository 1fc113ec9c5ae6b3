"""The devices that workers can use."""

from ...basics.devices import Device
from ...measuring import requests
from ...measuring.parent.crew import Crew
from ...measuring.protocol import Hardware
from ..bench.schedule import choose_devices


def list_devices(crew: Crew, *asked: Device | None) -> list[Hardware]:
    """All that are found, unless some are asked for."""
    found = crew.ask(requests.survey).devices
    by_name = {device.name: device for device in found}
    names = choose_devices(tuple(filter(None, asked)), found)
    return [by_name.get(name, Hardware(name)) for name in names]
