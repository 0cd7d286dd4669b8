"""Tables with a row for each case."""


def print_row(label: str, *cells: object) -> None:
    print(label.ljust(32) + "".join(str(cell).rjust(11) for cell in cells), flush=True)
