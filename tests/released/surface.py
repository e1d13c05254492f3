"""surface.txt lists what programs can depend on in any release, one fact a line.

To add a release, unpack its `src` folder with the kernels built, and give that to this module:

    python -m tests.released.surface FOLDER
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from eke.engine import open_engine
from eke.model.twin import write_twin
from tests.command import Cli
from tests.released.tour import Tour

LIST = Path(__file__).with_name("surface.txt")
KEYED_BY_DATA = {"env", "miss_totals"}  # the keys inside these are no part of the surface
_IGNORE_THE_CHECKOUT = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
"""


def recorded(*kinds):
    return {line for line in LIST.read_text().splitlines() if line.split()[0] in kinds}


def as_python_path(source):
    """Returns the PYTHONPATH with which a new interpreter runs the release in this folder."""
    (source / "sitecustomize.py").write_text(_IGNORE_THE_CHECKOUT)
    return str(source)


def key_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in KEYED_BY_DATA:
                # Timing decides which of these two lists a change lands in.
                yield from key_paths(item, f"{path}.{'steps' if key == 'rejected' else key}")


def tour_facts(seen):
    yield from (f"route {route}" for route in seen.routes)
    yield from (f"metric {metric}" for metric in seen.metrics)
    for name, document in seen.documents.items():
        yield from (f"json {name} {path}" for path in key_paths(document))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        engine, model = open_engine(), write_twin("tiny-dense", folder / "tiny.gguf")
        os.environ.update(EKE_HOME=name, PYTHONPATH=as_python_path(Path(sys.argv[1]).resolve()))
        tour = Tour(Cli().in_new_interpreter, engine, model, folder)
        for step in (tour.store, tour.read, tour.go_on, tour.run_the_rest):
            step()
    names = subprocess.check_output([sys.executable, "-m", "tests.released.names"], text=True)
    facts = {*LIST.read_text().splitlines(), *names.splitlines(), *tour_facts(tour)}
    LIST.write_text("".join(f"{fact}\n" for fact in sorted(facts)))
