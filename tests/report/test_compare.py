"""`eke compare` on what people paste. The llama-bench files are that program's own output."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from eke.errors import BadInput
from eke.report import compare, open_curves
from eke.report.pasted import parse

CASES = Path(__file__).with_name("cases")
CUDA, VULKAN = (CASES / f"sweep-rtx4080-{name}.md" for name in ("cuda", "vulkan"))
TABLE = CUDA.read_text()
ROWS = [line.strip("| ").split(" | ") for line in TABLE.splitlines() if "---" not in line]
KEYS = ("pp", "tg", "n_kv", "t_pp", "speed_pp", "t_tg", "speed_tg")


def joined(split, rows=ROWS):
    return "\n".join(map(split.join, rows))


def test_cuda_against_vulkan(eke, tmp_path):
    found = eke.json("compare", CUDA, VULKAN, "--plot", tmp_path / "both.png")
    rows = {row["n_kv"]: row for row in found["rows"]}
    assert round(rows[0]["prefill"]["ratio"], 2) == 2.03
    assert round(rows[15360]["decode"]["ratio"], 2) == 1.19
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")

    pasted = subprocess.check_output([*eke.argv, "compare", "-", CUDA], input=VULKAN.read_bytes())
    assert re.search(r" 0 +4128.32 +8379.71 +B 2.03× ", pasted.decode())


FORMS = {
    "tabs": joined("\t").encode(),
    "spaces": joined("   ").encode(),
    "csv": joined(",").encode(),
    "decimal commas": joined(";").replace(".", ",").encode("cp1252"),
    "thousands": re.sub(r"(\d)(\d{3})\b", r"\1,\2", TABLE).encode(),
    "powershell": TABLE.replace("\n", "\r\n").encode("utf-16"),
    "bom": TABLE.encode("utf-8-sig"),
    "no heading": joined(" | ", ROWS[1:]).encode(),
    "quoted in a log": ("load: 3 of 4\n" + TABLE.replace("\n|", "\nslot 0 busy\n> |")).encode(),
    "json lines": "\n".join(
        json.dumps(dict(zip(KEYS, map(json.loads, row), strict=True))) for row in ROWS[1:]
    ).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_sweep_reads_the_same_however_it_was_saved(tmp_path, form):
    (path := tmp_path / "my results.txt").write_bytes(FORMS[form])
    (clean,), (curve,) = open_curves(CUDA), open_curves(path)
    assert (len(curve.points), curve.points) == (32, clean.points)


@pytest.mark.parametrize("form", ["md", "csv", "json", "jsonl"])
def test_llama_bench_gives_a_curve_for_each_configuration(form):
    off, on = open_curves(path := CASES / f"llama-bench.{form}")
    assert re.search(r"\((fa|flash_attn) 0\)", off.name)
    tests = [("prefill", 0, 64), ("decode", 0, 8), ("prefill", 128, 64), ("decode", 128, 8)]
    assert [(p.phase, p.depth, p.tokens) for p in on.points] == tests
    assert str(on.points[-1].speed) in path.read_text()
    assert open_curves(f"{path}:2") == [on]


def test_between_two_depths_the_time_of_a_token_is_interpolated():
    (a,) = parse("n_kv,speed_tg\n0,100\n1000,25\n", "a")
    (b,) = parse("n_kv,speed_tg\n500,20\n2000,1\n", "b")
    half_way = compare(a, b).lines[0]
    assert (half_way.depth, half_way.prefill, half_way.decode.a.interpolated) == (500, None, True)
    assert half_way.decode.ratio == pytest.approx(40 / 20)
    with pytest.raises(BadInput, match="no test at a depth in common"):
        compare(a, *parse("n_kv,speed_tg\n4096,20\n", "c"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no results"),
        (TABLE.replace("8170.82", "fast"), "line 4: 'fast' under speed_pp is not a speed"),
        (TABLE.replace("8170.82", "0"), "is not a speed"),
        (TABLE[:-20], "line 18, has 5 cells"),
        ("n_kv\tspeed_pp\n0\t1,234\n", "decimal comma or a thousands' one"),
        ('{"n_kv": 0, "speed_pp": 1', "broken JSON"),
        (TABLE * 3, "holds 3 configurations"),
        (TABLE * 700, "over 10,000 rows"),
        ("x" * (5 << 20), "over 4 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_what_cannot_be_read_is_refused_in_one_line(eke, tmp_path, text, message):
    (tmp_path / "a").write_text(text)
    assert message in eke.error(2, "compare", tmp_path / "a", VULKAN)


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\0\0\x81\x9d\xff", "Müller".encode("cp850")])
def test_bytes_in_no_known_encoding_are_refused_and_not_guessed(eke, tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    assert "Save it as UTF-8" in eke.error(2, "compare", tmp_path / "a", VULKAN)
