"""The control groups that limit this process."""

import os
from collections.abc import Iterator

Root = str | os.PathLike[str]


def levels(controller: str, root: Root) -> Iterator[tuple[int, str]]:
    """Yield the cgroup version and the folder of the process's group, and of each above it."""
    for line in read(root, "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            names = path.split("/")
            for depth in range(len(names)):
                folder = os.path.join(root, "sys/fs/cgroup", controllers, *names[: depth + 1])
                yield 1 if controllers else 2, folder


def read(folder: Root, name: str) -> str:
    """A level of the hierarchy that sets no limit has no file."""
    try:
        with open(os.path.join(folder, name)) as file:
            return file.read()
    except OSError:
        return ""
