"""The engine between hosts that needs no mpiexec: libfabric's tcp provider."""
