from cupy import _devices, _driver, _streams

CUDARuntimeError = _devices.CUDARuntimeError
_VERSION = 12090


def getDeviceCount():
    return len(_devices.visible())


def getDevice():
    return _devices.current()


def setDevice(device):
    _devices.select(device)


def deviceSynchronize():
    flags = _streams.unfinished(lambda device, _: device == getDevice())
    _streams.synchronize("deviceSynchronize", flags)


def eventQuery(event):
    return _driver.query(event)


def deviceGetPCIBusId(device):
    return _devices.Device(device).pci_bus_id


def getDeviceProperties(device):
    return {
        "name": b"Test double",
        "uuid": b"test-double-%04d" % _devices.number_on_machine(device),
        "totalGlobalMem": 2**30,
        "major": 8,
        "minor": 0,
        "multiProcessorCount": 2,
    }


def driverGetVersion():
    return _VERSION


def runtimeGetVersion():
    return _VERSION
