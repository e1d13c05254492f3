import functools

import pytest

from eke.attention import instruction_sets
from eke.attention.call import Call
from tests.attention import targets

BUILDS = {
    "sanitized": targets.sanitized,
    "qemu-aarch64": targets.arm,
    "emulated": targets.emulated_avx512,
    **{
        cpu: functools.partial(targets.old_x86, cpu=cpu)
        for cpu in ("Opteron_G1", "Nehalem", "IvyBridge")
    },
}
KERNELS = [
    *((isa, where) for where in ("here", "sanitized") for isa in instruction_sets()),
    ("neon", "qemu-aarch64"),
    ("sse4", "Nehalem"),
    ("avx", "IvyBridge"),
    *([] if "avx512" in instruction_sets() else [("avx512", "emulated")]),
]


@pytest.fixture(scope="session")
def replay(tmp_path_factory):
    """Starts replay.c on a build, which is made once."""
    built = {}

    def start(name):
        if name not in built:
            built[name] = None
            built[name] = BUILDS[name](tmp_path_factory.mktemp(name))
        assert built[name], "its build failed in an earlier test"
        return targets.replaying(built[name])

    return start


@pytest.fixture(params=KERNELS, ids="-".join)
def kernel(request, replay):
    """Each path of the kernel, in each way that it can run here. It takes Call's arguments."""
    isa, where = request.param
    if where == "here":
        yield lambda *arrays, threads=2, **options: Call(*arrays, **options).run(threads, isa)
    else:
        with replay(where) as process:
            yield functools.partial(process, isa=isa)


@pytest.fixture(params=[1, 4, 40], ids=["decode", "batch", "prefill"])
def tokens(request):
    return request.param
