"""Lists of connections give NetworkX's matrix, and keep their labels on the way into a run."""

import tracemalloc

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import ratesim as rs
from ratesim.data import conduction_delays, read_connectome, read_edges, read_matrix

LIST = "Source,Target,Weight\nÁrea 2,007,4.5\n007,NA,-2\nNA,Área 2,3\n007,Área 2,1\n"
LINE = "I_post = w * r_pre (summed)"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "edges.csv").write_bytes(text.encode())
        return read_edges(tmp_path / "edges.csv", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        LIST,
        "\ufeff" + LIST.replace("\n", "\r\n"),
        LIST.replace(",", ";").replace(".", ","),
        LIST.replace(",", " \t "),
        "Table 2, from 2014\n\n" + LIST + "\nFrom tracers\n",
        "# made by hand\n# " + LIST,
        LIST.partition("\n")[2],
        LIST.replace("Área", "A\u0301rea").replace("A\u0301rea", "Área", 1),
        '"to" "from" "n"\n"1" "007" "Área 2" 4.5\n"2" NA 007 -2\n'
        '"3" "Área 2" NA 3\n"4" "Área 2" 007 1',
        ",pre,post,kind,n\n0,Área 2,007,a,4.5\n1,007,NA,a,-2\n2,NA,Área 2,b,3\n3,007,Área 2,b,1",
    ],
)
def test_lists_as_people_save_them(read, text):
    w = read(text)
    assert list(w.post) == list(w.pre) == ["Área 2", "007", "NA"]
    np.testing.assert_array_equal(w, [[0, 1, 3], [4.5, 0, 0], [0, -2, 0]])


@pytest.mark.parametrize("seed", range(5))
def test_what_networkx_numpy_and_pandas_write(tmp_path, seed):
    graph = nx.gnp_random_graph(12, 0.3, seed, directed=True)
    for pre, post, edge in graph.edges(data=True):
        edge["weight"] = np.random.default_rng([seed, pre, post]).normal()
    table = nx.to_pandas_edgelist(graph)
    nx.write_weighted_edgelist(graph, tmp_path / "nx.txt.gz")
    np.savetxt(tmp_path / "np.txt", table[["target", "source", "weight"]], header="post pre w")
    table.to_excel(tmp_path / "pd.xlsx")
    table.to_csv(tmp_path / "pd.csv.xz")
    for source in [table, *tmp_path.iterdir()]:
        found = read_edges(source, units=range(12))
        np.testing.assert_allclose(found, nx.to_numpy_array(graph).T, rtol=1e-14)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LIST + "007,NA,5", "from '007' to 'NA' 2 times"),
        (LIST + "007,,5", "line 6 lacks"),
        (LIST + "007", "line 6 lacks"),
        (LIST + "NA,007,", "line 6: the weight is missing"),
        (LIST + "NA,007,1,5", "line 6 has more"),
        (LIST + "NA,007,strong", "line 6: 'strong' is not a number"),
        ("one,other,n\na,b,1", "pre= and post="),
        ("pre,post,n,mm\na,b,1,2", "weight="),
        ("one,other\na,b\nb,c", "header=True"),
    ],
)
def test_errors_name_the_cause(read, text, cause):
    with pytest.raises(rs.RatesimError, match=cause):
        read(text)


def test_options(read):
    assert read(LIST + "007,NA,5", repeats="sum").sel(pre="007", post="NA") == 3
    assert read(LIST, weight=False).sum() == 4
    assert read("one,other,n\na,b,2", pre=1, post=0).sel(pre="b", post="a") == 2
    np.testing.assert_array_equal(read("10 9 2\n9 9 1", symmetric=True), [[1, 2], [2, 0]])
    with pytest.raises(rs.RatesimError, match="'NA', which is not among"):
        read(LIST, units=["007", "Área 2"])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("names", [[30, 10, 20], ["30", "10", "20"], None])
def test_labels_reach_the_synapses(read, sparse, names):
    w = read("10,20,2\n20,30,5", sparse=sparse)
    lengths = read("20,30,9\n10,20,3", units=[20, 30, 10], sparse=sparse)
    coords = {"unit": names} if names else {}
    cells = rs.Population(3, "r : 1 \n I : 1", name="P", coords=coords)
    order = [int(name) for name in names or (10, 20, 30)]
    for delay in (conduction_delays(lengths, 3), (lengths / 3).assign_attrs(units="ms").T):
        tracts = rs.Synapses(cells, cells, LINE, w=w, delay=delay, name="S")
        assert tracts.connection.wiring.size == (2 if sparse else 9)
        net = rs.Network(cells, tracts, dt=1 * rs.ms)
        inputs = {"P.r": rs.data.pulse(1 * rs.ms, 1 * rs.ms), "S.w": 2 * w}
        received = net.run(6 * rs.ms, inputs=inputs, backend="numpy")["P"].I.values
        assert received[2, order.index(20)] == 4
        assert received[4, order.index(30)] == 10
        assert received.sum() == 14


def test_a_sparse_connectome_makes_the_same_model(tmp_path):
    (tmp_path / "w.csv").write_text(",a,b,c\na,0,5,0\nb,7,0,1\nc,0,2,0")
    (tmp_path / "l.csv").write_text(",c,b,a\nc,0,6,0\nb,3,0,12\na,0,9,0")
    runs = []
    for sparse in (False, True):
        brain = read_connectome(tmp_path / "w.csv", tmp_path / "l.csv", rows="pre", sparse=sparse)
        net = rs.models.hopf_connectome(brain.weights, conduction_delays(brain.lengths, 3))
        runs.append(net.run(10 * rs.ms, backend="numpy")["regions"].x)
    assert runs[0].equals(runs[1])
    assert read_matrix(tmp_path / "w.csv", rows="pre", sparse=True).data.nnz == 4


def test_a_large_list_stays_sparse(tmp_path):
    size = 20_000
    names = np.array([f"n{k}" for k in np.random.default_rng(0).permutation(size)])
    ring = pd.DataFrame({"pre": names, "post": np.roll(names, -1), "weight": np.arange(size) + 1})
    ring.sample(frac=1, random_state=0).to_csv(tmp_path / "ring.csv", index=False)
    cells = rs.Population(size, "r : 1 \n I : 1", name="P", coords={"unit": names})
    import sparse  # noqa: F401  (so that its import is not counted)

    tracemalloc.start()
    w = rs.Synapses(cells, cells, LINE, w=read_edges(tmp_path / "ring.csv")).w
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert w.nnz == size
    np.testing.assert_array_equal(w.diagonal(-1), np.arange(1, size))
