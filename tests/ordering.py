"""An order of tests in which xdist's workers finish together.

`--dist worksteal` gives each worker an equal run of the list, and an idle worker takes tests from
the end of another's. So each run starts with whole files of slow tests, whose fixtures are then
set up once, and ends with quick ones, which are cheap to hand over.
"""

import itertools


def slow_tests_first(items, workers):
    slow = [item for item in items if item.get_closest_marker("hosts")]
    quick = (item for item in items if not item.get_closest_marker("hosts"))
    runs = [[] for _ in range(workers)]
    for number, (_, tests) in enumerate(itertools.groupby(slow, key=lambda item: item.path)):
        runs[number % workers] += tests
    for run in runs:
        room = max(0, len(items) // workers - len(run))
        run += itertools.islice(quick, room)
    return [*itertools.chain(*runs), *quick]
