import pytest

from eke.kernels import Call
from tests.kernels.targets import PATHS, as_parameters, replaying


@pytest.fixture(params=as_parameters(PATHS), scope="module")
def run(request):
    """Runs an op on each path, in each way that it can run here."""
    isa, where = request.param
    if where == "here":
        yield lambda *call, threads=2: Call(*call).run(threads, isa)
    else:
        with replaying(where) as process:
            yield lambda *call, threads=2: process.run(Call(*call), threads, isa)
