import csv
import os
import re
import subprocess
from pathlib import Path

import pytest

from eke.engine.logs import kernel_log
from scripts.cli_reference import reference

pytestmark = pytest.mark.small_vocabulary

HEADINGS = ["PP", "TG", "N_KV", "T_PP s", "S_PP t/s", "T_TG s", "S_TG t/s"]


@pytest.fixture
def short_sweep(packaged, tiny):
    return [tiny.path, "--engine", packaged.path, "-c", 128, "-ub", 64, "-r", 2]


def test_sweep_json(eke, short_sweep):
    flags = ["-b", 64, "-n", 5, "-fa", "off", "-ngl", 0, "--", "--temp", "0"]
    document = eke.json("sweep", *short_sweep, *flags)
    assert (document["attention"], document["kernels"]) == ("stock", "eke")
    assert document["command"][-8:] == ["-ngl", "0", "-fa", "off", "-ot", "^$=CPU", "--temp", "0"]
    assert [(r["pp"], r["tg"], r["n_kv"]) for r in document["rows"]] == [(64, 5, 0), (64, 5, 64)]
    for row in document["rows"]:
        for part in ("pp", "tg"):
            low, high = row[f"speed_{part}_interval"]
            assert row[f"speed_{part}"] == pytest.approx(row[part] / row[f"t_{part}"])
            assert low <= row[f"speed_{part}"] <= high


@pytest.mark.parametrize(
    ("form", "parse"),
    [
        ("table", lambda lines: [re.split(r"\s{2,}", line.strip()) for line in lines[2:]]),
        ("markdown", lambda lines: [line[2:-2].split(" | ") for line in lines if "--" not in line]),
        ("csv", lambda lines: list(csv.reader(lines))),
    ],
)
def test_sweep_prints_sweep_benchs_columns_first(eke, short_sweep, form, parse):
    heading, *rows = parse(eke("sweep", *short_sweep, "--format", form).stdout.splitlines())
    assert heading[:7] == HEADINGS
    assert [row[:3] for row in rows] == [["64", "16", "0"], ["64", "16", "64"]]
    assert len(rows[0]) == len(heading) > 7


@pytest.mark.engine
def test_sample_and_twin_print_their_paths(eke, home, tmp_path):
    assert Path(eke.json("sample")["path"]).parent == home / "models"
    path = tmp_path / "a twin.gguf"
    assert eke.json("twin", "tiny-swa", "-o", path) == {"path": str(path)}
    assert path.read_bytes().startswith(b"GGUF")


@pytest.mark.engine
def test_engine_install_then_list(eke, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    assert eke.json("engine list")["engines"] == []
    (installed,) = eke.json("engine install", "--cpu", "--version", 7880)["engines"]
    assert installed["default"]
    assert installed["attention"]["usable"]
    assert "built without" in eke("engine", "list").stdout

    (tmp_path / "llama-server").write_text("#!/bin/sh\nexit 3\n")
    (tmp_path / "llama-server").chmod(0o755)
    broken, second = eke.json("engine list")["engines"]
    assert "exited with status 3" in broken["error"]
    assert second == installed | {"default": False}


@pytest.mark.parametrize("tool", ["llama-bench", "llama-perplexity"])
def test_engine_env_puts_the_engines_own_tools_on_the_kernel(eke, engine, tiny, tmp_path, tool):
    switch = eke.json("engine env", "--engine", engine.path)
    (tmp_path / "text").write_text("A small text to read. " * 40)
    work = {"llama-bench": "-p 32 -n 2 -r 1", "llama-perplexity": "-f text -c 64 --chunks 1"}[tool]
    argv = [engine.path / tool, "-m", tiny.path, *work.split(), *switch["args"]]
    done = subprocess.run(
        argv, env=os.environ | switch["env"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0
    assert kernel_log.kernel_report(done.stderr).ran


def test_the_head_split_reaches_the_command(eke, packaged, tiny, monkeypatch):
    engine = ("--engine", packaged.path)
    found = eke.json(
        "sweep", tiny.path, *engine, "-c", 64, "-ub", 64, "-r", 1, "--fa-head-split", "off"
    )
    assert found["env"]["EKE_FA_HEAD_SPLIT"] == "0"
    monkeypatch.setenv("EKE_FA_HEAD_SPLIT", "off")
    assert eke.json("engine env", *engine)["env"]["EKE_FA_HEAD_SPLIT"] == "0"
    assert eke.json("engine env", *engine, "--fa-head-split", 1)["env"]["EKE_FA_HEAD_SPLIT"] == "1"
    monkeypatch.setenv("EKE_FA_HEAD_SPLIT", "maybe")
    assert "Set it to 1, on, 0 or off" in eke.error(2, "engine", "env", *engine)


def test_engine_env_refuses_an_engine_that_was_not_admitted(eke, build):
    assert "must keep stock" in eke.error(1, "engine", "env", "--engine", build("ancient").path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune absent.gguf", "Cannot read"),
        ("tune --depth -1", "out of range for depth"),
        ("tune --depth many", "Invalid value for '--depth'"),
        ("tune -fa maybe", "'maybe' is not one of"),
        ("tune -fa off -ctv q8_0", "needs flash attention"),
        ("sweep -fa off --attention eke", "Drop -fa off"),
        ("sweep -t 0", "out of range for threads"),
        ("sweep --frobnicate", "See eke sweep --help"),
        ("twin huge -o x.gguf", "Choose from: tiny-dense"),
        ("twin tiny-dense", "Missing option"),
        ("engine list --engine absent", "no llama-server in"),
        ("sample -- -t 2", "takes no extra arguments"),
        ("frobnicate", "No such command"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(eke, words, message):
    assert message in eke.error(2, *words.split())


def test_debug_shows_the_traceback(eke):
    assert "Traceback" in eke("tune", "absent.gguf", "--debug").stderr


def test_the_command_reference_is_fresh():
    assert (Path(__file__).parents[2] / "docs" / "cli.md").read_text() == reference(), "make docs"
