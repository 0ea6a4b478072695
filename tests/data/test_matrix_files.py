"""Matrices as people save them give the known values, or an error that names the cause."""

import csv
import gzip
import io
import itertools

import h5py
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from ratesim.data import read_matrix
from ratesim.errors import RatesimError

W = np.array([[0, 0.5, -2], [1234.5, 0, 0.25], [3, 0.001, 0]])
NAMES = ["V1", "Área 2", "MT"]
BARE = "0,0.5,-2\n1234.5,0,0.25\n3,1e-3,0\n"
LABELLED = ",V1,Área 2,MT\nV1,0,0.5,-2\nÁrea 2,1234.5,0,0.25\nMT,3,1e-3,0\n"


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", **options):
        path = tmp_path / "mes données (1).csv"
        path.write_bytes(text.encode(saved_as))
        return read_matrix(path, **{"rows": "post", **options})

    return read


def european(text):
    return text.replace(",", ";").replace(".", ",")


RESAVED = {
    "as is": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "windows lines": lambda text: text.replace("\n", "\r\n"),
    "old mac lines": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": european,
    "thousands": lambda text: european(text).replace("1234", "1.234"),
    "commas and tabs": lambda text: text.replace(",", ",\t"),
    "spaced": lambda text: text.replace(",", ", "),
    "title": lambda text: "Weights of subject 12\n\n" + text,
    "padded title": lambda text: "Weights,,,\n,,,\n" + text,
    "separator hint": lambda text: "sep=;\n" + european(text),
    "comments": lambda text: "# made 2024, run 3\n" + text + "# end\n",
    "footnote": lambda text: text + "\nSource: tracer study\n",
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "trailing delimiter": lambda text: text.replace("\n", ",\n"),
    "placed mid-sheet": lambda text: "".join(f",{line}\n" for line in text.splitlines()),
    "typeset minus": lambda text: text.replace("-2", "\u22122"),
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_resaved_text_gives_the_same_matrix(read, resave):
    bare, labelled = read(resave(BARE)), read(resave(LABELLED))
    np.testing.assert_array_equal(bare, W)
    np.testing.assert_array_equal(labelled, W)
    assert not bare.coords
    assert list(labelled.post) == list(labelled.pre) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "  0   0.5  -2\n 1234.5\t0 0.25\n3 1e-3 0",
        "0 0,5 -2\n1234,5 0 0,25\n3 0,001 0",
        '"a" "b c" "d"\n"a" 0 0.5 -2\n"b c" 1234.5 0 0.25\n"d" 3 1e-3 0',
        "a,b,c\n" + BARE,
        "# a,b,c\n" + BARE,
        "a,0,0.5,-2\nb,1234.5,0,0.25\nc,3,1e-3,0",
        ",0,1,2\n0,0,0.5,-2\n1,1234.5,0,0.25\n2,3,1e-3,0",
        "id,17,4,9\n17,0,0.5,-2\n4,1234.5,0,0.25\n9,3,1e-3,0",
        '0,"0,5",-2\n"1234,5",0,"0,25"\n3,"0,001",0',
        "Subject,12,,\n" + LABELLED,
        "\tAx\t71\t9\nAx\t0\t0.5\t-2\n71\t1234.5\t0\t0.25\n9\t3\t1e-3\t0",
        "V1,46,MT\n" + BARE,
        "# 17,4,9\n" + BARE,
        "id,17,4,9\n17,0,0.5,-2\n4,1234.5,0,0.25\n9,3,1e-3,0\n".replace(",", "\t"),
        "NaN,17,4,9\n17,0,0.5,-2\n4,1234.5,0,0.25\n9,3,1e-3,0",
        '"0" "1" "2"\n"0" 0 0.5 -2\n"1" 1234.5 0 0.25\n"2" 3 1e-3 0',
        ',"two\nlines",b,c\n"two\nlines",0,0.5,-2\nb,1234.5,0,0.25\nc,3,1e-3,0',
        ",MT,V1,Área 2\nV1,-2,0,0.5\nÁrea 2,0.25,1234.5,0\nMT,0,3,1e-3",
    ],
)
def test_layouts_of_r_pandas_matlab_and_spreadsheets(read, text):
    np.testing.assert_array_equal(read(text), W)


def test_spaces_between_whole_numbers_separate_cells(read):
    np.testing.assert_array_equal(read("100 200\n300 400"), [[100, 200], [300, 400]])


def test_a_decimal_comma_is_no_delimiter_beside_labels_or_blanks(read):
    np.testing.assert_array_equal(read("a;0,5\nb;1,5"), [[0.5], [1.5]])
    np.testing.assert_array_equal(read("\t0,5\n1,5\t", missing=0), [[0, 0.5], [1.5, 0]])


def test_direction_is_asked_for_unless_symmetric_or_stated(read):
    np.testing.assert_array_equal(read(BARE, rows="pre"), W.T)
    assert read("from\\to" + LABELLED, rows=None).sel(pre="V1", post="MT") == -2
    assert read("post/pre" + LABELLED, rows=None).sel(post="V1", pre="MT") == -2
    assert read("0,2\n2,0", rows=None).dims == ("post", "pre")
    with pytest.raises(RatesimError, match="not symmetric"):
        read(BARE, rows=None)
    with pytest.raises(RatesimError, match="contradicts"):
        read("from\\to" + LABELLED, rows="post")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no numbers"),
        ("0,1x,2\n3,4,5\n6,7,8", "line 1, value 2: '1x'"),
        ("#DIV/0!,5,2\n3,4,5\n6,7,8", "line 1, value 1: '#DIV/0!'"),
        ("0,5,2\n3,4\n6,7,8", "line 2 has 2 cells"),
        ("0,5,2\n3,4,4\n6,7", "line 3 has 2 cells"),
        ("0,5,2\n3,,5\n6,7,8", "line 2: value 2 is missing"),
        ("0;1,234\n2,500;0", "decimal="),
        ("0;1.234\n2.500;0", "decimal="),
        ("0;1,5\n2.5;0,5", "'2.5' is not a number with the decimal mark ','"),
        ("0,1,2\n" + BARE, "header=True"),
        ("1,0.5,7\n2,0.5,4\n3,9,0", "row_labels=True"),
        ("source,target,weight\n5,2,0.5\n2,7,0.1", "list of connections"),
        ("0 1 12.0\n0 2 7.0\n0 3 40.0\n1 3 5.0\n2 3 8.0", "read_edges"),
        ("i,j,count\n3,1,2\n1,2,7\n2,3,4\n3,2,9", "read_edges"),
        ("a,b,3\nb,c,4\nc,a,5", "read_edges"),
        ("0,1003,1007,2011\n1003,0,0.2,0.1\n1007,0.2,0,0.4\n2011,0.1,0.4,0", "header=True"),
        ("2011,1003,1007\n" + BARE, "header=True"),
        ("1003,0,8,2\n1007,8,0,4\n2011,2,4,0", "row_labels=True"),
        ("17,4,9\n0,8,2\n8,0,4\n2,4,0", "header=True"),
        ("0,17,4,9\n17,0,8,2\n4,5,0,4\n9,2,4,0", "header=True"),
        ("0,17,4,9\n17,0,0.5,2\n4,5,0,4\n9,2,4,0\n30,1,1,1", "header=True"),
        ("40,0.5,1,0,2,0\n7,0.1,0,0,3,1\n12,0,0,4,0,0", "row_labels=True"),
        (",17,4,9\n21,3,,2\n8,5,1,", "header=True"),
        ("17,4,9,\n17,0,8,2\n4,5,0,4\n9,2,4,0", "header=True"),
        ("0,4,7\n4,0,2\nInf,Inf,Inf", "line 3: value 1 is missing"),
        ("0,4,7\n4,0,2\n,,", "skip_empty=True"),
        ("0,4,7\n4,0,2\n?,?,?", "line 3, value 1"),
        (",a,b\na,0,4\nb,n.d.,n.d.", "line 3, value 1"),
        ("0,4,,1,6\n4,0,2,,3\n,,,,", "skip_empty=False"),
        (LABELLED + "Total,1,2,3", "Total"),
        (",a,a\nb,0,2\nc,3,0", "'a' more than once"),
    ],
)
def test_errors_name_the_cause(read, text, cause):
    with pytest.raises(RatesimError, match=cause):
        read(text)


def test_options_settle_what_is_ambiguous(read):
    assert read("0;1,234\n2,500;0", decimal=",")[0, 1] == 1.234
    assert read("0;1,234\n2,500;0", decimal=".")[0, 1] == 1234
    np.testing.assert_array_equal(read("0,1,2\n" + BARE, header=True), W)
    assert read("0,1,2\n" + BARE, header=False).shape == (4, 3)
    numbered = read("0,11,17,20\n11,0,0.2,0.1\n17,0.3,0,0.4\n20,0.5,0.6,0", header=True)
    assert numbered.shape == (3, 3)
    assert numbered.sel(post="17", pre="20") == 0.4
    assert read("0,4,7\n4,0,2\n,,", skip_empty=True).shape == (2, 3)
    assert read("0,4,,1,6\n4,0,2,,3\n,,,,", skip_empty=False, missing=0).shape == (3, 5)
    assert read("0,4,7\n4,0,2\nInf,Inf,Inf", missing=0).shape == (3, 3)
    assert read("0,5\n1,5", delimiter=";").shape == (2, 1)
    for saved_as in ("cp1252", "utf-16"):
        with pytest.raises(RatesimError, match="encoding="):
            read(LABELLED, saved_as)
        assert list(read(LABELLED, saved_as, encoding=saved_as).pre) == NAMES


def test_empty_cells_keep_their_place(read):
    np.testing.assert_array_equal(
        read(",5,2\n3,,7\n4,6,", missing=0), [[0, 5, 2], [3, 0, 7], [4, 6, 0]]
    )
    np.testing.assert_array_equal(
        read(",a,b,c\na,,,\nb,2,,\nc,,,", missing=0), [[0, 0, 0], [2, 0, 0], [0, 0, 0]]
    )


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.sampled_from(",;\t "), st.sampled_from(".,"), st.booleans())
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, seed, delimiter, point, labelled):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(2, 7, 2)) * 10.0 ** rng.integers(-8, 8)
    rows = [[str(value).replace(".", point) for value in row] for row in values]
    if labelled:
        rows = [[f"area {k}, left", *row] for k, row in enumerate(rows)]
        rows.insert(0, ["name", *(f"é;{k}" for k in range(values.shape[1]))])
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    path = tmp_path_factory.mktemp("csv") / "w.txt"
    path.write_bytes(text.getvalue().encode())
    np.testing.assert_array_equal(read_matrix(path, rows="pre"), values.T)


@pytest.mark.parametrize("seed", range(25))
def test_blanks_for_zeros_lose_no_unit(read, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(5, 5)).round(4) * (rng.random((5, 5)) < 0.6)
    values[rng.integers(5)] = values[:, rng.integers(5)] = values[2, 2] = 0
    table = pd.DataFrame(values, [*"abcde"], [*"abcde"]).replace(0, np.nan)
    for header, index in itertools.product([True, False], repeat=2):
        text = table.to_csv(header=header, index=index)
        try:
            found = read(text, missing=0)
        except RatesimError:  # an empty row and outer column may be the margins of a smaller square
            assert not any([header, index, values[:, [0, -1]].any(axis=0).all()])
            found = read(text, missing=0, skip_empty=False)
        np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize("text", ["0 25 7\n0 0 11\n0 0 0", "0,,\n25,0,\n7,11,0", ",25,7\n,,11\n,,"])
def test_a_triangle_is_mirrored_on_request(read, text):
    whole = read(text, rows=None, symmetric=True, missing=0)
    np.testing.assert_array_equal(whole, [[0, 25, 7], [25, 0, 11], [7, 11, 0]])
    with pytest.raises(RatesimError, match="symmetric=True"):
        read(text, rows=None, missing=0)
    with pytest.raises(RatesimError, match="two different weights"):
        read(BARE, symmetric=True)


def test_workbooks(tmp_path):
    table = pd.DataFrame(W, NAMES, NAMES)
    with pd.ExcelWriter(tmp_path / "w.xlsx") as book:
        pd.DataFrame(["Made in 2024", 3]).to_excel(book, sheet_name="Notes", index=False)
        table.to_excel(book, sheet_name="left", startrow=2, startcol=1)
        book.sheets["left"]["A1"] = "Table 2"
    found = read_matrix(tmp_path / "w.xlsx", rows="post")
    np.testing.assert_array_equal(found, W)
    assert list(found.pre) == NAMES
    with pd.ExcelWriter(tmp_path / "w.xlsx", mode="a") as book:
        (2 * table).to_excel(book, sheet_name="right", header=False, index=False)
    with pytest.raises(RatesimError, match="variable=: left, right"):
        read_matrix(tmp_path / "w.xlsx", rows="post")
    np.testing.assert_array_equal(
        read_matrix(tmp_path / "w.xlsx", rows="post", variable="right"), 2 * W
    )


def test_graphs_run_from_source_to_target(tmp_path):
    path = tmp_path / "w.graphml"
    graph = nx.from_pandas_adjacency(pd.DataFrame(W, NAMES, NAMES), nx.MultiDiGraph)
    graph.add_node("alone")
    nx.write_graphml(graph, path)
    found = read_matrix(path)
    np.testing.assert_array_equal(found, nx.to_numpy_array(graph).T)
    assert list(found.post) == [*NAMES, "alone"]
    graph.add_edge("V1", "MT", weight=5.0)
    nx.write_graphml(graph, path)
    with pytest.raises(RatesimError, match="repeats='sum'"):
        read_matrix(path)
    assert read_matrix(path, repeats="sum").sel(pre="V1", post="MT") == 3
    nx.write_graphml(nx.Graph([("a", "b"), ("b", "b")]), path)
    np.testing.assert_array_equal(read_matrix(path), [[0, 1], [1, 1]])


def test_matlab_7_3(tmp_path):
    """MATLAB stores an array's axes in reverse, and a sparse matrix by columns."""
    path, columns = tmp_path / "w.mat", sparse.csc_array(W[:2])
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_group("SC").attrs["MATLAB_class"] = np.bytes_("struct")
        file["SC/W"], file["stack"], file["text"] = (
            W[:2].T,
            np.dstack([W, 2 * W]).T,
            np.eye(2, dtype="u2"),
        )
        file["S/data"], file["S/ir"], file["S/jc"] = columns.data, columns.indices, columns.indptr
        for name, kind in {
            "SC/W": "double",
            "stack": "double",
            "S": "double",
            "text": "char",
        }.items():
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
        file["S"].attrs["MATLAB_sparse"] = np.uint64(2)
    with path.open("r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    for variable in ("SC.W", "S"):
        np.testing.assert_array_equal(read_matrix(path, rows="post", variable=variable), W[:2])
    np.testing.assert_array_equal(read_matrix(path, rows="post", variable="stack", layer=1), 2 * W)
    with pytest.raises(RatesimError, match=r"S, SC\.W, stack\.$"):
        read_matrix(path)


def test_array_files(tmp_path):
    np.save(tmp_path / "w.npy", W)
    np.savez(tmp_path / "w.npz", weights=W, names=NAMES)
    sparse.save_npz(tmp_path / "sparse.npz", sparse.csr_array(W))
    scipy.io.savemat(tmp_path / "w.mat", {"W": W, "n": 3})
    scipy.io.savemat(tmp_path / "sparse.mat", {"W": sparse.csc_array(W)})
    scipy.io.savemat(tmp_path / "struct.mat", {"SC": {"W": W, "note": "text"}})
    scipy.io.mmwrite(tmp_path / "dense.mtx", W)
    scipy.io.mmwrite(tmp_path / "listed.mtx", sparse.coo_array(W))
    (tmp_path / "listed.txt").write_bytes((tmp_path / "listed.mtx").read_bytes())
    (tmp_path / "w.csv").write_text(BARE)
    for path in list(tmp_path.iterdir()):
        path.with_name(f"{path.name}.GZ").write_bytes(gzip.compress(path.read_bytes()))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_matrix(path, rows="post"), W)


def test_stacks_and_several_variables_need_a_choice(tmp_path):
    path = tmp_path / "subjects.mat"
    scipy.io.savemat(path, {"first": np.stack([W, 2 * W]), "last": np.dstack([W, 3 * W])})
    np.testing.assert_array_equal(read_matrix(path, rows="post", variable="first", layer=1), 2 * W)
    np.testing.assert_array_equal(read_matrix(path, rows="post", variable="last", layer=1), 3 * W)
    for options, cause in [
        ({}, "first, last"),
        ({"variable": "frist"}, "Did you mean 'first'"),
        ({"variable": "first"}, "stack of 2"),
    ]:
        with pytest.raises(RatesimError, match=cause):
            read_matrix(path, **options)


@pytest.mark.parametrize(
    "suffix", [".npy", ".npz", ".mat", ".csv", ".mtx", ".xlsx", ".graphml", ".gz"]
)
def test_absent_and_damaged_files(tmp_path, suffix):
    path = tmp_path / f"w{suffix}"
    with pytest.raises(RatesimError, match="No such file"):
        read_matrix(path)
    for content in (b"", b"PK\x03\x04 cut short", b"not an array " * 20):
        path.write_bytes(content)
        with pytest.raises(RatesimError, match=path.name):
            read_matrix(path)
