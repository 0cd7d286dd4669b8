"""Reading a file that a person wrote for the launcher: a job file or a host file."""

MAX_BYTES = 1 << 20


def read(path: str, kind: str) -> str:
    """Return the text at `path`, or raise ValueError. It may be a pipe, or never end."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(
                f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a {kind}. Name another."
            )
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the {kind} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
