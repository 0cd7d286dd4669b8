"""What ranks print: tags, logs, prompts and progress bars."""

import os
import select
import subprocess
import time

from distops.launcher.output import STDOUT, Lines


def read_until(stream, ending):
    text = b""
    while not text.endswith(ending):
        assert select.select([stream], [], [], 30)[0], text
        text += (chunk := os.read(stream.fileno(), 1))
        assert chunk, text
    return text


def test_tags_and_logs(run, tmp_path):
    source = r"""
        print(f"one {rank}\n\ntwo {rank}", end="")
        if rank == 1:
            print("warning", file=sys.stderr)
            wait_for("printed")
            raise KeyError("logged")
        open("printed", "w")
    """
    result = run(2, source, flags=["--tag-output", "--log-dir", "my logs/today"])
    for rank in range(2):
        lines = [line for line in result.stdout.splitlines() if line.startswith(f"[{rank}] ")]
        assert lines == [f"[{rank}] one {rank}", f"[{rank}] ", f"[{rank}] two {rank}"]
        assert (tmp_path / f"my logs/today/rank{rank}.out").read_text() == (
            f"one {rank}\n\ntwo {rank}"
        )
    assert result.stderr.startswith("[1] warning\ndistops run: rank 1")
    log = (tmp_path / "my logs/today/rank1.err").read_text()
    assert log.startswith("warning\nTraceback")
    assert log.endswith("KeyError: 'logged'\n")


def test_prompt_appears_before_its_answer(start, either):
    job = start(2, "rank or print(input('name? ').upper())", flags=either)
    assert read_until(job.stdout, b"? ") == b"name? "
    assert job.communicate("ada\n", timeout=30) == ("ADA\n", "")


def test_line_that_is_showing_is_not_cut_by_another_ranks(start, tmp_path):
    source = """
        if rank == 0:
            print("loading", end="")
            wait_for("interrupted")
            time.sleep(0.1)
            print(" done")
        else:
            wait_for("seen")
            print("other", file=sys.stderr)
            open("interrupted", "w")
    """
    job = start(2, source, stderr=subprocess.STDOUT)
    read_until(job.stdout, b"loading")
    (tmp_path / "seen").touch()
    assert job.stdout.read() == " done\nother\n"


def test_unanswered_prompt_does_not_hide_other_ranks(start, tmp_path):
    job = start(2, "(wait_for('seen'), print('other')) if rank else input('name? ')")
    read_until(job.stdout, b"name? ")
    (tmp_path / "seen").touch()
    assert read_until(job.stdout, b"other\n") == b"\nother\n"


def test_progress_bar_is_live_and_gives_way_to_lines(start, tmp_path):
    source = r"""
        for step in range(2) if rank == 0 else ():
            print(f"\r{step}/2", end="")
            wait_for(f"seen{step}")
        if rank == 1:
            wait_for("speak")
            print("other")
    """
    job = start(2, source, flags=["--tag-output"])
    assert read_until(job.stdout, b"/2") == b"\r[0] 0/2"
    (tmp_path / "speak").touch()
    assert read_until(job.stdout, b"other\n") == b"\n[1] other\n"
    (tmp_path / "seen0").touch()
    assert read_until(job.stdout, b"/2") == b"\r[0] 1/2"


def test_an_unread_job_waits_and_loses_nothing(start, tmp_path, either):
    source = """
        for line in range(20_000):
            print(rank, line, "x" * 1000)
            if line % 100 == 0:
                pathlib.Path(f"reached{rank}-{line}").touch()
    """
    job = start(2, source, flags=either)
    while not all((tmp_path / f"reached{rank}-0").exists() for rank in range(2)):
        assert job.poll() is None
        time.sleep(0.01)
    time.sleep(1)
    assert not list(tmp_path.glob("reached?-10000"))  # that would be 10 MB in the launcher
    lines = job.communicate(timeout=60)[0].splitlines()
    for rank in "01":
        own = [line for line in lines if line[0] == rank]
        assert own == [f"{rank} {line} {'x' * 1000}" for line in range(20_000)]


def test_an_endless_line_is_not_held_behind_an_unfinished_one(start, tmp_path):
    source = """
        if rank == 0:
            print("loading", end="")
        else:
            wait_for("seen")
            os.write(1, b"x" * 20_000_000)
        wait_for("done")
    """
    job = start(2, source)
    read_until(job.stdout, b"loading")
    (tmp_path / "seen").touch()
    assert read_until(job.stdout, b"x") == b"\nx"
    (tmp_path / "done").touch()
    assert job.stdout.read().count("x") == 20_000_000 - 1


def test_a_long_line_is_passed_on_in_pieces_of_whole_characters():
    pieces, text = [], "é€".encode() * 1_000_000
    lines = Lines(lambda rank, stream, piece: pieces.append(piece.decode()))
    for start in range(0, len(text), 65536):
        lines.take(0, STDOUT, text[start : start + 65536])
    lines.finish(0)
    assert "".join(pieces) == text.decode() + "\n"
    assert max(map(len, pieces)) < 500_000
