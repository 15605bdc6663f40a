import pytest

from tests.support import run_python


@pytest.mark.parametrize(
    ("name", "words"),
    [("batched_recording", "24 ops in one submit"), ("custom_kernel", "NumPy:"), ("savings_plot", "64.0%")],
)
def test_demo(name, words, tmp_path):
    done = run_python(f"demos/{name}.py", tmp_path / "plot.png")
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
