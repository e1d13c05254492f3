"""eke plan --pipeline, on sparse files with the tensor names of published models."""

import json
import struct

import pytest

from eke.hardware.sizes import GIB

TURING = "--gpu", "2080 Ti:22G"


def write(path, tensors):
    """Each tensor is a name with a dtype and a size in GiB."""
    header, end = {}, 0
    for name, (dtype, gib) in tensors.items():
        size, width = int(gib * GIB) // 4 * 4, {"F32": 4, "F8_E4M3": 1}.get(dtype, 2)
        header[name] = {"dtype": dtype, "shape": [size // width], "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return path


@pytest.fixture
def video(tmp_path):
    denoiser = {"blocks.0.ffn.0.weight": ("F8_E4M3", 13.3), "time_embedding.0.weight": ("F32", 0.1)}
    return [
        write(tmp_path / "my vae é.safetensors", {"decoder.conv1.weight": ("BF16", 0.6)}),
        write(tmp_path / "high.safetensors", denoiser),
        write(tmp_path / "low.safetensors", denoiser),
        write(tmp_path / "t5.safetensors", {"encoder.block.0.layer.0.q.weight": ("F16", 10.6)}),
    ]


def test_38_gib_in_four_files_run_on_22(eke, video):
    found = eke.json("plan", "--pipeline", *video, *TURING, "--ram", "32G")
    assert (found["fits"], round(found["weights_bytes"] / GIB)) == (True, 38)
    assert [(s["name"], s["files"], s["offloaded"]) for s in found["stages"]][:3] == [
        ("encode text", ["t5.safetensors"], ["high.safetensors", "low.safetensors"]),
        ("denoise 1", ["high.safetensors"], ["low.safetensors", "t5.safetensors"]),
        ("denoise 2", ["low.safetensors"], ["high.safetensors", "t5.safetensors"]),
    ]
    assert all(s["ram_holds_rest"] and not s["streamed_bytes"] for s in found["stages"])
    assert found["lacks"] == ["bf16", "fp8"]
    assert (
        eke.json("plan", "--pipeline", *video, "--gpu", "RTX 4090", "--ram", "32G")["lacks"] == []
    )

    short = eke("plan", "--pipeline", video[0].parent, *TURING, "--ram", "16G")
    assert (short.returncode, "do not fit" in short.stdout) == (1, True)
    assert "Activations are not counted" in short.stdout
    small = eke.json("plan", "--pipeline", *video, "--gpu", "GTX 1060 6GB", "--ram", "64G")
    stage = small["stages"][1]
    assert stage["resident_bytes"] == small["card_bytes"] < 6 * GIB < stage["streamed_bytes"]
    assert small["lacks"] == ["bf16", "fp8", "fp16"]


def test_checkpoints_shards_adapters_and_gguf(eke, tiny, tmp_path):
    parts = ("model.diffusion_model.a", "first_stage_model.b", "conditioner.c", "betas")
    shards = [tmp_path / "big" / f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    files = [
        write(tmp_path / "xl.safetensors", dict.fromkeys(parts, ("F16", 1))),
        write(tmp_path / "style.safetensors", {"double_blocks.0.lora_up.weight": ("F16", 1)}),
        [write(shard, {shard.name: ("F16", 1)}) for shard in shards][1],
        tiny.path,
    ]
    found = eke.json("plan", "--pipeline", *files, *TURING, "--ram", "32G")
    assert [(s["name"], s["weights_bytes"]) for s in found["stages"]] == [
        ("encode text 1", GIB),
        ("encode text 2", tiny.weights_bytes),
        ("denoise", 3 * GIB),
        ("decode", GIB),
        ("other", 2 * GIB),
    ]
    shards[0].unlink()
    assert "00001-of-00002" in eke.error(2, "plan", "--pipeline", shards[1])


def test_bad_files_say_why(eke, video, tmp_path):
    with video[0].open("r+b") as file:
        file.truncate(1 << 20)
    (tmp_path / "old.ckpt").write_bytes(b"PK\3\4")
    (tmp_path / "page.safetensors").write_text("<html>")
    for words, message in [
        ([video[0]], "truncated or damaged"),
        ([tmp_path / "old.ckpt"], "is a pickle"),
        ([tmp_path / "page.safetensors"], "a web page"),
        ([], "needs the pipeline's files"),
        ([video[1], "-c", 4096], "runs no pipeline"),
    ]:
        assert message in eke.error(2, "plan", "--pipeline", *words)
    assert "add --pipeline" in eke.error(2, "plan", *video)
