import contextlib

import pytest

from tests.serve.puppet import install
from tests.serve.served import Served


@pytest.fixture(params=["packaged", pytest.param("new", marks=pytest.mark.native)])
def engine(request, build):
    return build(request.param)


@pytest.fixture
def serve(packaged, tiny):
    with contextlib.ExitStack() as stack:

        def start(*words, engine=packaged.path, model=tiny, **more):
            return stack.enter_context(Served(engine, model.path, "-c", 4096, *words, **more))

        yield start


@pytest.fixture(scope="session")
def puppet(build, tmp_path_factory):
    """The folder of an engine whose replies `Served.script` decides."""
    return install(build("packaged"), tmp_path_factory.mktemp("puppet"))
