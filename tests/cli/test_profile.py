import pytest

from eke.settings import Settings

pytestmark = pytest.mark.small_vocabulary


@pytest.fixture
def turn(engine, twin):
    return [twin("tiny-moe").path, "--engine", engine.path, "-p", 40, "-n", 4, "-t", 2]


@pytest.mark.parametrize(("kernels", "depth"), [("eke", 100), ("stock", 0)])
def test_each_phase_is_shared_out_among_the_ops_that_ran(eke, turn, kernels, depth):
    found = eke.json("profile", *turn, "--kernels", kernels, "--depth", depth)
    assert found["settings"].keys() == Settings().stored().keys()
    ops = found["ops"]
    for phase in ("prefill", "decode"):
        own = {(op["op"], op["type"]): op for op in ops if op["phase"] == phase}
        assert sum(op["share"] for op in ops if op["phase"] == phase) == pytest.approx(1)
        for label in ("MUL_MAT_ID", "q8_0"), ("FLASH_ATTN_EXT", "f16"):
            assert (own[label]["kernel"], own[label]["share"] > 0) == (kernels, True)
        assert own["ROPE", "f32"]["kernel"] == "stock"


def test_the_table_and_a_turn_that_is_too_long(eke, turn):
    lines = [
        line.split() for line in eke("profile", *turn, "--attention", "stock").stdout.splitlines()
    ]
    assert ["MUL_MAT_ID", "q8_0", "eke"] in [line[:3] for line in lines]
    assert ["FLASH_ATTN_EXT", "f16", "stock"] in [line[:3] for line in lines]
    assert "Lower --depth" in eke.error(2, "profile", *turn, "--depth", 40000)
