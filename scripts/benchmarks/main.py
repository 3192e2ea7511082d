"""Runs the benchmarks. Each figure is a median, from runs that alternate between the launchers."""

import argparse
import os
from importlib.metadata import version

import everyday
import many_nodes
import on_gpu
import one_node
import rehearsals

BENCHMARKS = {
    function.__name__: function
    for function in (
        *(one_node.teardown, one_node.help_text, one_node.rest, one_node.relay, one_node.scale, one_node.probe),
        *(
            one_node.nan,
            one_node.large_save,
            one_node.shares,
            one_node.long_run,
            one_node.start,
            one_node.in_front,
            one_node.restart,
            one_node.real_imports,
            one_node.planning,
        ),
        *(one_node.checks, one_node.leaks, many_nodes.store, many_nodes.gathering, many_nodes.judging),
        *(everyday.ordinary, everyday.leaving, everyday.commands),
        *(rehearsals.checking, rehearsals.half_precision),
    )
}
ON_REQUEST = {function.__name__: function for function in (on_gpu.gpu_steps, on_gpu.gpu_start)}
ALL = BENCHMARKS | ON_REQUEST

listing = "\n".join(f"  {name:14} {function.__doc__}" for name, function in ALL.items())
parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("names", nargs="*", metavar="NAME")
parser.add_argument("--repeats", type=int, default=5)
args = parser.parse_args()
if unknown := set(args.names) - set(ALL):
    parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
print(f"{len(os.sched_getaffinity(0))} cores, torch {version('torch')}, medians of {args.repeats}")
for name in args.names or BENCHMARKS:
    ALL[name](args.repeats)
