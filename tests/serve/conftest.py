import contextlib

import pytest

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
