"""Code that travels by value keeps the name of its file."""

import subprocess
import sys
import textwrap


def run(tmp_path, source):
    (script := tmp_path / "my_job.py").write_text(textwrap.dedent(source).lstrip())
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return script, done.stdout


def test_a_report_names_the_script_in_functions_methods_and_nested_code(tmp_path):
    source = """
        import distops
        class Model:
            def step(self, comm):
                def inner():
                    return comm.allreduce(1) if comm.rank else comm.barrier()
                return (lambda: inner())()
        def main(comm, model):
            model.step(comm)
        try:
            distops.spawn(main, 2, args=(Model(),))
        except distops.RankError as error:
            print(error)
        """
    script, report = run(tmp_path, source)
    for line, name in [(8, "main"), (6, "step"), (6, "<lambda>"), (5, "inner")]:
        assert f'File "{script}", line {line}, in {name}' in report
    assert "my_job.py:5" in report
    assert "    model.step(comm)" in report


def test_code_that_comes_back_keeps_its_file(tmp_path):
    source = """
        import distops
        class Model:
            def step(self): ...
        def main(comm):
            class Local:
                def step(self): ...
            return lambda: 0, Local, Model()
        function, local, model = distops.spawn(main, 1)[0]
        print(*{f.__code__.co_filename for f in (function, local.step, model.step, Model.step)})
        """
    script, files = run(tmp_path, source)
    assert files == f"{script}\n"
