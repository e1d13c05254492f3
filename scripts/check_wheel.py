"""cibuildwheel's test: compares the installed kernel with float64, on every path of this CPU."""

import itertools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from eke.attention import flash_attention, instruction_sets
from tests.attention.problems import TYPES, Problem, assert_close

for isa in instruction_sets():
    for kind, tokens, exact in itertools.product(TYPES, (1, 4, 40), (True, False)):
        problem = Problem.make(tokens=tokens, kinds=(kind, kind))
        out = problem.on(flash_attention, isa=isa, exact=exact)
        assert_close(out, problem.expected(), problem.bound(exact))
    print(f"{isa} agrees with float64")
