import functools

import pytest

from eke.attention.call import AttentionCall
from tests.kernels.targets import PATHS, as_parameters, replaying

# The paths with 8-bit dot products take their attention from the path before them.
_OWN = [(isa, where) for isa, where in PATHS if not isa.endswith(("-vnni", "-dot"))]


@pytest.fixture(params=as_parameters(_OWN), scope="module")
def kernel(request):
    """Each path of the kernel, in each way that it can run here. It works like AttentionCall."""
    isa, where = request.param
    if where == "here":
        yield lambda *arrays, threads=2, **options: AttentionCall(*arrays, **options).run(
            threads, isa
        )
    else:
        with replaying(where) as process:
            yield functools.partial(process, isa=isa)


@pytest.fixture(params=[1, 4, 40], ids=["decode", "batch", "prefill"])
def tokens(request):
    return request.param
