import subprocess
import sys
from pathlib import Path


def test_the_benchmark_gives_every_figure(server):
    command = [sys.executable, "-m", "benchmark", "--url", server.url, "--rounds", "1", "--seed", "0"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    figures = [float(line.split("|")[2]) for line in table.splitlines()[2:]]
    assert len(figures) == 9 and min(figures) > 0


def test_the_gpu_benchmark_gives_every_figure_with_small_models():
    command = [sys.executable, "-m", "benchmark.gpu", "--small", "--photos", "2"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    ratios = [float(line.split("|")[4]) for line in table.splitlines()[2:]]
    assert len(ratios) == 3 and min(ratios) > 0
