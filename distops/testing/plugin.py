"""The pytest plugin: the `ranks` mark and the `comm` fixture."""
