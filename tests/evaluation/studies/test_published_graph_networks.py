"""The figures of docs/evaluation/graph-networks.md agree with the committed rows."""

import statistics

import pytest

from gsparse.evaluation.experiments.config import load_workflow
from tests.manual import prose_of, study, table_in, text_of

PAGE = "docs/evaluation/graph-networks.md"


@pytest.mark.parametrize(
    ("name", "column", "baseline", "anchor"),
    [
        ("gcn", "epoch_us", "torch.sparse", "a-graph-convolutional-network"),
        ("gat", "epoch_us", "pyg", "a-graph-attention-network"),
        ("sage", "step_us", "pyg", "graphsage-on-sampled-neighbourhoods"),
    ],
)
def test_the_speed_ups_are_the_measured_ones_over_the_fastest_baseline(name, column, baseline, anchor):
    rows, settings = study(name, "graph", "hidden", "contender"), load_workflow(name).study
    assert {row["status"] for row in rows.values()} == {"verified"}
    ((gpu,),) = study(name, "gpu")
    assert f"measured on an {gpu}" in prose_of(PAGE)

    def speed_up(*case):
        ours, theirs, pyg = (float(rows[*case, each][column]) for each in ("gsparse", baseline, "pyg"))
        assert theirs <= pyg
        return theirs / ours

    ratios = {graph: [speed_up(graph, str(hidden)) for hidden in settings.hidden] for graph in settings.graphs}
    headings = ["graph", *(f"hidden {hidden}" for hidden in settings.hidden)]
    assert table_in(PAGE, headings) == [[graph, *map("{:.2f}".format, line)] for graph, line in ratios.items()]
    mean = f"{statistics.geometric_mean(ratio for line in ratios.values() for ratio in line):.2f}"
    assert f"mean speed-up over {'PyG' if baseline == 'pyg' else 'it'} is {mean}." in prose_of(PAGE)
    assert f"#{anchor}) | {mean} |" in text_of("README.md")
