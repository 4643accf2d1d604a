import gzip

import numpy as np
import pytest

from gsparse.core.errors import InputError
from gsparse.matrices.reading import read

GRAPH = [[0, 1, 0], [0, 0, 1], [1, 0, 1]]
WEIGHTED = [[0, 0.5, 0], [0, 0, -2], [3, 0, 1]]
UNDIRECTED = [[0, 1, 1], [1, 0, 1], [1, 1, 1]]
EDGES, WEIGHTED_EDGES = "0 1\n1 2\n2 0\n2 2\n", "0 1 0.5\n1 2 -2\n2 0 3\n2 2 1\n"
FROM_ONE = "1 2\n2 3\n3 1\n3 3\n"


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, name="graph.txt", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(tmp_path / name, **options).toarray().tolist()

    return write_and_read


def snap(edges, kind="Directed graph (each unordered pair of nodes is saved once)", count=4, names=""):
    return f"# {kind}: a.txt\n# Nodes: 3 Edges: {count}\n# FromNodeId\tToNodeId{names}\n" + edges.replace(" ", "\t")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (EDGES, GRAPH),
        (WEIGHTED_EDGES, WEIGHTED),
        (EDGES.replace(" ", "  ").replace("\n", " \r\n").rstrip(), GRAPH),
        (EDGES.replace("1 2", "1 2 # a remark\n\n% another"), GRAPH),
        (EDGES.replace("\n", " {}\n"), GRAPH),
        ("0 1 {'weight': 0.5}\n1 2 {'weight': -2}\n2 0 {'weight': 3}\n2 2 {}\n", WEIGHTED),
        ("0.0e+00 1.0e+00\n1.0e+00 2.0e+00\n2.0e+00 0.0e+00\n2.0e+00 2.0e+00\n", GRAPH),
        ("0 1\n0 1\n", [[0, 2], [0, 0]]),
        ("# converted from x.csv\n" + WEIGHTED_EDGES, WEIGHTED),
        ("# from here to\n" + WEIGHTED_EDGES, WEIGHTED),
        ("# Undirected: false\n" + EDGES, GRAPH),
        ("dest,src\n1,0\n2,1\n0,2\n2,2\n", GRAPH),
        # SNAP
        (snap(EDGES), GRAPH),
        (snap(WEIGHTED_EDGES, names="\tSign"), WEIGHTED),
        (snap(WEIGHTED_EDGES, names="\tTime"), GRAPH),
        (snap(EDGES, "Undirected graph"), UNDIRECTED),
        (snap(EDGES + "1 0\n2 1\n0 2\n", "Undirected graph"), UNDIRECTED),
        (WEIGHTED_EDGES.replace("\n", " 1400000000\n").replace(" ", ","), WEIGHTED),
        # KONECT
        ("% asym unweighted\n% 4 3 3\n" + FROM_ONE, GRAPH),
        ("% sym unweighted\n" + FROM_ONE.replace("\n", " \n"), UNDIRECTED),
        ("% sym positive\n1 2 1 1400000000\n2 1 1 1400000001\n", [[0, 2], [2, 0]]),
        ("% bip posweighted\n% 2 2 3\n1\t2\t5\n2\t1\t4\n", [[0, 5, 0], [4, 0, 0]]),
        # Spreadsheets and pandas
        ("\ufeffSource,Target\r\n" + EDGES.replace(" ", ",") + ",\n", GRAPH),
        ("node_1,node_2\n" + EDGES.replace(" ", ", "), GRAPH),
        ('"from";"to";"weight"\n' + WEIGHTED_EDGES.replace(" ", ";"), WEIGHTED),
        (",src,dst\n0,0,1\n1,1,2\n2,2,0\n3,2,2\n", GRAPH),
        ('Id,Target,Label,Source\n7,1,"a, #b",0\n8,2,,1\n9,0,c d,2\n10,2,é,2\n', GRAPH),
        ("source\ttarget\tedge kind\n0\t1\ta b\n1\t2\t\n2\t0\tc\n2\t2\td\n", GRAPH),
        ("source\ttarget\tkind\n0\t1\ta b\n1\t2\t\n2\t0\tc\n2\t2\td\n", GRAPH),
        ("source,target\n", []),
        ("source,target,edge_weight\n" + WEIGHTED_EDGES.replace(" ", ","), WEIGHTED),
        ("u,v,w\n" + WEIGHTED_EDGES.replace(" ", ","), WEIGHTED),
        ("user,item,rating,timestamp\n" + WEIGHTED_EDGES.replace("\n", " 7\n").replace(" ", ","), WEIGHTED),
        ("target_node,source_node\n1,0\n2,1\n0,2\n2,2\n", GRAPH),
        ("edge_id,dstID,srcID,src_type\n0,1,0,5\n1,2,1,5\n2,0,2,5\n3,2,2,5\n", GRAPH),
        ("target_user,source_user\n1,0\n2,1\n0,2\n2,2\n", GRAPH),
        ("src_label,dst_label,src_idx,dst_idx\n" + "".join(f"7,8,{i},{j}\n" for i, j in np.argwhere(GRAPH)), GRAPH),
        ("v,w\n" + EDGES.replace(" ", ","), GRAPH),
        ("v,w,edgeWeights\n" + WEIGHTED_EDGES.replace(" ", ","), WEIGHTED),
        ("source,target,source_weight\n" + WEIGHTED_EDGES.replace(" ", ","), GRAPH),
        ("src,dst,train,val\n" + WEIGHTED_EDGES.replace("\n", " 0\n").replace(" ", ","), GRAPH),
        ("src,dst,value,weight\n0,1,9,0.5\n1,2,9,-2\n2,0,9,3\n2,2,9,1\n", WEIGHTED),
        ("# format: src dst\n" + WEIGHTED_EDGES, WEIGHTED),
        ("# format: src_id dst_id time\n" + WEIGHTED_EDGES, GRAPH),
        ("# edges from to\n" + WEIGHTED_EDGES, WEIGHTED),
        ("# Edge list, source, target, weight\n" + WEIGHTED_EDGES.replace(" ", ","), WEIGHTED),
        ("#,source,target\n1,0,1\n2,1,2\n3,2,0\n4,2,2\n", GRAPH),
        ("# id source target\n1 0 1\n2 1 2\n3 2 0\n4 2 2\n", GRAPH),
    ],
)
def test_the_forms_in_which_graphs_are_published(read_text, text, expected):
    assert read_text(text) == expected
    assert read_text(gzip.compress(text.encode()), "graph.csv.gz") == expected


def test_konects_archive(read_text, tar_gz):
    members = {"net/README.net": b"1 2 words", "net/meta.net": b"", "net/out.net": f"% asym x\n{FROM_ONE}".encode()}
    assert read_text(tar_gz(members), "download.tsv.net.tar.gz") == GRAPH


def test_another_column_is_chosen_by_name(read_text):
    text = "source,target,cost\n" + WEIGHTED_EDGES.replace(" ", ",")
    assert (read_text(text), read_text(text, tensor="cost")) == (GRAPH, WEIGHTED)
    with pytest.raises(InputError, match="no column 'price', but 'source, target, cost'"):
        read_text(text, tensor="price")


def test_a_long_file_and_a_fault_far_into_it(tmp_path):
    edges = np.random.default_rng(0).integers(0, 1000, (80_000, 2))
    np.savetxt(path := tmp_path / "a.csv", edges, "%d", ",", header="source,target", comments="")
    expected = np.zeros((1000, 1000))
    np.add.at(expected, tuple(edges.T), 1)
    np.testing.assert_array_equal(read(path).toarray(), expected)
    path.write_text(path.read_text() + "7\n")
    with pytest.raises(InputError, match="line 80002 has 1 fields"):
        read(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EDGES + "1 2 5\n", "line 5 has 3 fields, but the first has 2"),
        (EDGES + "1 -2\n", "line 5 holds the node '-2'"),
        (EDGES + "1 2.5\n", "line 5 holds the node '2.5'"),
        (EDGES + "1 116374117927631468606\n", "number the nodes from 0"),
        ("source,target\nann,bob\n", "line 2 holds the node 'ann'"),
        ("source;target;weight\n0;1;0,5\n", "line 2 holds the weight '0,5'"),
        ("0 1 1e999\n", "line 1 holds the weight"),
        ("0 1 1082040961\n1 2 1082155839\n", "times or weights"),
        ("0 1 1082040961.5\n", "times or weights"),
        ("3 3 2\n1 1 5\n2 3 7\n", "Matrix Market without its banner"),
        ("1,0,0,2,0\n0,1,0,0,0\n", "save a dense matrix as .npy"),
        ("id,a,b\n0,1,2\n", "must name two of its columns"),
        ("time,u,v\n0,1,2\n", "must name two of its columns"),
        ("edge_id,u,v\n0,5,6\n", "must name two of its columns"),
        ("i,j,v\n0,1,2.5\n", "must name two of its columns"),
        ("u,v,valid_from,valid_to\n0,1,2,3\n", "must name two of its columns"),
        ("source,target,old_weight,new_weight\n0,1,2,3\n", "several columns may hold the weights"),
        ("#id,source,target\n1,5,6,7\n", "the comment above it names 3"),
        ("head,src\n0,1\n", "must name two of its columns"),
        (snap(EDGES, count=5), "5 edges declared, 4 found"),
        ("% sym unweighted\n" + EDGES, "nodes count from 1"),
        ("% bip unweighted\n% 1 1 999999999999\n1 1\n", "past the limit"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)
