"""Matrices as people save them give the known values, or an error that names the cause."""

import csv
import io

import numpy as np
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
        ",MT,V1,Área 2\nV1,-2,0,0.5\nÁrea 2,0.25,1234.5,0\nMT,0,3,1e-3",
    ],
)
def test_layouts_of_r_pandas_matlab_and_spreadsheets(read, text):
    np.testing.assert_array_equal(read(text), W)


def test_spaces_between_whole_numbers_separate_cells(read):
    np.testing.assert_array_equal(read("100 200\n300 400"), [[100, 200], [300, 400]])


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


def test_array_files(tmp_path):
    np.save(tmp_path / "w.npy", W)
    np.savez(tmp_path / "w.npz", weights=W, names=NAMES)
    sparse.save_npz(tmp_path / "sparse.npz", sparse.csr_array(W))
    scipy.io.savemat(tmp_path / "w.mat", {"W": W, "n": 3})
    scipy.io.savemat(tmp_path / "sparse.mat", {"W": sparse.csc_array(W)})
    scipy.io.savemat(tmp_path / "struct.mat", {"SC": {"W": W, "note": "text"}})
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


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".mat", ".csv"])
def test_absent_and_damaged_files(tmp_path, suffix):
    path = tmp_path / f"w{suffix}"
    with pytest.raises(RatesimError, match="No such file"):
        read_matrix(path)
    for content in (b"", b"PK\x03\x04 cut short", b"not an array " * 20):
        path.write_bytes(content)
        with pytest.raises(RatesimError, match=path.name):
            read_matrix(path)
