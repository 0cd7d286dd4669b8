import io
import json
import subprocess
import sys

import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.image import imread
from PIL import Image

import distops
from distops import outputs
from distops.bench import cli, plot, report
from distops.bench.sizes import format_size, parse_size
from distops.bench.sweep import Result, Row

DISTOPS = [sys.executable, "-m", "distops"]


def table(*arguments):
    done = subprocess.run([*DISTOPS, *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    comments = [" ".join(line.split()[1:]) for line in lines if line.startswith("#")]
    return comments, [line.split() for line in lines if not line.startswith("#")]


def test_the_table_the_json_and_the_plot(tmp_path):
    json_file, plot_file = tmp_path / "my results.json", tmp_path / "plot.png"
    flags = ["--ranks", "2", "-b", "8", "-e", "1K", "-f", "8", "-n", "2"]
    comments, rows = table("bench", "allreduce", *flags, "-J", json_file, "--plot", plot_file)

    assert "size count type redop root" + " time algbw busbw #wrong" * 2 in comments
    assert "Out of bounds values : 0 OK" in comments
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 4), "float", "sum", "-1"] for size in (8, 64, 512)
    ]
    assert {(len(row), row[8], row[12]) for row in rows} == {(13, "0", "0")}
    saved = json.loads(json_file.read_text())
    assert (saved["collective"], saved["ranks"]) == ("allreduce", 2)
    assert [f"{row['in_place']['time_us']:.2f}" for row in saved["rows"]] == [r[9] for r in rows]
    assert imread(plot_file).std() > 0


def test_it_joins_the_job_that_it_is_started_in():
    flags = ["-b", "1", "-e", "49", "-i", "24", "-n", "1", "-c", "0", "-d", "half", "-r", "2"]
    comments, rows = table("run", "-n", "3", "-m", "distops", "bench", "gather", *flags)
    assert [row[:5] for row in rows] == [
        [str(6 * count), str(count), "half", "none", "2"] for count in (1, 4, 8)
    ]
    assert {(row[8], row[12]) for row in rows} == {("N/A", "N/A")}
    assert "Out of bounds values : N/A" in comments


def test_a_wrong_result_fails_the_command(monkeypatch, capsys):
    row = Row(8, 2, Result(1.0, 1.0, 1.0, wrong=0), Result(1.0, 1.0, 1.0, wrong=2))
    monkeypatch.setattr(cli, "measure", lambda comm, sweep: [row])

    def run_here(fn, n, args):
        with distops.init() as comm:
            return [fn(comm, *args)]

    monkeypatch.setattr(distops, "spawn", run_here)
    assert cli.main(["allreduce", "--ranks", "1"]) == 1
    assert "2 FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("allsum", "invalid choice: 'allsum'"),
        ("allreduce -b 8X", "'8X' is not a size"),
        ("allreduce -b 0", "'0' is not a size"),
        ("allreduce -b 128M", "-b is 128 MiB, above -e, which is 64 MiB"),
        ("allreduce -e 1000000G", "but this host has"),
        ("allreduce -f 1", "'1' is not a whole number of 2 or more"),
        ("allreduce -f 2 -i 8", "not allowed with"),
        ("allreduce -i 1", "more than 10000 sizes"),
        ("allreduce -n 0", "'0' is not a whole number of 1 or more"),
        ("allreduce -o xor", "-o is 'xor'"),
        ("allreduce -o none", "-o is NONE"),
        ("allreduce -d text", "invalid choice: 'text'"),
        ("reduce -r 2", "-r is 2, but there are 2 ranks"),
        ("allreduce --ranks 5000", "at most 1024"),
        ("allreduce -J no/such/file.json", "no directory 'no/such'"),
        ("allreduce --plot plot.txt", "names no image format"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.fixture(scope="module")
def measured():
    sweep = cli._plan(cli._parser().parse_args(["allreduce", "-e", "8"]), 2, 2)
    result = Result(1.0, 2.0, 3.0, 0)
    return sweep, "a machine", [Row(8, 2, result, result)]


def picture(format_):
    file = io.BytesIO()
    Image.new("RGB", (3, 2), "red").save(file, format_)
    return file.getvalue()


def users_figure(format_):
    file = io.BytesIO()
    Figure().savefig(file, format=format_)
    return file.getvalue()


@pytest.mark.parametrize(
    ("option", "name", "content"),
    [
        ("-J", "train.py", b"print('a week of work')\n"),
        ("-J", "config.json", b'{"collective": "allreduce", "ranks": 2}'),
        ("-J", "trace.json", b'{"traceEvents": [\n]}\n'),
        ("--plot", "notes.png", b"not a picture"),
        ("--plot", "photo.png", picture("PNG")),
        ("--plot", "photo.jpg", picture("JPEG")),
        ("--plot", "thesis.pdf", picture("PDF")),
        ("--plot", "logo.svg", b'<?xml version="1.0"?>\n<!DOCTYPE svg>\n<svg></svg>'),
        ("--plot", "broken.svgz", b"\x1f\x8bno more"),
        *(("--plot", f"loss.{end}", users_figure(end)) for end in ("png", "svg", "pdf", "eps")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_kept(option, name, content, tmp_path, capsys):
    (file := tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["allreduce", "-e", "8", option, str(file)])
    out, err = capsys.readouterr()
    assert f"{option} cannot use '{file}': it exists and is not" in err
    assert (out, file.read_bytes()) == ("", content)


@pytest.mark.parametrize("format_", ["png", "svg", "svgz", "pdf", "eps", "ps", "jpg", "rgba"])
def test_an_earlier_plot_may_be_replaced(format_, measured):
    with rc_context({"savefig.bbox": "tight", "ps.papersize": "a4"}):
        image = plot.draw(format_, *measured)
    for length in (len(image), len(image) // 2):
        assert plot.KIND.matches(io.BytesIO(image[:length]))


def test_earlier_results_may_be_replaced_wherever_they_were_cut(measured):
    text = report.as_json(*measured).encode()
    assert all(outputs.RESULTS.matches(io.BytesIO(text[:n])) for n in range(1, len(text) + 1))


def test_the_json_and_the_plot_need_a_file_each(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["allreduce", "-J", f"{tmp_path}/a.png", "--plot", f"{tmp_path}/./a.png"])
    assert "another use for that file" in capsys.readouterr().err


def test_outputs_may_be_streams(capfdbinary):
    assert cli.main(["allreduce", "-e", "8", "-J", "/dev/null", "--plot", "/dev/stdout"]) == 0
    table, magic, rest = capfdbinary.readouterr().out.partition(b"\x89PNG")
    assert b"Avg bus bandwidth" in table
    assert imread(io.BytesIO(magic + rest)).std() > 0


def test_ranks_must_match_a_running_job(monkeypatch, capsys):
    for name, value in distops.job.Job("nonce", 0, 3).environment().items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["allreduce", "--ranks", "2"])
    assert "--ranks is 2, but this job has 3" in capsys.readouterr().err


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["allreduce", "--plot", "plot.png"])
    assert "distops[plot]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "nbytes", "shown"),
    [
        ("8", 8, "8 B"),
        ("16k", 16_384, "16 KiB"),
        ("64MB", 67_108_864, "64 MiB"),
        ("1.5GiB", 1_610_612_736, "1.5 GiB"),
    ],
)
def test_sizes(text, nbytes, shown):
    assert parse_size(text) == parse_size(shown) == nbytes
    assert format_size(nbytes) == shown
