import json

import pytest

import gpuffn as gf
from tests.support import run_cli


def test_the_known_figures():
    assert gf.calculate_fused_ffn_savings(1, 4096, 14336) == gf.FusedFFNSavings(204800, 73728, 131072, 64.0)
    for sizes in [(0, 1, 1), (1, -1, 1), (1, 1, 1.5)]:
        with pytest.raises(gf.Error, match="size must be"):
            gf.calculate_fused_ffn_savings(*sizes)


def test_the_command_shows_the_weights_beside_the_saving():
    text = run_cli("savings", 1, 4096, 14336).stdout
    assert "64.0%" in text
    assert next(line for line in text.splitlines() if line.startswith("q4_k")).split()[1:3] == ["66.1", "MB"]
    assert "0.20%" in text


@pytest.mark.large
def test_measure_and_plot(tmp_path, device):
    done = run_cli("savings", 1, 256, 512, "--measure", "--plot", tmp_path / "a plot.png", "--json")
    report = json.loads(done.stdout)
    assert report["with_weights"][0]["weight_bytes"] == 2 * 512 * 144
    assert report["measured"]["adapter"] == device.info.name
    assert min(report["measured"]["fused_ms"], report["measured"]["separate_ms"]) > 0
    assert (tmp_path / "a plot.png").read_bytes().startswith(b"\x89PNG")
    done = run_cli("savings", 1, 256, 512, "--plot", tmp_path / "no folder" / "a.png")
    assert (done.returncode, done.stdout, done.stderr[:6]) == (1, "", "error:")
